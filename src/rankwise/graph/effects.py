"""Which nodes must wait for which: for their values, for writes to memory that they share, and for random numbers."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from rankwise.graph import internals
from rankwise.graph.internals import pytree

_OUTSIDE = "outside"  # the inputs, any of which may share memory with another at run time
_IN_ORDER = "in order"
# These update their running statistics, and their schemas do not say so.
_KEEPS_STATISTICS = ("training", "use_input_stats")


def arguments_of(node: fx.Node) -> Iterator[tuple[Any, Any]]:
    """The schema's arguments with their values."""
    for at, argument in enumerate(getattr(internals.schema_of(node), "arguments", ())):
        yield argument, node.args[at] if at < len(node.args) else node.kwargs.get(argument.name, argument.default_value)


def nodes_in(value: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.node.map_arg(value, found.append)
    return found


def inner_nodes(node: fx.Node) -> Iterator[fx.Node]:
    """Those of a region that it runs, such as a branch or an autocast block."""
    for each in node.all_input_nodes:
        if each.op == "get_attr" and isinstance(region := attribute(each), fx.GraphModule):
            yield from (inner for inner in region.graph.nodes if inner.op == "call_function")


def attribute(node: fx.Node) -> Any:
    found: Any = node.graph.owning_module
    for name in str(node.target).split("."):
        found = getattr(found, name)
    return found


def _written(node: fx.Node) -> list[fx.Node]:
    if any(map(_written, inner_nodes(node))):
        return node.all_input_nodes
    own = list(arguments_of(node))
    updates = any(argument.name in _KEEPS_STATISTICS and value for argument, value in own)
    return nodes_in(
        [
            value
            for argument, value in own
            if (argument.alias_info and argument.alias_info.is_write)
            or (updates and argument.name.startswith("running_"))
        ]
    )


def _keeps_its_turn(node: fx.Node) -> bool:
    """It draws random numbers, or is run only for what it does besides."""
    values = {argument.name: value for argument, value in arguments_of(node)}
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        return values.get("train") is not False and values.get("dropout_p") != 0
    silent = bool(values) and not internals.schema_of(node).returns and not _written(node)
    return silent or any(map(_keeps_its_turn, inner_nodes(node)))


def _storages(value: Any) -> list[object]:
    tensors = [each for each in pytree.tree_leaves(value) if isinstance(each, Tensor)]
    identity: Any = StorageWeakRef
    return [identity(each.untyped_storage()) if each.layout == torch.strided else _OUTSIDE for each in tensors]


def _memories(nodes: list[fx.Node]) -> dict[fx.Node, set[object]]:
    """The storages that each value may lie in. A view in the schema counts even if it was a copy when traced."""
    found: dict[fx.Node, set[object]] = defaultdict(lambda: {_OUTSIDE})
    by_storage: dict[object, set[object]] = {}

    for node in nodes:
        for source in node.all_input_nodes:
            if source.op == "get_attr":
                found[source] = set(_storages(attribute(source)))
            for storage in _storages(source.meta.get("val")):
                by_storage.setdefault(storage, found[source])
        own = {each for storage in _storages(node.meta.get("val")) for each in by_storage.get(storage, {storage})}
        described = list(arguments_of(node))
        # Dropout that is off returns its input, and its schema does not say so.
        aliased = [value for argument, value in described if argument.alias_info or "dropout" in str(node.target)]
        for source in nodes_in(aliased) if described else node.all_input_nodes:
            own |= found[source]
        found[node] = own
    return found


def dependencies(nodes: list[fx.Node]) -> dict[fx.Node, set[fx.Node]]:
    memories, known = _memories(nodes), set(nodes)
    writer: dict[object, fx.Node] = {}
    readers: dict[object, set[fx.Node]] = defaultdict(set)
    found = {}
    for node in nodes:
        read = {memory for each in node.all_input_nodes for memory in memories[each]}
        written = {memory for each in _written(node) for memory in memories[each]}
        written |= {_IN_ORDER} if _keeps_its_turn(node) else set()
        found[node] = known.intersection(node.all_input_nodes) | {
            writer[each] for each in read | written if each in writer
        }
        for memory in written:
            found[node] |= readers.pop(memory, set())
            writer[memory] = node
        for memory in read - written:
            readers[memory].add(node)
    return found
