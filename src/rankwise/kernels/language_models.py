"""The loss of a Hugging Face causal language model. Its hooks are plain functions, so the model can still be copied."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.kernels.common import KernelError
from rankwise.kernels.entropy.api import cross_entropy, linear_cross_entropy

# Settings by which a model changes its logits after the head.
_AFTER_THE_HEAD = ("final_logit_softcapping", "logit_scale", "logits_scaling", "logits_soft_cap", "lm_head_multiplier")


class _Head(nn.Linear):
    """Passes its input through while the loss is to apply it."""

    passing = False
    passed: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        if not self.passing:
            return super().forward(input)
        self.passed = input
        return input


def _has_usual_loss(module: nn.Module) -> bool:
    if not isinstance(getattr(type(module), "loss_function", None), property):
        return False
    if own := vars(module).get("_loss_function"):
        return own is _loss
    named = getattr(module, "loss_type", None)  # a class that names none gets the causal loss, whatever it is for
    return named == "ForCausalLM" or (named is None and type(module).__name__.endswith("LMHeadModel"))


def has_plain_head(module: Any) -> bool:
    if isinstance(getattr(module, "lm_head", None), _Head):
        return True
    if not _has_usual_loss(module) or type(getattr(module, "lm_head", None)) is not nn.Linear:
        return False
    return "forward" not in vars(module.lm_head) and not any(
        getattr(module.config, each, None) for each in _AFTER_THE_HEAD
    )


def swap_loss(module: Any, fuse_head: bool) -> str | None:
    if not _has_usual_loss(module):
        return None
    if fuse_head and has_plain_head(module):
        module.lm_head.__class__ = _Head
        module.loss_function = partial(_loss, head=module.lm_head)
        module.register_forward_pre_hook(_before, with_kwargs=True)
        module.register_forward_hook(_after, always_call=True)
        return "rankwise.kernels.linear_cross_entropy"
    if "_loss_function" in vars(module):
        return None
    module.loss_function = _loss
    return "rankwise.kernels.cross_entropy"


def _before(model: Any, _arguments: Any, keywords: dict[str, Any]) -> None:
    as_tuple = keywords.get("return_dict", getattr(model.config, "return_dict", True)) is False
    model.lm_head.passing = model.training and keywords.get("labels") is not None and not as_tuple


def _after(model: Any, _arguments: Any, output: Any) -> Any:
    head = model.lm_head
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
    elif logits is head.passed:
        loss, head.passed = linear_cross_entropy(logits, head.weight, target, head.bias, **options), None
    else:
        raise KernelError("This model changes its logits after the head. Patch it without fuse_head.")
    return loss if num_items_in_batch is None else loss / torch.as_tensor(num_items_in_batch, device=loss.device)
