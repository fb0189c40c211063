"""Puts one rank's operators, shares and host side together."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from rankwise.analysis.job.step_kinds import SERVING_KINDS
from rankwise.analysis.job.window import Recording
from rankwise.analysis.ops.attribution import PHASES, attribute
from rankwise.analysis.ops.captured import GraphMatcher, captured_graphs
from rankwise.analysis.ops.graphs import GraphTally
from rankwise.analysis.ops.host_side import HostTally
from rankwise.analysis.ops.peaks import choose_peaks, peak_tflops
from rankwise.analysis.ops.results import Operator, OperatorProfile, Peaks, Share, Utilization
from rankwise.analysis.ops.tally import Row, Tally, TallyKey
from rankwise.analysis.rank.summary import RankSummary
from rankwise.analysis.rank.work import find_work
from rankwise.analysis.results import SCHEMA, Finding
from rankwise.analysis.study import Study
from rankwise.analysis.tables.limits import limits
from rankwise.analysis.tables.ranks import step_count, step_kinds, step_us
from rankwise.core.errors import RankwiseError
from rankwise.core.text import listing, name_matcher, percent
from rankwise.traces.columns import Trace
from rankwise.traces.families import ARITHMETIC, Family

_SORTS = {
    "time": "device_us",
    "count": "count",
    "tflops": "tflops",
    "gbps": "gb_per_s",
    "peak": "peak_share",
    "name": "name",
}
_CHOICES = {"sort": [*_SORTS], "family": [*map(str, Family)], "phase": [*PHASES, *SERVING_KINDS]}
# A kernel with one of these in its name multiplies fp32 as TF32.
_TF32_MARKS = ("tf32", "xf32", "tensorop")
# From these shares of the time, a warning says that the operators are not the whole picture.
_MUCH_IN_GRAPHS = 0.2
_MUCH_UNATTRIBUTED = 0.1
_MOST_DOUBTS = 3  # that a warning spells out
# No cache is this fast. An operator that seems to be touches only a part of some input, such as an embedding table.
_IMPOSSIBLE_GB_PER_S = 30_000


@dataclass(frozen=True)
class Request:
    match: tuple[str, ...] = ()
    family: str | None = None
    phase: str | None = None
    sort: str = "time"
    device: str | None = None
    peak_tflops: float | None = None
    peak_gb_per_s: float | None = None

    def __post_init__(self) -> None:
        for option, choices in _CHOICES.items():
            value = getattr(self, option)
            if value is not None and value not in choices:
                raise RankwiseError(f"There is no {option} {value!r}. Choose from {listing(choices, len(choices))}.")
        self.peaks("", 0)  # rejects a bad device or peak before any trace is read

    def peaks(self, recorded: str, memory_bytes: int) -> Peaks | None:
        return choose_peaks(
            recorded, memory_bytes, device=self.device, tflops=self.peak_tflops, gb_per_s=self.peak_gb_per_s
        )


def profile(
    study: Study,
    rank: int,
    traces: Iterable[tuple[Recording, Trace]],
    request: Request,
    findings: Iterable[Finding],
    captures: Iterable[Trace] = (),
) -> OperatorProfile:
    """`captures` are the traces of the captures of the graphs that this rank launches."""
    tally, host, graphs, summaries = Tally(), HostTally(), GraphTally(), []
    matcher = GraphMatcher([graph for capture in captures for graph in captured_graphs(capture)])
    for recording, trace in traces:
        summary, kinds = recording.summary, study.kinds_of(recording)
        work = find_work(trace, summary.steps)
        matcher.add(captured_graphs(trace))
        published = choose_peaks(*summary.header.device, device=None, tflops=None, gb_per_s=None)
        attribution = matcher.see_inside(trace, summary.steps, attribute(trace, summary.steps, work), published)
        tally.add(trace, kinds, attribution, only=request.phase)
        graphs.add(trace, kinds, attribution)
        host.add(trace, work)
        summaries.append(summary)
    has_device = any(summary.has_device for summary in summaries)
    device_name, memory_bytes = summaries[0].header.device if has_device else ("", 0)
    peaks = request.peaks(device_name, memory_bytes)
    operators = [_operator(key, row, peaks) for key, row in tally.rows.items() if row.time_ns]
    total_ns = sum(row.time_ns for row in tally.rows.values())
    timed_ns = sum(_timed_ns(summary) for summary in summaries)
    utilization = None if request.phase else _utilization(tally, peaks, timed_ns)
    return OperatorProfile(
        schema=SCHEMA,
        rank=rank,
        world_size=study.job.world_size,
        steps=step_count(study),
        step_us=step_us(study),
        step_kind=study.main_steps.kind,
        step_kinds=step_kinds(study),
        has_device=has_device,
        device_us=total_ns / 1000,
        unattributed_us=tally.time_ns_of("unattributed") / 1000,
        graph_us=tally.time_ns_of("graph") / 1000,
        operators=_chosen(operators, request),
        families=_shares(tally, "family", total_ns),
        phases=_shares(tally, "phase", total_ns),
        modules=_shares(tally, "module", total_ns),
        annotations=_shares(tally, "annotation", total_ns),
        sources=_shares(tally, "source", total_ns),
        backward_by_forward_operator=_shares(tally, "forward", total_ns),
        peaks=peaks,
        utilization=utilization,
        host=host.result(),
        findings=tuple(findings),
        warnings=(
            *_graph_warnings(matcher, tally.time_ns_of("graph") / max(total_ns, 1)),
            *_warnings(tally, total_ns, peaks, device_name if has_device else None),
            *limits(study),
        ),
        captured_us=tally.captured_ns / 1000,
        graphs=tuple(graph for graph in graphs.result() if request.phase in (None, "forward", graph.step_kind)),
    )


def _timed_ns(summary: RankSummary) -> float:
    """The length of a trace's steps or, if it marks none, of all its work."""
    return float(summary.step_times.length.sum()) if summary.steps.marked else summary.split.span_ns


def _rounded(value: float | None) -> float | None:
    return float(f"{value:.5g}") if value else None


def _costliest(row: Row, facet: str) -> str | None:
    """The kernel, module or the like that has most of the row's time."""
    times = row.facets.get(facet)
    return times.most_common(1)[0][0] if times else None


def _roof_tflops(key: TallyKey, row: Row, peaks: Peaks | None) -> float | None:
    """Only products run on the matrix units, and in fp32 only where they use TF32."""
    if not row.is_product:
        return peak_tflops(peaks, "fp32")
    dtype_peak = peak_tflops(peaks, key.dtype)
    if key.dtype != "fp32":
        return dtype_peak
    kernel = (_costliest(row, "kernel") or "").lower()
    too_fast_for_fp32 = dtype_peak is not None and row.tflops > dtype_peak
    if too_fast_for_fp32 or any(mark in kernel for mark in _TF32_MARKS):
        return peak_tflops(peaks, "tf32") or dtype_peak
    return dtype_peak


def _roofline(key: TallyKey, row: Row, peaks: Peaks | None) -> tuple[str | None, float | None]:
    """The roof that an operator is under, and the share of that roof that it reaches."""
    roof = _roof_tflops(key, row, peaks)
    bandwidth = peaks.gb_per_s if peaks else None
    # Norms and elementwise operators are below the ridge of every device, so they need no peak to be placed.
    if row.gb_per_s and not row.is_product:
        return "memory", row.gb_per_s / bandwidth if bandwidth else None
    if not roof:
        return None, None
    compute_share = row.tflops / roof
    if not row.gb_per_s or not bandwidth:
        return None, compute_share
    memory_share = row.gb_per_s / bandwidth
    return ("compute", compute_share) if compute_share > memory_share else ("memory", memory_share)


def _operator(key: TallyKey, row: Row, peaks: Peaks | None) -> Operator:
    if row.gb_per_s > _IMPOSSIBLE_GB_PER_S and not row.is_product:
        row = replace(row, flops=0, size_bytes=0)
    bound, peak_share = _roofline(key, row, peaks)
    family = str(row.arithmetic.family) if row.arithmetic and row.is_product else _costliest(row, "family")
    return Operator(
        name=key.name,
        shapes=key.shapes,
        count=row.calls,
        device_us=row.time_ns / 1000,
        tflops=_rounded(row.tflops),
        dtype=key.dtype,
        family=family or Family.OTHER,
        gb_per_s=_rounded(row.gb_per_s),
        bound=bound,
        peak_share=_rounded(peak_share),
        origin=key.origin,
        step_kind=key.step_kind,
        phases={phase: time / 1000 for phase, time in row.facets["phase"].most_common()},
        kernel=_costliest(row, "kernel"),
        module=_costliest(row, "module"),
        annotation=_costliest(row, "annotation"),
        source=_costliest(row, "source"),
        forward_operator=_costliest(row, "forward"),
    )


def _chosen(operators: list[Operator], request: Request) -> tuple[Operator, ...]:
    """The operators that the request asks for, in its order. Ties go by time, and then by name."""
    matches = name_matcher(request.match or [""])

    def is_wanted(operator: Operator) -> bool:
        texts = (operator.name, operator.kernel, operator.module, operator.source)
        return request.family in (None, operator.family) and any(matches(text) for text in texts if text)

    chosen = sorted(filter(is_wanted, operators), key=lambda operator: (-operator.device_us, operator.name))
    if request.sort == "name":
        chosen.sort(key=lambda operator: operator.name)
    else:
        chosen.sort(key=lambda operator: getattr(operator, _SORTS[request.sort]) or 0, reverse=True)
    return tuple(chosen)


def _shares(tally: Tally, facet: str, total_ns: float) -> tuple[Share, ...]:
    times: Counter[str] = Counter()
    for row in tally.rows.values():
        times.update(row.facets.get(facet, {}))
    compute_ns = sum(tally.compute_ns.values()) if facet == "family" else 0
    return tuple(
        Share(
            name=name,
            device_us=time / 1000,
            share=round(time / total_ns, 5),
            compute_share=round(tally.compute_ns[name] / compute_ns, 5) if compute_ns else None,
        )
        for name, time in times.most_common()
        if time
    )


def _utilization(tally: Tally, peaks: Peaks | None, timed_ns: float) -> Utilization | None:
    products = {key: row for key, row in tally.rows.items() if row.is_product}
    flops = sum(row.step_flops.total() for row in products.values())
    if not flops or not timed_ns:
        return None
    all_ns = recompute_ns = 0.0  # what the work would take at the peak
    counted_ns = 0
    for key, row in products.items():
        roof = _roof_tflops(key, row, peaks)
        if roof:
            all_ns += row.step_flops.total() / roof / 1000
            recompute_ns += row.step_flops["recompute"] / roof / 1000
        if roof or not peaks:
            counted_ns += sum(row.facets["family"][family] for family in ARITHMETIC)
    product_ns = sum(tally.compute_ns[family] for family in ARITHMETIC)
    return Utilization(
        tflops=_rounded(flops / timed_ns / 1000) or 0.0,
        share=_rounded(all_ns / timed_ns),
        share_without_recompute=_rounded((all_ns - recompute_ns) / timed_ns),
        counted=round(counted_ns / max(product_ns, 1), 3),
    )


def _graph_warnings(matcher: GraphMatcher, unexplained_share: float) -> Iterator[str]:
    in_graphs = f"{percent(unexplained_share)} of the time is in graph launches"
    if matcher.doubts and unexplained_share:
        why = "; ".join(islice(matcher.doubts, _MOST_DOUBTS))
        yield f"{in_graphs} that no capture explains: {why}. Give this run's captures for every batch size."
    elif unexplained_share > _MUCH_IN_GRAPHS:
        yield (
            f"{in_graphs}, which have kernels but no operators or shapes. To see inside, profile the graphs' capture "
            "with record_shapes=True and with_stack=True, and give that trace with --capture. Or record a few steps "
            "with graphs turned off."
        )
    if matcher.went_by_order:
        yield "The capture names no kernels, so it was matched by their order. Make sure that it is of this same model."
    if matcher.assumed_batch:
        yield "No annotation gives the steps' batch size, so the graphs' shapes are right only if it is the capture's."


def _warnings(tally: Tally, total_ns: float, peaks: Peaks | None, device: str | None) -> Iterator[str]:
    """What the profile cannot show, and how to record so that it can."""
    unattributed_share = tally.time_ns_of("unattributed") / max(total_ns, 1)
    if not tally.has_shapes:
        yield "The trace holds no shapes, so there are no rates. Record with --shapes or record_shapes=True."
    elif peaks is None and device is not None:
        yield f"No peaks are known for {device or 'this device'}. Give --device, or --peak-tflops and --peak-gbps."
    if not any("source" in row.facets or "module" in row.facets for row in tally.rows.values()) and tally.rows:
        yield "The trace holds no stacks, and so no modules or source lines. Record with --stacks or with_stack=True."
    if unattributed_share > _MUCH_UNATTRIBUTED:
        yield (
            f"{percent(unattributed_share)} of the time has no operator: it was launched before the recording, or "
            "from outside PyTorch. Synchronise the device before the profiler starts, and record CPU activity too."
        )
