"""A linear layer whose input features are split over a group."""

import copy
from typing import Any, Self

import torch
from torch import nn

from rankwise.comms.fused.agreement import AllReduceError
from rankwise.comms.fused.api import all_reduce
from rankwise.comms.fused.arguments import member_of


class RowParallelLinear(nn.Module):
    """For inference. Each rank has some columns of the weight, takes those features of the input, and gets the whole
    output. `weight` is this rank's columns, and `bias` the whole bias."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None, group: Any = None) -> None:
        super().__init__()
        if group is not None:  # outside its group, the layer would give this rank's part as the whole
            member_of(group)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        self.group = group

    @classmethod
    def from_linear(cls, linear: nn.Linear, group: Any = None) -> Self:
        """Takes this rank's part of a whole layer, as `tensor_split` divides the features."""
        members = member_of(group)
        own = linear.weight.detach().tensor_split(members.size(), 1)[members.rank()]
        return cls(own.clone(), None if linear.bias is None else linear.bias.detach().clone(), group)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        try:
            part = nn.functional.linear(features, self.weight)
        except RuntimeError as error:
            if features.shape[-1:] == self.weight.shape[1:]:
                raise
            raise AllReduceError(
                f"This rank's layer takes {self.weight.shape[1]} features, and got the shape {tuple(features.shape)}. "
                "Pass its own part: features.tensor_split(ranks, -1)[rank]."
            ) from error
        return all_reduce(part, self.bias, self.group)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy shares the group, which cannot be copied."""
        memo[id(self.group)] = self.group
        memo[id(self)] = twin = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))  # type: ignore[no-untyped-call]
        return twin

    def extra_repr(self) -> str:
        return f"local_in_features={self.weight.shape[1]}, out_features={self.weight.shape[0]}"
