"""Swaps the kernels into a model. A module keeps its identity, parameters and hooks, and only its class changes."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import partial

from torch import nn

from rankwise.core.text import count
from rankwise.kernels import foreign_norms, language_models
from rankwise.kernels.common import KernelError, UnlikeError
from rankwise.kernels.modules import CrossEntropyLoss, LayerNorm, RMSNorm

_STOCK: dict[type, type] = {nn.LayerNorm: LayerNorm, nn.RMSNorm: RMSNorm, nn.CrossEntropyLoss: CrossEntropyLoss}
_LIKE_A_NORM = re.compile(r"rms_?norm|layer_?norm", re.IGNORECASE)


@dataclass(frozen=True)
class Swap:
    module: str  # its name in the model
    was: str
    now: str  # or, for one that was left alone, why


@dataclass(frozen=True)
class PatchReport:
    """What `patch` changed in a model, and what it left alone and why."""

    changed: tuple[Swap, ...]
    skipped: tuple[Swap, ...]

    def __str__(self) -> str:
        changed, skipped = (Counter((each.was, each.now) for each in own) for own in (self.changed, self.skipped))
        lines = [f"Made {count(len(self.changed), 'change')}." if changed else "Nothing was changed."]
        lines += [f"  {times} x {was} -> {now}" for (was, now), times in changed.items()]
        lines += [f"  left {times} x {was}: {why}" for (was, why), times in skipped.items()]
        return "\n".join(lines)


def patch(model: nn.Module, *, fuse_head: bool = False) -> PatchReport:
    """Use the fused norms and loss in this model, in place. Call it before sharding or compiling.

    With `fuse_head`, a Hugging Face causal model that is training and has labels never makes its logits, and returns
    None for them.
    """
    if not isinstance(model, nn.Module):
        raise KernelError(f"patch takes an nn.Module, not {type(model).__name__}.")
    if fuse_head and not any(map(language_models.has_plain_head, model.modules())):
        raise KernelError(
            "fuse_head needs a Hugging Face causal model whose head is an nn.Linear, with nothing after it, and which "
            "calls its loss_function. In other models, call linear_cross_entropy yourself."
        )
    changed, skipped = [], []
    for name, module in model.named_modules():
        kind = type(module).__name__
        for was, swap in ((kind, _swap), (f"{kind}'s loss", partial(language_models.swap_loss, fuse_head=fuse_head))):
            try:
                if now := swap(module):
                    changed.append(Swap(name, was, now))
            except UnlikeError as reason:
                skipped.append(Swap(name, was, str(reason)))
    return PatchReport(tuple(changed), tuple(skipped))


def _swap(module: nn.Module) -> str | None:
    kind = type(module)
    if issubclass(kind, tuple(_STOCK.values())):
        return None
    if not (issubclass(kind, tuple(_STOCK)) or _LIKE_A_NORM.search(kind.__name__)):
        return None
    if "forward" in vars(module):
        raise UnlikeError("something has replaced its forward")
    if kind is nn.RMSNorm:
        vars(module)["style"] = "torch"
    if kind in _STOCK:
        module.__class__ = _STOCK[kind]
    elif isinstance(module, nn.CrossEntropyLoss):
        raise UnlikeError("it is a subclass, which may compute something else")
    else:
        foreign_norms.adopt(module)
    return "rankwise.kernels." + (f"RMSNorm ({module.style})" if isinstance(module, RMSNorm) else kind.__name__)
