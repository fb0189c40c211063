"""Optimisers that touch only the rows that were used. PyTorch's schedulers work on them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.embedding.errors import TableError
from rankwise.embedding.modules import KVEmbedding


class SparseSGD(torch.optim.Optimizer):
    """For every KVEmbedding in `modules`. A step uses up the gradients."""

    trains_tables = True
    _step_supports_amp_scaling = True  # or a step that a GradScaler skips would keep its infinite gradient

    def __init__(self, modules: nn.Module | Iterable[nn.Module], lr: float = 0.01) -> None:
        given = [modules] if isinstance(modules, nn.Module) else list(modules)
        inside = (each for own in given if isinstance(own, nn.Module) for each in own.modules())
        self._embeddings = list(dict.fromkeys(each for each in inside if isinstance(each, KVEmbedding)))
        if not self._embeddings or not lr >= 0:
            raise TableError(f"{type(self).__name__} takes modules with a KVEmbedding in them, and an lr of 0 or more.")
        if len({id(each.table) for each in self._embeddings}) < len(self._embeddings):
            raise TableError("Two modules share a table, and would each step it. Use one module in both places.")
        super().__init__([each.handle for each in self._embeddings], {"lr": lr})
        for module in self._embeddings:
            module.handle.has_optimizer = True

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        gradients = [module.gradient() for module in self._embeddings]
        # A GradScaler sets these for the time of the call. The scale is None once it has unscaled the gradients.
        found_inf, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if found_inf is None and any(gradient.loss_was_scaled for gradient in gradients):
            raise TableError(
                f"The loss was scaled by a GradScaler, so step this {type(self).__name__} through it too: "
                "scaler.step(optimizer)."
            )
        for module, gradient in zip(self._embeddings, gradients, strict=True):
            if len(gradient.ids) and not found_inf:
                values = gradient.values if scale is None else gradient.values / float(scale)
                rows, dim = module.table.get(gradient.ids, with_state=True), module.table.dim
                self._update(rows[:, :dim], rows[:, dim:], values, self.param_groups[0])
                module.table.put(gradient.ids, rows)
            module.handle.grad = None
        return loss

    def _update(self, weights: Tensor, state: Tensor, grads: Tensor, options: dict[str, Any]) -> None:
        weights.sub_(grads, alpha=float(options["lr"]))


class RowWiseAdagrad(SparseSGD):
    """Adagrad with one sum for a row, of its gradient's mean square. The table's first column of state holds it."""

    def __init__(self, modules: nn.Module | Iterable[nn.Module], lr: float = 0.01, eps: float = 1e-10) -> None:
        super().__init__(modules, lr)
        self.param_groups[0]["eps"] = self.defaults["eps"] = eps
        if lacking := [each.table.folder for each in self._embeddings if not each.table.state_width]:
            raise TableError(f"The table in {lacking[0]} has no room for Adagrad's state. Make it with state_width=1.")

    def _update(self, weights: Tensor, state: Tensor, grads: Tensor, options: dict[str, Any]) -> None:
        sums = state[:, :1].add_(grads.square().mean(1, keepdim=True))
        weights.addcdiv_(grads, sums.sqrt() + options["eps"], value=-float(options["lr"]))
