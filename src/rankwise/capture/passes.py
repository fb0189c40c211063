"""Marks in the trace what a step's forward passes are for, where the job's own calls say so."""

from functools import wraps
from typing import Any

import torch

from rankwise.capture.internals import Patches, marker, transparent, uncompiled
from rankwise.records.trace_notes import DECODES, EVALUATES, PREFILLS

_CACHES = ("past_key_values", "cache_params")  # the keywords of Transformers' models


def mark_passes(patches: Patches) -> None:
    """Marks each time that a model which was training is put into evaluation mode, until the patches are undone."""
    switch = torch.nn.Module.eval

    @transparent
    @wraps(switch)
    def evaluate(self: Any) -> Any:
        if self.training and not torch.compiler.is_compiling():
            _mark(EVALUATES)
        return switch(self)

    patches.replace(torch.nn.Module, "eval", evaluate)


@uncompiled
def mark_generation(arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """For a call of the outermost model. With a cache, one token for each sequence is a decode, and more a prefill."""
    if not (options.get("use_cache") is True or any(options.get(name) is not None for name in _CACHES)):
        return
    candidates = (options.get("input_ids"), options.get("inputs_embeds"), *arguments[:1])
    tokens = next((value for value in candidates if isinstance(value, torch.Tensor) and value.dim() > 1), None)
    if tokens is not None:
        _mark(DECODES if tokens.shape[1] == 1 else PREFILLS)


@uncompiled
def _mark(event: str) -> None:
    with marker(event):
        pass
