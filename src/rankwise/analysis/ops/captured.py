"""Ties the kernels of a replayed graph to the operators that launched them when the graph was captured.

A replay's kernels share one launch, and have no operators. A capture has the operators and their launches, and no
kernels. The two are matched node by node, and only where nothing is in doubt:

1. They must have the same nodes. ROCm names the kernel of each launch, so the names must agree. CUDA does not, so the
   counts must agree, like calls must get like kernels, and each kernel must suit its operator.
2. The shapes must not make the products faster than the device can be.
3. A server captures the same kernels for many batch sizes. The capture must be the one for the step's batch.
4. Where several captures still fit, they must agree on every operator and shape.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rankwise.analysis.ops.attribution import Attribution, Origin, find_origins
from rankwise.analysis.ops.graphs import Replay, replays
from rankwise.analysis.ops.results import Peaks
from rankwise.analysis.rank.enclosing import enclosing, named
from rankwise.analysis.rank.steps import Steps
from rankwise.core.arrays import Ints, ordinals
from rankwise.core.text import listing
from rankwise.traces.arithmetic import PRODUCTS, arithmetic_of
from rankwise.traces.captures import Capture, find_captures
from rankwise.traces.columns import Role, Trace
from rankwise.traces.families import ARITHMETIC, Family, family_of
from rankwise.traces.vocabulary import SEARCHED_CHARS

# A graph may run a copy or a fill as a kernel of the driver's.
_COPY, _UNNAMED = "a copy", ""
_DRIVER_COPY = re.compile(r"mem(?:cpy|set)\d*(?:_\w+)?$|__amd_rocclr_(?:copy|fill)", re.IGNORECASE)
_SIZE_IN_ANNOTATION = re.compile(r"(?:capture_|(?<![a-z])bs[=_])(\d{1,9})")
# Servers pad a batch to the next size that they captured. From 16 on, those sizes are at least this far apart.
_SIZE_SPACING, _SPACED_FROM = 8, 16
_WIDEST_SPACING_SHARE = 1 / 8  # of a large size. Across a wider gap, captures are missing
# Published peaks are rounded, and a cache can serve a part of the bytes.
_MOST_OF_PEAK = 1.2
_LIGHT_FAMILIES = {Family.NORM, Family.ELEMENTWISE, Family.COPY}


@dataclass(frozen=True)
class CapturedGraph:
    """Each tuple is by node."""

    kernels: tuple[str, ...]
    origins: tuple[Origin, ...]
    calls: tuple[int, ...]  # the same for the nodes of one call to an operator
    batch_size: int | None
    is_one_of_many: bool  # an annotation gives its batch size, as when a server captures a graph for each
    has_branches: bool


class _Match(NamedTuple):
    graph: CapturedGraph
    nodes: list[int]  # for each of the replay's kernels, its node, or -1 where that is in doubt

    def origins(self) -> list[Origin | None]:
        return [self.graph.origins[node] if node >= 0 else None for node in self.nodes]


def captured_graphs(trace: Trace) -> list[CapturedGraph]:
    captures = find_captures(trace.events)
    if not captures:
        return []
    events = trace.events
    launches = np.concatenate([capture.launches for capture in captures])
    found = find_origins(trace, launches)
    gives_size = (events.role == Role.ANNOTATION) & named(events, _annotated_size)
    size_rows = enclosing(events, gives_size, np.array([capture.begin for capture in captures]))
    graphs, first = [], 0
    for capture, size_row in zip(captures, size_rows.tolist(), strict=True):
        nodes = slice(first, first + len(capture.launches))
        first = nodes.stop
        # The annotation around a capture says nothing of the replay.
        origins = tuple(found.distinct[index]._replace(annotation="") for index in found.position[nodes].tolist())
        annotated_size = _annotated_size(events.names[events.name[size_row]]) if size_row >= 0 else None
        graphs.append(
            CapturedGraph(
                kernels=tuple(_launched_kernels(trace, capture)),
                origins=origins,
                calls=tuple(np.where(found.operator[nodes] >= 0, found.operator[nodes], capture.launches).tolist()),
                batch_size=annotated_size or _commonest_rows(origins),
                is_one_of_many=annotated_size is not None,
                has_branches=capture.has_branches,
            )
        )
    return graphs


def _annotated_size(name: str) -> int | None:
    found = _SIZE_IN_ANNOTATION.search(name[:SEARCHED_CHARS])
    return int(found[1]) if found else None


def _commonest_rows(origins: tuple[Origin, ...]) -> int | None:
    """In a server, most operators' first matrix has a row for each token."""
    matrices = (next((shape for shape in origin.inputs.shapes if len(shape) > 1), ()) for origin in origins)
    rows = Counter(shape[0] for shape in matrices if shape and isinstance(shape[0], int))
    return rows.most_common(1)[0][0] if rows else None


def _launched_kernels(trace: Trace, capture: Capture) -> Iterator[str]:
    events = trace.events
    for row in capture.launches.tolist():
        call = events.names[events.name[row]].lower()
        yield _COPY if "memcpy" in call or "memset" in call else trace.launched_kernels.get(row, _UNNAMED)


class GraphMatcher:
    """`doubts` says why any replay was left unmatched."""

    def __init__(self, graphs: list[CapturedGraph]) -> None:
        self._graphs: dict[int, list[CapturedGraph]] = defaultdict(list)  # by their number of nodes
        self._matches: dict[tuple[tuple[str, ...], bool, int], _Match | None] = {}
        self.doubts: dict[str, None] = {}
        self.assumed_batch = False  # a match was made with no batch size to check
        self.went_by_order = False  # or with no kernels' names
        self.add(graphs)

    def add(self, graphs: list[CapturedGraph]) -> None:
        for graph in graphs:
            self._graphs[len(graph.kernels)].append(graph)
            self._matches.clear()

    def see_inside(self, trace: Trace, steps: Steps, attribution: Attribution, peaks: Peaks | None) -> Attribution:
        """The attribution, with the matched kernels given to their operators."""
        if not self._graphs:
            return attribution
        numbers: dict[Origin, int] = {}
        origin, call = attribution.origin.copy(), attribution.call.copy()
        next_call = len(trace.events.start)  # past every row, which is what the other calls go by
        for replay in replays(trace, attribution):
            batch = steps.batches[replay.step] if steps.batches and replay.step >= 0 else None
            size = (batch.tokens or batch.requests) if batch else 0
            if (match := self._match(replay, size, attribution.time[replay.pieces], peaks)) is None:
                continue
            for piece, node in zip(replay.pieces.tolist(), match.nodes, strict=True):
                if node >= 0:
                    captured = match.graph.origins[node]
                    annotation = attribution.origins[origin[piece]].annotation
                    number = numbers.setdefault(captured._replace(annotation=annotation), len(numbers))
                    origin[piece] = len(attribution.origins) + number
                    call[piece] = next_call + match.graph.calls[node]
            next_call += max(match.graph.calls) + 1
        return replace(attribution, origins=[*attribution.origins, *numbers], origin=origin, call=call)

    def _match(self, replay: Replay, size: int, time_ns: Ints, peaks: Peaks | None) -> _Match | None:
        key = (replay.kernels, replay.is_on_one_stream, size)
        if key not in self._matches:
            match = self._only_match(replay, size)
            if match and peaks and _is_too_fast(match, time_ns, peaks):
                match = self._doubt("with the captured shapes, the products would be faster than the device can be")
            self._matches[key] = match
            self.went_by_order |= bool(match and _UNNAMED in match.graph.kernels)
        return self._matches[key]

    def _only_match(self, replay: Replay, size: int) -> _Match | None:
        kernels = tuple(_COPY if _is_copy(kernel) else kernel for kernel in replay.kernels)
        tried = (
            (graph, _nodes(graph, kernels, replay.is_on_one_stream)) for graph in self._graphs.get(len(kernels), ())
        )
        matches = [_Match(graph, nodes) for graph, nodes in tried if nodes]
        if not matches:
            return self._doubt("no captured graph has the same kernels")
        if size and (sizes := sorted({match.graph.batch_size or 0 for match in matches} - {0})):
            if (padded := _padded_size(size, sizes)) is None:
                captured = listing([f"{captured_size:,}" for captured_size in sizes])
                return self._doubt(f"a step has a batch of {size:,}, and the graphs were captured for {captured}")
            matches = [match for match in matches if match.graph.batch_size == padded]
        if any(match.origins() != matches[0].origins() for match in matches[1:]):
            return self._doubt("several captured graphs fit, and they differ in their operators or shapes")
        if not size and matches[0].graph.is_one_of_many:
            return self._doubt("the capture is for one batch size, and no annotation gives the step's")
        if -1 in matches[0].nodes:
            self._doubt("kernels of one name run on parallel branches, so their order tells nothing")
        self.assumed_batch |= not size and matches[0].graph.batch_size is not None
        return matches[0]

    def _doubt(self, reason: str) -> _Match | None:
        self.doubts[reason] = None
        return None


def _is_too_fast(match: _Match, time_ns: Ints, peaks: Peaks) -> bool:
    """Another model of the same design has the same kernels, and other shapes."""
    least_ns = {}  # by call
    taken_ns = 0
    for node, origin, kernel_ns in zip(match.nodes, match.origins(), time_ns.tolist(), strict=True):
        if origin and origin.operator in PRODUCTS and (model := arithmetic_of(origin.operator, origin.inputs)):
            computing_ns = model.flops / 1000 / max(peaks.tflops.values(), default=math.inf)
            least_ns[match.graph.calls[node]] = max(computing_ns, model.size_bytes / (peaks.gb_per_s or math.inf))
            taken_ns += kernel_ns
    return sum(least_ns.values()) > _MOST_OF_PEAK * taken_ns


def _is_copy(kernel: str) -> bool:
    return kernel.startswith(("Memcpy", "Memset")) or bool(_DRIVER_COPY.match(kernel[:SEARCHED_CHARS]))


def _padded_size(size: int, captured: list[int]) -> int | None:
    """The captured size that serves a batch, unless a nearer one may have been captured and not given."""
    padded = next((larger for larger in captured if larger >= size), None)
    if padded is None or padded == size:
        return padded
    previous = max((smaller for smaller in captured if smaller < size), default=None)
    follows_closely = previous is not None and padded - previous <= max(_SIZE_SPACING, padded * _WIDEST_SPACING_SHARE)
    is_next_multiple = size > _SPACED_FROM and padded - size < _SIZE_SPACING and not padded % _SIZE_SPACING
    return padded if follows_closely or is_next_multiple else None


def _nodes(graph: CapturedGraph, kernels: tuple[str, ...], is_on_one_stream: bool) -> list[int] | None:
    """For each replayed kernel its node, or None if this is another graph."""
    in_order = list(range(len(kernels)))
    is_serial = is_on_one_stream or not graph.has_branches
    if _UNNAMED in graph.kernels:
        return in_order if is_serial and _fits_without_names(graph, kernels) else None
    if graph.kernels == kernels and is_serial:
        return in_order
    if not graph.has_branches or sorted(graph.kernels) != sorted(kernels):
        return None
    # Branches overtake each other. A name still tells the operator, if every launch of it came from the same one.
    nodes_by_name: dict[str, list[int]] = defaultdict(list)
    for node, name in enumerate(graph.kernels):
        nodes_by_name[name].append(node)
    telling = {
        name: iter(nodes) for name, nodes in nodes_by_name.items() if len({graph.origins[node] for node in nodes}) == 1
    }
    return [next(telling[name]) if name in telling else -1 for name in kernels]


def _fits_without_names(graph: CapturedGraph, kernels: tuple[str, ...]) -> bool:
    kernels_of_call: dict[int, list[str]] = defaultdict(list)
    for launched, kernel, call in zip(graph.kernels, kernels, graph.calls, strict=True):
        if kernel != launched and (launched != _UNNAMED or kernel == _COPY):
            return False
        kernels_of_call[call].append(kernel)
    first_nodes = np.flatnonzero(ordinals(np.array(graph.calls)) == 0).tolist()
    seen: dict[tuple[Origin, int], list[str]] = {}
    products = 0
    for node in first_nodes:
        origin, launched_by_call = graph.origins[node], kernels_of_call[graph.calls[node]]
        if (
            origin.inputs.shapes
            and seen.setdefault((origin, len(launched_by_call)), launched_by_call) != launched_by_call
        ):
            return False
        families = set(map(family_of, launched_by_call))
        if origin.operator in PRODUCTS:
            products += 1
            if families.isdisjoint((Family.GEMM, Family.CONVOLUTION)):
                return False
        elif family_of(origin.operator) in _LIGHT_FAMILIES and not families.isdisjoint(ARITHMETIC):
            return False
    return products > 0  # with none, only the count would speak for the match
