"""Roughly how long a node takes on one core. It only has to tell what is worth a thread's while."""

import math
from typing import Any

from torch import Tensor, fx

from rankwise.graph import internals
from rankwise.graph.effects import inner_nodes
from rankwise.graph.internals import pytree

_MULTIPLICATIONS_PER_US, _ELEMENTS_PER_US, _LOOKUPS_PER_US, _UNKNOWN_US = 30_000, 2_000, 500, 1000
# By the argument whose last dimension is summed over.
_PRODUCTS = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1}
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def _shapes(value: Any) -> list[list[int]]:
    traced = pytree.tree_leaves(fx.node.map_arg(value, lambda node: node.meta.get("val")))
    return [[_hint(size) for size in each.shape] or [1] for each in traced if isinstance(each, Tensor)]


def _hint(size: Any) -> int:
    return size if isinstance(size, int) else size.node.hint or 1024


def cost_us(node: fx.Node) -> float:
    if not isinstance(node.target, internals.Op):
        return sum(map(cost_us, inner_nodes(node)))
    if node.target.namespace not in ("aten", "prims"):
        return _UNKNOWN_US
    inputs, outputs = _shapes(node.args), _shapes(node)
    if node.target.is_view or not inputs or not outputs:
        return 0 if node.target.is_view else sum(map(math.prod, outputs)) / _ELEMENTS_PER_US
    name, sizes, results = internals.name_of(node.target), [*map(math.prod, inputs)], math.prod(outputs[0])
    if name.startswith("embedding"):
        return sizes[1] * inputs[0][-1] / _LOOKUPS_PER_US
    if name in ("index", "index_select", "gather"):
        return results / _LOOKUPS_PER_US
    multiplications = 0.0
    if name in _PRODUCTS:
        multiplications = results * inputs[_PRODUCTS[name]][-1]
    elif name.startswith("conv") and inputs[1:]:
        multiplications = results * math.prod(inputs[1][1:])
    elif name == "scaled_dot_product_attention":
        multiplications = 2 * results * inputs[1][-2]
    elif name in ("einsum", "tensordot", "bilinear"):
        multiplications = math.sqrt(results * math.prod(sizes[:2]))
    elif name in _RECURRENT:
        multiplications = math.prod(inputs[0][:-1]) * sum(sizes[1:])
    return multiplications / _MULTIPLICATIONS_PER_US + max(*sizes, results) / _ELEMENTS_PER_US
