"""The loss of a Hugging Face causal language model. Its hooks are plain functions, so the model can still be copied."""

import inspect
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.kernels import internals
from rankwise.kernels.common import KernelError, UnlikeError
from rankwise.kernels.entropy.api import cross_entropy, linear_cross_entropy

# Settings by which a model changes its logits after the head.
_AFTER_THE_HEAD = ("final_logit_softcapping", "logit_scale", "logits_scaling", "logits_soft_cap", "lm_head_multiplier")


class _Head(nn.Linear):
    """Passes its input through while the loss is to apply it."""

    passing = False
    passed: Tensor | None = None
    version: int | None = None

    def forward(self, input: Tensor) -> Tensor:
        if not self.passing:
            return super().forward(input)
        self.passed, self.version = input, internals.version_of(input)
        return input


def _fused_head(module: nn.Module) -> _Head | None:
    """The head that the model's loss applies."""
    own = getattr(module, "_loss_function", None)
    return own.keywords["head"] if isinstance(own, partial) and own.func is _loss else None


def _has_usual_loss(module: nn.Module) -> bool:
    if not isinstance(getattr(type(module), "loss_function", None), property):
        return False
    if own := vars(module).get("_loss_function"):
        return own is _loss or _fused_head(module) is not None
    named = getattr(module, "loss_type", None)  # a class that names none gets the causal loss, whatever it is for
    return named == "ForCausalLM" or (named is None and type(module).__name__.endswith("LMHeadModel"))


def _calls_its_loss(module: nn.Module) -> bool:
    """Older families, such as BART, have a `loss_function` and work out their loss without it."""
    forwards = (inspect.unwrap(vars(kind)["forward"]) for kind in type(module).__mro__ if "forward" in vars(kind))
    return any("loss_function" in each.__code__.co_names for each in forwards if hasattr(each, "__code__"))


def has_plain_head(module: Any) -> bool:
    head = getattr(module, "lm_head", None)
    if not (_has_usual_loss(module) and _calls_its_loss(module)):
        return False
    plain = isinstance(head, _Head) or (type(head) is nn.Linear and "forward" not in vars(head))
    return plain and not any(getattr(module.config, each, None) for each in _AFTER_THE_HEAD)


def swap_loss(module: Any, fuse_head: bool) -> str | None:
    if not _has_usual_loss(module):
        return None
    if not _calls_its_loss(module):
        raise UnlikeError("its forward does not call loss_function")
    if fuse_head and has_plain_head(module) and _fused_head(module) is not module.lm_head:
        if type(module.lm_head) is nn.Linear:
            module.lm_head.__class__ = _Head
        module.loss_function = partial(_loss, head=module.lm_head)
        if not internals.has_pre_hook(module, _before):
            module.register_forward_pre_hook(_before, with_kwargs=True)
            module.register_forward_hook(_after, always_call=True)
        return "rankwise.kernels.linear_cross_entropy"
    if "_loss_function" in vars(module):
        return None
    module.loss_function = _loss
    return "rankwise.kernels.cross_entropy"


def _before(model: Any, _arguments: Any, keywords: dict[str, Any]) -> None:
    if (head := _fused_head(model)) is None:
        return
    if head is not model.lm_head:  # as after resizing the vocabulary, or wrapping the head in an adapter
        model.loss_function = _loss
        warnings.warn(
            f"{type(model).__name__}'s lm_head was replaced after patch, so the model makes all its logits again. If "
            "the new one is an nn.Linear, call patch(model, fuse_head=True) once more.",
            stacklevel=1,
        )
        return
    as_tuple = keywords.get("return_dict", getattr(model.config, "return_dict", True)) is False
    head.passing = model.training and keywords.get("labels") is not None and not as_tuple


def _after(model: Any, _arguments: Any, output: Any) -> Any:
    if (head := _fused_head(model)) is None:
        return None
    passed, unused, head.passing, head.passed = head.passing, head.passed is not None, False, None
    if not passed or output is None:
        return None
    if unused:
        raise KernelError(f"{type(model).__name__} does not use its loss_function. Patch it without fuse_head.")
    return type(output)(**{name: value for name, value in output.items() if name != "logits"})


def _loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    head: _Head | None = None,
    **_: Any,
) -> Tensor:
    if shift_labels is None:
        shift_labels = torch.cat([labels[..., 1:], torch.full_like(labels[..., :1], ignore_index)], -1)
    target = shift_labels.to(logits.device).reshape(logits.shape[:-1])
    reduction = "mean" if num_items_in_batch is None else "sum"
    options: dict[str, Any] = {"ignore_index": ignore_index, "reduction": reduction, "dtype": torch.float32}
    if head is None or head.passed is None:
        loss = cross_entropy(logits, target, **options)
    elif logits is not head.passed or internals.version_of(logits) != head.version:
        raise KernelError("This model changes its logits after the head. Patch it without fuse_head.")
    elif hasattr(head.weight, "placements") and not hasattr(logits, "placements"):
        raise KernelError(
            "lm_head's weight is sharded when the loss needs it. Under FSDP, leave lm_head in the root's unit, or "
            "patch without fuse_head."
        )
    else:
        loss, head.passed = linear_cross_entropy(logits, head.weight, target, head.bias, **options), None
    return loss if num_items_in_batch is None else loss / torch.as_tensor(num_items_in_batch, device=loss.device)
