"""The two of PyTorch's methods that are wrapped, so that its optimisers and its GradScaler treat a table rightly."""

from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rankwise.embedding.errors import TableError
from rankwise.embedding.gradient import Handle
from rankwise.embedding.internals import backward_pass, pytree

_scaled_pass: int | None = None


def loss_is_scaled() -> bool:
    """Whether this backward pass comes from a loss that a `GradScaler` scaled."""
    return _scaled_pass == backward_pass()


@cache
def wrap_pytorch() -> None:
    """Called when the first table gets a module. Neither wrapper changes anything for other parameters."""
    Optimizer.add_param_group = _without_handles(Optimizer.add_param_group)  # type: ignore[method-assign]
    torch.amp.GradScaler.scale = _noting_the_pass(torch.amp.GradScaler.scale)  # type: ignore[method-assign]


def _without_handles(add_param_group: Any) -> Any:
    """A dense optimiser that is given `model.parameters()` must not get a table's handle.

    It would clear and unscale the table's gradient behind the sparse optimiser's back, and number its own saved state
    differently.
    """

    @wraps(add_param_group)
    def add(optimizer: Optimizer, group: Any) -> None:
        add_param_group(optimizer, group)
        added = optimizer.param_groups[-1]
        handles = [parameter for parameter in added["params"] if isinstance(parameter, Handle)]
        if not handles or getattr(optimizer, "trains_tables", False):
            return
        kept = [not isinstance(parameter, Handle) for parameter in added["params"]]
        for key in {"params", "param_names"} & added.keys():
            added[key] = [entry for entry, keep in zip(added[key], kept, strict=True) if keep]
        optimizer.register_step_pre_hook(lambda *_: _check_trained(handles))

    return add


def _check_trained(handles: list[Handle]) -> None:
    if any(handle.grad is not None and not handle.has_optimizer for handle in handles):
        raise TableError(
            "This optimiser cannot train a table, and no other does. Make a SparseSGD or RowWiseAdagrad for the model "
            "too, or freeze the table with requires_grad_(False)."
        )


def _noting_the_pass(scale: Any) -> Any:
    """Nothing else tells a scaled gradient from a large one."""

    def note(_gradient: Tensor) -> None:
        global _scaled_pass
        _scaled_pass = backward_pass()

    @wraps(scale)
    def noting(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if scaler.is_enabled() and not torch.compiler.is_compiling():
            for loss in pytree.tree_leaves(scaled):
                if isinstance(loss, Tensor) and loss.requires_grad:
                    loss.register_hook(note)
        return scaled

    return noting
