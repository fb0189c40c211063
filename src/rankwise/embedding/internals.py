"""What training a table needs of PyTorch's private APIs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

# As a subclass's `__torch_function__`, it sends every call straight on to `__torch_dispatch__`.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def backward_pass() -> int:
    """A number that no other backward pass has."""
    return torch._C._current_graph_task_id()


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def accumulates_into(node: Any) -> bool:
    """False under `autograd.grad`, which must leave no gradient behind."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # that is how it answers there
        return False


def running_ddp() -> Any:
    """The DistributedDataParallel whose forward pass this is, or None."""
    return DistributedDataParallel._get_active_ddp_module()


def tensor_without_storage(kind: type[Tensor], like: Tensor) -> Any:
    return Tensor._make_wrapper_subclass(kind, like.shape, dtype=like.dtype, device=like.device)


def writes_in_place(op: Any) -> bool:
    return op._schema.is_mutable
