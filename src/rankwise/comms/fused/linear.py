"""A linear layer whose input features are split over a group."""

from typing import Any, Self

import torch
import torch.distributed as dist
from torch import nn

from rankwise.comms.fused.api import all_reduce


class RowParallelLinear(nn.Module):
    """For inference. Each rank has some columns of the weight, takes those features of the input, and gets the whole
    output. `weight` is this rank's columns, and `bias` the whole bias."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None, group: Any = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        self.group = group

    @classmethod
    def from_linear(cls, linear: nn.Linear, group: Any = None) -> Self:
        """Takes this rank's part of a whole layer, as `tensor_split` divides the features."""
        own = linear.weight.detach().tensor_split(dist.get_world_size(group), 1)[dist.get_rank(group)]
        return cls(own.clone(), None if linear.bias is None else linear.bias.detach().clone(), group)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return all_reduce(nn.functional.linear(features, self.weight), self.bias, self.group)

    def extra_repr(self) -> str:
        return f"local_in_features={self.weight.shape[1]}, out_features={self.weight.shape[0]}"
