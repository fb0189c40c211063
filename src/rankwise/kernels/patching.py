"""Swaps the kernels into a model. A module keeps its identity, parameters and hooks, and only its class changes."""

import copy
import inspect
import re
from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn

from rankwise.core.text import count
from rankwise.kernels import language_models
from rankwise.kernels.common import KernelError
from rankwise.kernels.modules import CrossEntropyLoss, LayerNorm, RMSNorm
from rankwise.kernels.norm.api import STYLES

_STOCK: dict[type, type] = {nn.LayerNorm: LayerNorm, nn.RMSNorm: RMSNorm, nn.CrossEntropyLoss: CrossEntropyLoss}
_LIKE_A_NORM = re.compile(r"rms_?norm|layer_?norm", re.IGNORECASE)
_PROBES = ((torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float32))


@dataclass(frozen=True)
class Swap:
    module: str  # its name in the model
    was: str
    now: str  # or, for one that was left alone, why


@dataclass(frozen=True)
class PatchReport:
    changed: tuple[Swap, ...]
    skipped: tuple[Swap, ...]

    def __str__(self) -> str:
        changed, skipped = (Counter((each.was, each.now) for each in own) for own in (self.changed, self.skipped))
        lines = [f"Made {count(len(self.changed), 'change')}." if changed else "Nothing was changed."]
        lines += [f"  {times} x {was} -> {now}" for (was, now), times in changed.items()]
        lines += [f"  left {times} x {was}: {why}" for (was, why), times in skipped.items()]
        return "\n".join(lines)


class _UnlikeError(Exception):
    pass


def patch(model: nn.Module, *, fuse_head: bool = False) -> PatchReport:
    """Use the fused norms and loss in this model, in place. Call it before sharding or compiling.

    With `fuse_head`, a Hugging Face causal model that is training and has labels never makes its logits, and returns
    None for them.
    """
    if not isinstance(model, nn.Module):
        raise KernelError(f"patch takes an nn.Module, not {type(model).__name__}.")
    if fuse_head and not any(map(language_models.has_plain_head, model.modules())):
        raise KernelError(
            "fuse_head needs a Hugging Face causal model whose head is an nn.Linear, with nothing after it. In other "
            "models, call linear_cross_entropy yourself."
        )
    changed, skipped = [], []
    for name, module in model.named_modules():
        was = type(module).__name__
        try:
            if now := _swap(module):
                changed.append(Swap(name, was, now))
        except _UnlikeError as reason:
            skipped.append(Swap(name, was, str(reason)))
        if now := language_models.swap_loss(module, fuse_head):
            changed.append(Swap(name, f"{was}'s loss", now))
    return PatchReport(tuple(changed), tuple(skipped))


def _swap(module: nn.Module) -> str | None:
    kind = type(module)
    if kind in _STOCK.values() or not (isinstance(module, tuple(_STOCK)) or _LIKE_A_NORM.search(kind.__name__)):
        return None
    if "forward" in vars(module):
        raise _UnlikeError("something has replaced its forward")
    if kind not in _STOCK:
        vars(module).update(_as_rms_norm(module))
    elif kind is nn.RMSNorm:
        vars(module)["style"] = "torch"
    module.__class__ = _STOCK.get(kind, RMSNorm)
    return f"rankwise.kernels.{type(module).__name__}" + (f" ({module.style})" if isinstance(module, RMSNorm) else "")


def _as_rms_norm(module: nn.Module) -> dict[str, object]:
    """Every model family has a class of its own, so this tries what it computes, and does not trust its name."""
    weight = getattr(module, "weight", None)
    eps = next(
        (getattr(module, name) for name in ("variance_epsilon", "eps", "epsilon") if hasattr(module, name)), None
    )
    if not isinstance(weight, nn.Parameter) or weight.dim() != 1 or list(module.state_dict()) != ["weight"]:
        raise _UnlikeError("its state is not just a weight")
    if type(weight) is not nn.Parameter or any(module.children()) or type(module).__name__.startswith("FSDP"):
        raise _UnlikeError("it is sharded, or has modules inside")
    if not isinstance(eps, float) or len(inspect.signature(module.forward).parameters) != 1:
        raise _UnlikeError("it has no plain eps, or takes more than one input")
    random, fits = torch.Generator().manual_seed(0), set(STYLES)
    probe = copy.copy(module)
    for x_dtype, weight_dtype in _PROBES:
        with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
            scale = torch.randn(len(weight), generator=random).to(weight_dtype)
            x = torch.randn(2, 2, -(-256 // len(weight)), len(weight), generator=random) + 0.5
            x = (x * torch.tensor([1, eps**0.5])[:, None, None, None]).to(
                x_dtype
            )  # the second half shows where eps goes
            vars(probe)["_parameters"] = {"weight": nn.Parameter(scale)}
            try:
                seen = probe.forward(x.clone())
            except Exception as error:  # it is any code at all
                raise _UnlikeError(f"it cannot be tried on a CPU ({type(error).__name__})") from None
            fits = {style for style in fits if _agrees(seen, _reference(x, scale, eps, style))}
    if not fits:
        raise _UnlikeError("it computes something else, or rounds in another way")
    return {"normalized_shape": (len(weight),), "eps": eps, "elementwise_affine": True, "style": fits.pop()}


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
