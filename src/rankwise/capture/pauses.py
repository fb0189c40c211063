"""Names the job's usual long pauses in the trace. Only the profiler's costly stacks would show them otherwise."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from rankwise.capture.internals import Patches, marker, uncompiled

# By event: a module, and what in it to wrap. Where users import a function by name, this is one that it looks up.
SAVES = {
    "torch.save": ("torch.serialization", "_save"),
    "dcp.save": ("torch.distributed.checkpoint.state_dict_saver", "_save_state_dict"),
    "safetensors.save": ("safetensors.torch", "serialize_file"),
    "rankwise.checkpoint.save": ("rankwise.checkpoint", "save"),
    "rankwise.checkpoint.Checkpoints.save": ("rankwise.checkpoint.series", "Checkpoints.save"),
    "accelerate.save_state": ("accelerate.accelerator", "Accelerator.save_state"),
    "transformers.save_checkpoint": ("transformers.trainer", "Trainer._save_checkpoint"),
    "transformers.save_pretrained": ("transformers.modeling_utils", "PreTrainedModel.save_pretrained"),
    "lightning.save_checkpoint": ("lightning.pytorch.trainer.trainer", "Trainer.save_checkpoint"),
    "pytorch_lightning.save_checkpoint": ("pytorch_lightning.trainer.trainer", "Trainer.save_checkpoint"),
}
PAUSES = {"DataLoader.__iter__": ("torch.utils.data.dataloader", "DataLoader.__iter__"), **SAVES}

_Function = Callable[..., Any]


def name_pauses(patches: Patches) -> None:
    wrap_in_imported(patches, PAUSES, _marked)


def wrap_in_imported(
    patches: Patches, functions: dict[str, tuple[str, str]], wrap: Callable[[str, _Function], _Function]
) -> list[str]:
    """The events that it has wrapped. A library that is not imported, or has renamed its function, is passed over."""
    events = []
    for event, (module, path) in functions.items():
        holder, _, name = path.rpartition(".")
        owner = getattr(sys.modules.get(module), holder, None) if holder else sys.modules.get(module)
        if callable(function := getattr(owner, "__dict__", {}).get(name)):
            patches.replace(owner, name, wrap(event, function))
            events.append(event)
    return events


def _marked(event: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def marked(*arguments: Any, **options: Any) -> Any:
        with marker(event):
            return function(*arguments, **options)

    return uncompiled(marked)
