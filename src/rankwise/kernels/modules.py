"""PyTorch's modules with our kernels inside. They have the same parameters and state-dict keys."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.kernels.common import KernelError
from rankwise.kernels.entropy.api import cross_entropy
from rankwise.kernels.norm.api import STYLES, Style, layer_norm, rms_norm


def _flat(x: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> list[Any]:
    if tuple(x.shape[-len(shape) :]) != tuple(shape):
        raise KernelError(f"This norm takes inputs that end in {tuple(shape)}, not {tuple(x.shape)}.")
    return [None if each is None else each.flatten(-len(shape)) for each in (x, *parameters)]


class RMSNorm(nn.RMSNorm):
    """`style` is as in `rms_norm`. With `gemma` the weight starts at zero."""

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float | None = 1e-6,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        style: Style = "torch",
    ) -> None:
        if style not in STYLES:
            raise KernelError(f"RMSNorm's style is torch, llama or gemma, not {style!r}.")
        self.__dict__["style"] = style  # the parent's constructor resets the weight
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)

    style: Style

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.constant_(self.weight, float(self.style != "gemma"))

    def forward(self, x: Tensor) -> Tensor:
        flat, weight = _flat(x, self.normalized_shape, self.weight)
        y = rms_norm(flat, weight, self.eps, style=self.style)
        return y if flat.dim() == x.dim() else y.view(x.shape)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, style={self.style}"


class LayerNorm(nn.LayerNorm):
    """Nested tensors go to PyTorch's own norm."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:
            return super().forward(input)
        flat, weight, bias = _flat(input, self.normalized_shape, self.weight, self.bias)
        y = layer_norm(flat, weight, bias, self.eps)
        return y if flat.dim() == input.dim() else y.view(input.shape)


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """As in PyTorch, the classes are the second dimension. Probabilities as targets go to PyTorch's own loss."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if target.is_floating_point():
            return super().forward(input, target)
        options: dict[str, Any] = {"ignore_index": self.ignore_index, "reduction": self.reduction}
        logits = input.movedim(1, -1) if input.dim() > 2 else input
        return cross_entropy(logits, target, self.weight, label_smoothing=self.label_smoothing, **options)
