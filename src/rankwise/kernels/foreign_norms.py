"""Every model family has a norm class of its own. This tries what one computes, and does not trust its name."""

import copy
import inspect
from functools import cache
from typing import Any

import torch
from torch import nn

from rankwise.kernels.common import UnlikeError
from rankwise.kernels.modules import RMSNorm
from rankwise.kernels.norm.api import STYLES

_PROBES = ((torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float32))


def adopt(module: nn.Module) -> None:
    """Makes it an `RMSNorm`, or raises `UnlikeError`."""
    weight = getattr(module, "weight", None)
    eps = next(
        (getattr(module, name) for name in ("variance_epsilon", "eps", "epsilon") if hasattr(module, name)), None
    )
    if not isinstance(weight, nn.Parameter) or weight.dim() != 1 or list(module.state_dict()) != ["weight"]:
        raise UnlikeError("its state is not just a weight")
    if type(weight) is not nn.Parameter or any(module.children()) or type(module).__name__.startswith("FSDP"):
        raise UnlikeError("it is sharded, or has modules inside")
    if not isinstance(eps, float) or len(inspect.signature(module.forward).parameters) != 1:
        raise UnlikeError("it has no plain eps, or takes more than one input")
    style = _style(module, len(weight), eps)
    vars(module).update(normalized_shape=(len(weight),), eps=eps, elementwise_affine=True, style=style)
    kind: Any = type(module)
    module.__class__ = _fused(kind)


@cache
def _fused(kind: Any) -> Any:
    """It is still a `kind`, under that name, because models choose a layer's first weights by its class."""

    def reduce(self: nn.Module, _protocol: int) -> tuple[Any, ...]:  # pickle cannot find this class by name
        return _blank, (kind,), self.__getstate__()

    own = {"__reduce_ex__": reduce, "reset_parameters": getattr(kind, "reset_parameters", RMSNorm.reset_parameters)}
    return type(kind.__name__, (RMSNorm, kind), own)


def _blank(kind: Any) -> nn.Module:
    return object.__new__(_fused(kind))


def _style(module: nn.Module, width: int, eps: float) -> str:
    random, fits = torch.Generator().manual_seed(0), list(STYLES)
    probe = copy.copy(module)
    for x_dtype, weight_dtype in _PROBES:
        with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
            scale = torch.randn(width, generator=random).to(weight_dtype)
            x = torch.randn(2, 2, -(-256 // width), width, generator=random) + 0.5
            x[1] *= eps**0.5  # this half shows where eps goes
            x = x.to(x_dtype)
            vars(probe)["_parameters"] = {"weight": nn.Parameter(scale)}
            try:
                seen = probe.forward(x.clone())
            except Exception as error:  # it is any code at all
                raise UnlikeError(f"it cannot be tried on a CPU ({type(error).__name__})") from None
            fits = [style for style in fits if _agrees(seen, _reference(x, scale, eps, style))]
    if not fits:
        raise UnlikeError("it computes something else, or rounds in another way")
    return fits[0]


def _reference(x: torch.Tensor, weight: torch.Tensor, eps: float, style: str) -> torch.Tensor:
    normal = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
    return (
        normal.to(x.dtype) * weight
        if style == "llama"
        else (normal * (weight.float() + (style == "gemma"))).to(x.dtype)
    )


def _agrees(seen: object, expected: torch.Tensor) -> bool:
    """Rounding in another place changes about a quarter of the values."""
    if not isinstance(seen, torch.Tensor) or (seen.shape, seen.dtype) != (expected.shape, expected.dtype):
        return False
    return bool(torch.isclose(seen, expected, rtol=1e-5, atol=1e-6).float().mean() > 0.98)
