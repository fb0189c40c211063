"""Puts one rank's operators, shares and host side together."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rankwise.analysis.job.step_kinds import SERVING_KINDS
from rankwise.analysis.job.window import Recording
from rankwise.analysis.ops.attribution import PHASES, attribute
from rankwise.analysis.ops.host_side import HostTally
from rankwise.analysis.ops.peaks import choose_peaks, peak_tflops
from rankwise.analysis.ops.results import Operator, OperatorProfile, Peaks, Share, Utilization
from rankwise.analysis.ops.tally import Row, Tally, TallyKey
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
            if (value := getattr(self, option)) is not None and value not in choices:
                raise RankwiseError(f"There is no {option} {value!r}. Choose from {listing(choices, len(choices))}.")
        self.peaks("", 0)

    def peaks(self, recorded: str, memory_bytes: int) -> Peaks | None:
        return choose_peaks(recorded, memory_bytes, self.device, self.peak_tflops, self.peak_gb_per_s)


def profile(
    study: Study, rank: int, traces: Iterable[tuple[Recording, Trace]], request: Request, findings: Iterable[Finding]
) -> OperatorProfile:
    tally, host, summaries = Tally(), HostTally(), []
    for recording, trace in traces:
        summary = recording.summary
        work = find_work(trace, summary.steps)
        tally.add(trace, study.kinds_of(recording), attribute(trace, summary.steps, work), request.phase)
        host.add(trace, work)
        summaries.append(summary)
    header, has_device = summaries[0].header, any(summary.has_device for summary in summaries)
    peaks = request.peaks(*(header.device if has_device else ("", 0)))
    operators = [_operator(key, row, peaks) for key, row in tally.rows.items() if row.time_ns]
    total_ns = sum(row.time_ns for row in tally.rows.values())
    timed_ns = sum(each.step_times.length.sum() if each.steps.marked else each.split.whole[0] for each in summaries)
    utilization = None if request.phase else _utilization(tally, peaks, timed_ns)
    facets = ("family", "phase", "module", "annotation", "source", "forward")
    families, phases, modules, annotations, sources, backward = (_shares(tally, facet, total_ns) for facet in facets)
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
        unattributed_us=sum(row.time_ns for key, row in tally.rows.items() if key.origin == "unattributed") / 1000,
        graph_us=sum(row.time_ns for key, row in tally.rows.items() if key.origin == "graph") / 1000,
        operators=_chosen(operators, request),
        families=families,
        phases=phases,
        modules=modules,
        annotations=annotations,
        sources=sources,
        backward_by_forward_operator=backward,
        peaks=peaks,
        utilization=utilization,
        host=host.result(),
        findings=tuple(findings),
        warnings=(*_gaps(tally, total_ns, peaks, header.device[0] if has_device else None), *limits(study)),
    )


def _rounded(value: float | None) -> float | None:
    return float(f"{value:.5g}") if value else None


def _chief(row: Row, facet: str) -> str | None:
    times = row.facets.get(facet)
    return times.most_common(1)[0][0] if times else None


def _roof_tflops(key: TallyKey, row: Row, peaks: Peaks | None) -> float | None:
    """Only products run on the matrix units, and in fp32 only where they use TF32."""
    if row.arithmetic is None or row.arithmetic.family not in ARITHMETIC:
        return peak_tflops(peaks, "fp32")
    ordinary = peak_tflops(peaks, key.dtype)
    if key.dtype != "fp32":
        return ordinary
    named = any(mark in (_chief(row, "kernel") or "").lower() for mark in ("tf32", "xf32", "tensorop"))
    beyond = ordinary is not None and row.flops / max(row.counted_ns, 1) / 1000 > ordinary
    return (peak_tflops(peaks, "tf32") if named or beyond else None) or ordinary


def _operator(key: TallyKey, row: Row, peaks: Peaks | None) -> Operator:
    tflops, gb_per_s = row.flops / max(row.counted_ns, 1) / 1000, row.size_bytes / max(row.counted_ns, 1)
    roof, bandwidth = _roof_tflops(key, row, peaks), peaks.gb_per_s if peaks else None
    is_product = row.arithmetic is not None and row.arithmetic.family in ARITHMETIC
    bound = peak_share = None
    # Norms and elementwise operators are below the ridge of every device, so they need no peak to be placed.
    if gb_per_s and not is_product:
        bound, peak_share = "memory", gb_per_s / bandwidth if bandwidth else None
    elif gb_per_s and roof and bandwidth:
        peak_share, bound = max((tflops / roof, "compute"), (gb_per_s / bandwidth, "memory"))
    elif roof:
        peak_share = tflops / roof
    return Operator(
        name=key.name,
        shapes=key.shapes,
        count=row.calls,
        device_us=row.time_ns / 1000,
        tflops=_rounded(tflops),
        dtype=key.dtype,
        family=str(row.arithmetic.family) if row.arithmetic and is_product else _chief(row, "family") or Family.OTHER,
        gb_per_s=_rounded(gb_per_s),
        bound=bound,
        peak_share=_rounded(peak_share),
        origin=key.origin,
        step_kind=key.step_kind,
        phases={phase: time / 1000 for phase, time in row.facets["phase"].most_common()},
        kernel=_chief(row, "kernel"),
        module=_chief(row, "module"),
        annotation=_chief(row, "annotation"),
        source=_chief(row, "source"),
        forward_operator=_chief(row, "forward"),
    )


def _chosen(operators: list[Operator], request: Request) -> tuple[Operator, ...]:
    matches, column = name_matcher(request.match or [""]), _SORTS[request.sort]
    kept = [
        each
        for each in sorted(operators, key=lambda each: (-each.device_us, each.name))
        if request.family in (None, each.family)
        and any(matches(text) for text in (each.name, each.kernel, each.module, each.source) if text)
    ]
    return tuple(
        sorted(
            kept, key=lambda each: getattr(each, column) or ("" if column == "name" else 0), reverse=column != "name"
        )
    )


def _shares(tally: Tally, facet: str, total_ns: float) -> tuple[Share, ...]:
    times: Counter[str] = Counter()
    for row in tally.rows.values():
        times.update(row.facets.get(facet, {}))
    compute_ns = sum(tally.compute_ns.values()) if facet == "family" else 0
    return tuple(
        Share(
            name,
            time / 1000,
            round(time / total_ns, 5),
            round(tally.compute_ns[name] / compute_ns, 5) if compute_ns else None,
        )
        for name, time in times.most_common()
        if time
    )


def _utilization(tally: Tally, peaks: Peaks | None, timed_ns: float) -> Utilization | None:
    products = {key: row for key, row in tally.rows.items() if row.arithmetic and row.arithmetic.family in ARITHMETIC}
    flops = sum(row.step_flops.total() for row in products.values())
    if not flops or not timed_ns:
        return None
    all_ns = recompute_ns = 0.0  # what the work would take at the peak
    counted_ns = 0
    for key, row in products.items():
        if roof := _roof_tflops(key, row, peaks):
            all_ns += row.step_flops.total() / roof / 1000
            recompute_ns += row.step_flops["recompute"] / roof / 1000
        counted_ns += sum(row.facets["family"][family] for family in ARITHMETIC) * bool(roof or not peaks)
    return Utilization(
        tflops=_rounded(flops / timed_ns / 1000) or 0.0,
        share=_rounded(all_ns / timed_ns),
        share_without_recompute=_rounded((all_ns - recompute_ns) / timed_ns),
        counted=round(counted_ns / max(sum(tally.compute_ns[family] for family in ARITHMETIC), 1), 3),
    )


def _gaps(tally: Tally, total_ns: float, peaks: Peaks | None, device: str | None) -> Iterator[str]:
    def share(origin: str) -> float:
        return sum(row.time_ns for key, row in tally.rows.items() if key.origin == origin) / max(total_ns, 1)

    if not tally.has_shapes:
        yield "The trace holds no shapes, so there are no rates. Record with --shapes or record_shapes=True."
    elif peaks is None and device is not None:
        yield f"No peaks are known for {device or 'this device'}. Give --device, or --peak-tflops and --peak-gbps."
    if not any("source" in row.facets or "module" in row.facets for row in tally.rows.values()) and tally.rows:
        yield "The trace holds no stacks, and so no modules or source lines. Record with --stacks or with_stack=True."
    if share("graph") > 0.2:
        yield (
            f"{percent(share('graph'))} of the time is in graph launches, which have kernels but no operators or "
            "shapes. For those, record a few steps with graphs turned off."
        )
    if share("unattributed") > 0.1:
        yield (
            f"{percent(share('unattributed'))} of the time has no operator: it was launched before the recording, or "
            "from outside PyTorch. Synchronise the device before the profiler starts, and record CPU activity too."
        )
