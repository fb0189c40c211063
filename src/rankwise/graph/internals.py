"""The private PyTorch APIs that the executor uses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

Op = torch._ops.OpOverload
ASSERT_METADATA = torch.ops.aten._assert_tensor_metadata.default

# The attributes of a module that hold its children and tensors, and those that hold its hooks.
TABLES = ("_modules", "_parameters", "_buffers")
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# A recurrent layer's own view of its parameters, which it keeps up itself.
RECURRENT_CACHES = ("_flat_weights", "_flat_weight_refs")


def name_of(op: Op) -> str:
    """Without its namespace and overload, such as `addmm`."""
    return op._opname


def schema_of(node: fx.Node) -> Any:
    """None for a node that is not an operator."""
    return getattr(node.target, "_schema", None)


def version_of(tensor: Tensor) -> int:
    """It rises with every change in place."""
    return tensor._version


def global_hooks() -> list[dict[int, Any]]:
    """The hooks that run for every module, in the order of `HOOKS`."""
    return [getattr(nn.modules.module, f"_global{name}") for name in HOOKS]


def declared_tensors(module: nn.Module) -> list[Tensor | None]:
    """Its parameters and buffers, without those of its children."""
    return [*module._parameters.values(), *module._buffers.values()]


def replace_children(module: nn.Module, replace: Callable[[nn.Module], nn.Module]) -> None:
    """Gives it a new table of children, so that a copy which shares the old table is not changed."""
    children = module._modules.items()
    vars(module)["_modules"] = {name: None if child is None else replace(child) for name, child in children}


def guards_of(graph: fx.GraphModule) -> Callable[..., None] | None:
    """The function that raises for inputs that an exported graph does not hold for."""
    return getattr(graph, "_guards_fn", None)
