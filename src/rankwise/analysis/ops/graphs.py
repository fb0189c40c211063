"""Breaks replayed graphs down by kernel family and by repeated layer, which needs no capture.

A model's layers run the same kernels, so a graph with 48 layers has most of its kernels a multiple of 48 times.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rankwise.analysis.ops.attribution import Attribution
from rankwise.analysis.ops.results import GraphBreakdown, LayerKernel, Share
from rankwise.core.arrays import Ints, groups
from rankwise.traces.columns import Trace
from rankwise.traces.families import Family, family_of, is_expert_kernel
from rankwise.traces.vocabulary import is_comm_kernel

_FEWEST_LAYERS = 3
# From this many layers, a kernel may also run once before or after them, as a norm does.
_LAYERS_FOR_ONE_MORE = 6
# The most layers are taken that account for this much of the time. Some models alternate two kinds of attention.
_LEAST_SHARE_IN_LAYERS = 0.75
_MOST_GRAPHS = 50


class Replay(NamedTuple):
    """One launch of a graph."""

    pieces: Ints  # of the attribution, in the order they began
    kernels: tuple[str, ...]
    step: int
    is_on_one_stream: bool


def replays(trace: Trace, attribution: Attribution) -> Iterator[Replay]:
    events = trace.events
    pieces = np.flatnonzero(attribution.from_graph)
    pieces = pieces[np.argsort(attribution.row[pieces], kind="stable")]
    for _, positions in groups(events.launch[attribution.row[pieces]]):
        rows = attribution.row[pieces[positions]]
        yield Replay(
            pieces=pieces[positions],
            kernels=tuple(events.names[name] for name in events.name[rows].tolist()),
            step=int(attribution.step[pieces[positions[0]]]),
            is_on_one_stream=bool((events.lane[rows] == events.lane[rows[0]]).all()),
        )


@dataclass
class _Launches:
    """Those of graphs with the same kernels."""

    order: tuple[str, ...]  # of the first launch
    count: int = 0
    time_ns: Counter[str] = field(default_factory=Counter)  # by kernel
    with_operator_ns: int = 0


class GraphTally:
    def __init__(self) -> None:
        self._graphs: dict[tuple[str | None, frozenset[tuple[str, int]]], _Launches] = {}  # by step kind and kernels

    def add(self, trace: Trace, step_kinds: list[str | None], attribution: Attribution) -> None:
        has_operator = attribution.has_operator
        for replay in replays(trace, attribution):
            key = (step_kinds[replay.step] if replay.step >= 0 else None, frozenset(Counter(replay.kernels).items()))
            launches = self._graphs.setdefault(key, _Launches(replay.kernels))
            time_ns = attribution.time[replay.pieces]
            launches.count += 1
            launches.with_operator_ns += int(time_ns[has_operator[replay.pieces]].sum())
            for kernel, kernel_ns in zip(replay.kernels, time_ns.tolist(), strict=True):
                launches.time_ns[kernel] += kernel_ns

    def result(self) -> tuple[GraphBreakdown, ...]:
        """The costliest first."""
        graphs = [(kind, launches) for (kind, _), launches in self._graphs.items() if launches.time_ns.total()]
        graphs.sort(key=lambda graph: -graph[1].time_ns.total())
        return tuple(_breakdown(kind, launches) for kind, launches in graphs[:_MOST_GRAPHS])


def _family(kernel: str) -> str:
    if is_comm_kernel(kernel):
        return str(Family.COMMUNICATION)
    return "experts" if is_expert_kernel(kernel) else str(family_of(kernel))


def _breakdown(step_kind: str | None, launches: _Launches) -> GraphBreakdown:
    total_ns, counts = launches.time_ns.total(), Counter(launches.order)
    by_family: Counter[str] = Counter()
    for kernel, time_ns in launches.time_ns.items():
        by_family[_family(kernel)] += time_ns
    layers = _layer_count(counts, launches.time_ns)
    layer_kernels = [
        LayerKernel(
            name=kernel,
            family=_family(kernel),
            calls=round(calls, 2),
            device_us=round(calls * launches.time_ns[kernel] / counts[kernel] / launches.count) / 1000,
        )
        for kernel, calls in _calls_in_a_layer(launches.order, layers).items()
    ]
    return GraphBreakdown(
        step_kind=step_kind,
        launches=launches.count,
        kernels=len(launches.order),
        device_us=round(total_ns / launches.count) / 1000,
        attributed_share=round(launches.with_operator_ns / total_ns, 5),
        families=tuple(
            Share(name, device_us=round(time_ns / launches.count) / 1000, share=round(time_ns / total_ns, 5))
            for name, time_ns in by_family.most_common()
        ),
        layers=layers,
        layer_us=round(sum(kernel.device_us for kernel in layer_kernels), 3) if layers else None,
        layer_kernels=tuple(layer_kernels),
    )


def _layer_count(counts: Counter[str], time_ns: Counter[str]) -> int | None:
    """Some kernel must run exactly once in each layer, to mark where one begins."""
    for layers in sorted({count for count in counts.values() if count >= _FEWEST_LAYERS}, reverse=True):
        remainders = (0, 1, layers - 1) if layers >= _LAYERS_FOR_ONE_MORE else (0,)
        repeated = [kernel for kernel, count in counts.items() if count > 1 and count % layers in remainders]
        if sum(time_ns[kernel] for kernel in repeated) >= _LEAST_SHARE_IN_LAYERS * time_ns.total():
            return layers
    return None


def _calls_in_a_layer(order: tuple[str, ...], layers: int | None) -> dict[str, float]:
    """By kernel, in their order: its mean calls between one layer's marking kernel and the next layer's."""
    if not layers:
        return {}
    counts = Counter(order)
    marker = next(kernel for kernel in order if counts[kernel] == layers)
    marks = [position for position, kernel in enumerate(order) if kernel == marker]
    between = Counter(order[marks[0] : marks[-1]])
    return {kernel: calls / (layers - 1) for kernel, calls in between.items()}
