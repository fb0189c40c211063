"""A graph as tasks: chains of nodes that one thread runs in order. A plan never changes, so runs can share it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from rankwise.graph import internals
from rankwise.graph.costs import cost_us
from rankwise.graph.effects import attribute, dependencies, nodes_in
from rankwise.graph.tracing import Traced

Builder = Callable[[list[Any]], Any]
# It checks what the inputs' key already has, and would tie a graph to one autocast state.


class NodeCall(NamedTuple):
    function: Callable[..., Any]
    arguments: Builder
    keywords: Builder
    slot: int
    last_uses: tuple[int, ...]  # slots that no other task reads
    shared_uses: tuple[int, ...]  # slots that this task is done with, and others may not be
    name: str


class Task(NamedTuple):
    steps: tuple[NodeCall, ...]
    successors: tuple[int, ...]  # the one with the most work behind it first
    heavy: bool  # worth handing to another thread
    alone: bool  # heavy, and no other heavy task can run beside it


@dataclass(frozen=True)
class GraphPlan:
    tasks: tuple[Task, ...]
    waiting: tuple[int, ...]  # each task's number of predecessors
    readers: dict[int, int]  # the number of tasks that read each shared slot
    constants: tuple[Any, ...]  # by slot; the inputs' come first
    output: Builder
    traced: Traced

    @property
    def branches(self) -> int:
        return sum(each.heavy and not each.alone for each in self.tasks)


def _builder(template: Any, slots: dict[fx.Node, int]) -> Builder:
    if isinstance(template, fx.Node):
        slot = slots[template]
        return lambda values: values[slot]
    if not nodes_in(template):
        return lambda _: template
    if isinstance(template, list | tuple):
        parts, kind = [_builder(each, slots) for each in template], list if isinstance(template, list) else tuple
        return lambda values: kind([each(values) for each in parts])
    return lambda values: fx.node.map_arg(template, lambda node: values[slots[node]])


def _chains(nodes: list[fx.Node], before: dict[fx.Node, set[fx.Node]]) -> list[list[fx.Node]]:
    """In an order in which they could run."""
    followers = Counter(each for own in before.values() for each in own)
    chains: list[list[fx.Node]] = []
    chain_of: dict[fx.Node, list[fx.Node]] = {}
    for node in nodes:
        only = next(iter(before[node])) if len(before[node]) == 1 else None
        if only is None or followers[only] > 1:
            chains.append([])
        chain_of[node] = chains[-1] if only is None or followers[only] > 1 else chain_of[only]
        chain_of[node].append(node)
    return chains


def _alone(heavy: list[bool], predecessors: list[set[int]], successors: list[set[int]]) -> list[bool]:
    """Sets of heavy tasks are bits here."""
    related = [0] * len(heavy)
    for order, neighbours in ((range(len(heavy)), predecessors), (range(len(heavy) - 1, -1, -1), successors)):
        reached = [0] * len(heavy)
        for task in order:
            reached[task] = heavy[task] << task
            for each in neighbours[task]:
                reached[task] |= reached[each]
            related[task] |= reached[task]
    total = sum(heavy)
    return [own and bits.bit_count() == total for own, bits in zip(heavy, related, strict=True)]


def make_plan(traced: Traced, inline_below_us: float) -> GraphPlan:
    everything = list(traced.module.graph.nodes)
    nodes = [each for each in everything if each.op == "call_function" and each.target is not internals.ASSERT_METADATA]
    ordered = sorted(everything, key=lambda node: node.op != "placeholder")
    slots = {node: slot for slot, node in enumerate(ordered)}
    before = dependencies(nodes)
    chains = _chains(nodes, before)
    task_of = {node: task for task, chain in enumerate(chains) for node in chain}
    predecessors = [{task_of[each] for each in before[chain[0]]} for chain in chains]
    successors: list[set[int]] = [set() for _ in chains]
    for task, own in enumerate(predecessors):
        for each in own:
            successors[each].add(task)
    costs = [sum(map(cost_us, chain)) for chain in chains]
    # Between operators a thread needs the GIL, so a long chain of tiny ones gains nothing either.
    heavy = [cost >= inline_below_us * max(1, len(chain) / 8) for cost, chain in zip(costs, chains, strict=True)]
    behind = costs.copy()
    for task in reversed(range(len(chains))):
        behind[task] += max((behind[each] for each in successors[task]), default=0)

    kept = set(everything[-1].all_input_nodes)
    last_use = {(source, task_of[node]): node for node in nodes for source in (*node.all_input_nodes, node)}
    readers = Counter(source for source, _ in last_use if source in task_of and source not in kept)

    def step(node: fx.Node) -> NodeCall:
        done = [
            each for each in (*node.all_input_nodes, node) if each in readers and last_use[each, task_of[node]] is node
        ]
        own, shared = (tuple(slots[each] for each in done if (readers[each] > 1) is wanted) for wanted in (False, True))
        where = [path.partition("inner.")[2] for path, _ in node.meta.get("nn_module_stack", {}).values()]
        name = f"{node.target}{f' in {where[-1]}' if where and where[-1] else ''}"
        function: Any = node.target
        return NodeCall(
            function, _builder(node.args, slots), _builder(node.kwargs, slots), slots[node], own, shared, name
        )

    alone = _alone(heavy, predecessors, successors)
    return GraphPlan(
        tasks=tuple(
            Task(
                tuple(map(step, chain)),
                tuple(sorted(successors[at], key=lambda each: -behind[each])),
                heavy[at],
                alone[at],
            )
            for at, chain in enumerate(chains)
        ),
        waiting=tuple(map(len, predecessors)),
        readers={slots[node]: count for node, count in readers.items() if count > 1},
        constants=tuple(attribute(node) if node.op == "get_attr" else None for node in ordered),
        output=_builder(everything[-1].args[0], slots),
        traced=traced,
    )
