"""One rank's operators for the terminal."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rankwise.analysis.ops.results import GraphBreakdown, HostSide, Operator, OperatorProfile, Share
from rankwise.core.terminal import Block, Text, TextTable, warning_blocks
from rankwise.core.text import count, dimensions, duration, percent, short_name
from rankwise.report.analyze import LEAST_SHOWN_SHARE, remedy_blocks, step_summary

_IDLE_REASONS = {"host": "the host being late", "host_sync": "after syncs", "unknown": "behind unrecorded work"}

# How much is shown without --verbose, so that the answer stays short.
_MOST_ROWS = 3
_MOST_FINDINGS = 3
_MOST_WARNINGS = 4
_MOST_LAYER_KERNELS = 6
_MOSTLY = 0.5

_MOST_ROWS_WHEN_VERBOSE = 15
_MODULE_DEPTH = 3  # the innermost classes that name a module
# Smaller shares are left out of the overview's lines.
_LEAST_WORK_SHARE = 0.005
_LEAST_IDLE_SHARE = 0.01
_FULLY_COUNTED = 0.95  # of the time in GEMMs and the like; with fewer FLOPs counted, the rate is only a lower bound


def render(result: OperatorProfile, top: int, verbose: bool) -> Iterator[Block]:
    where = "on the device" if result.has_device else "in operators and collectives"
    steps = step_summary(result.steps, result.step_us, result.step_kinds)
    yield Text(f"Rank {result.rank} works for {duration(result.device_us)} {where}; {steps}.", bold=True)
    yield from _overview(result)
    yield from _operator_table(result, top)
    most = _MOST_ROWS_WHEN_VERBOSE if verbose else _MOST_ROWS
    # Where a capture gave a graph's operators, they say more than its kernels do.
    graphs = [graph for graph in result.graphs if verbose or graph.attributed_share < _MOSTLY]
    for graph in graphs[: most if verbose else 1]:
        yield from _graph(graph, result, verbose)
    yield from _share_table("By module", "Module", _by_innermost_classes(result.modules)[:most])
    if verbose:
        sources = [replace(source, name=_folder_and_file(source.name)) for source in result.sources[:most]]
        yield from _share_table("By source line", "Function", sources)
        yield from _share_table("By annotation", "Annotation", result.annotations[:most])
        yield from _share_table("Backward work", "Forward operator", result.backward_by_forward_operator[:most])
    if result.host:
        yield from _sync_table(result.host, most, verbose)
    findings = result.findings if verbose else result.findings[:_MOST_FINDINGS]
    for number, finding in enumerate(findings, 1):
        yield Text()
        yield Text(f"{finding.summary} Confidence: {finding.confidence}.", f"{number}. ")
        yield Text(finding.advice, "   Do:         ")
        yield from remedy_blocks(finding)
    yield from warning_blocks(result.warnings, None if verbose else _MOST_WARNINGS)


def _overview(result: OperatorProfile) -> Iterator[Block]:
    families = [(family.name, family.compute_share or 0) for family in result.families]
    families.sort(key=lambda name_and_share: -name_and_share[1])
    yield from _share_line("Compute:      ", families)
    yield from _share_line("Phases:       ", [(phase.name, phase.share) for phase in result.phases])
    if result.device_us and result.has_device:
        yield Text(_attribution(result), "Attribution:  ")
    yield from _utilisation(result)
    if result.host:
        yield from _host(result.host)


def _share_line(label: str, shares: list[tuple[str, float]]) -> Iterator[Block]:
    shown = [f"{percent(share)} {name.replace('_', ' ')}" for name, share in shares if share >= _LEAST_WORK_SHARE]
    if shown:
        yield Text(", ".join(shown).replace("gemm", "GEMM"), label)


def _attribution(result: OperatorProfile) -> str:
    times_us = {"has no operator": result.unattributed_us, "is in graph launches": result.graph_us}
    gaps = [
        f"{percent(time_us / result.device_us)} {what}"
        for what, time_us in times_us.items()
        if time_us > LEAST_SHOWN_SHARE * result.device_us
    ]
    text = ", ".join(gaps) or "all work is tied to an operator"
    if result.captured_us:
        text += f"; {percent(result.captured_us / result.device_us)} is tied to one by the capture of its graph"
    return text


def _utilisation(result: OperatorProfile) -> Iterator[Block]:
    used = result.utilization
    if not used:
        return
    text = f"{_rate(used.tflops)} TFLOP/s over the {'step' if result.steps else 'trace'}"
    if used.counted < _FULLY_COUNTED:
        text = f"at least {text}"
    if used.share and result.peaks:
        text += f", {percent(used.share)} of the peak of {result.peaks.device}"
    if used.share_without_recompute and used.share_without_recompute != used.share:
        text += f" ({percent(used.share_without_recompute)} without recomputation)"
    yield Text(text, "Utilisation:  ")


def _host(host: HostSide) -> Iterator[Block]:
    delay = f"{duration(host.launch_delay_median_us)} (p90 {duration(host.launch_delay_p90_us)})"
    queue = f"{host.queue_depth_median:,.0f} queued (at most {host.queue_depth_max:,})"
    yield Text(f"{count(host.launches, 'piece')} of work, with a median delay of {delay} and {queue}", "Launches:     ")
    total_us = sum(host.idle_us.values())
    reasons = [
        f"{duration(time_us)} {_IDLE_REASONS.get(reason, reason.replace('_', ' '))}"
        for reason, time_us in host.idle_us.items()
        if time_us > _LEAST_IDLE_SHARE * total_us
    ]
    if reasons:
        yield Text(", ".join(reasons), "Device idle:  ")


def _operator_table(result: OperatorProfile, top: int) -> Iterator[Block]:
    shown = result.operators[:top]
    if not shown:
        yield Text()
        yield Text("No operator fits. Loosen --match, --family or --phase.")
        return
    title = "Operators"
    if len(result.operators) > top:
        title += f" ({top} of {len(result.operators):,}; see --top)"
    headings = ("<Operator", "<Shapes", "<Dtype", "Calls", "Time", "Share", "TFLOP/s", "GB/s", "<Roof")
    yield TextTable(title, headings, [_operator_row(operator, result) for operator in shown])


def _operator_row(operator: Operator, result: OperatorProfile) -> list[str]:
    tags = []
    if operator.origin != "operator":
        tags.append(operator.origin)
    if operator.step_kind and len(result.step_kinds) > 1:
        tags.append(operator.step_kind)
    shapes = " ".join(dimensions(shape) for shape in operator.shapes if shape)
    if tags:
        shapes = f"({', '.join(tags)}) {shapes}"
    peak_share = percent(operator.peak_share) if operator.peak_share else None
    return [
        short_name(operator.name, 44),
        shapes.strip(),
        operator.dtype or "",
        f"{operator.count:,}",
        duration(operator.device_us),
        percent(operator.device_us / result.device_us),
        _rate(operator.tflops),
        _rate(operator.gb_per_s),
        " ".join(filter(None, (operator.bound, peak_share))),
    ]


def _graph(graph: GraphBreakdown, result: OperatorProfile, verbose: bool) -> Iterator[Block]:
    kind = f"{graph.step_kind} " if graph.step_kind and len(result.step_kinds) > 1 else ""
    launches = f"launched {count(graph.launches, 'time')}, works for {duration(graph.device_us)} each time"
    yield Text()
    yield Text(f"A {kind}graph of {count(graph.kernels, 'kernel')}, {launches}.", bold=True)
    yield from _share_line("Kernels:      ", [(family.name, family.share) for family in graph.families])
    if not (graph.layers and graph.layer_us):
        return
    share = percent(min(graph.layers * graph.layer_us / graph.device_us, 1))
    yield Text(f"{graph.layers:,} of {duration(graph.layer_us)} each, or {share} of the graph", "Layers:       ")
    costliest = sorted(graph.layer_kernels, key=lambda kernel: -kernel.device_us)
    shown = costliest if verbose else costliest[:_MOST_LAYER_KERNELS]
    rows = [
        (
            short_name(kernel.name, 64),
            kernel.family.replace("_", " "),
            f"{kernel.calls:.2g}" if kernel.calls < 10 else f"{kernel.calls:,.0f}",
            duration(kernel.device_us),
            percent(kernel.device_us / graph.layer_us),
        )
        for kernel in graph.layer_kernels
        if kernel in shown
    ]
    title = "One layer" if len(shown) == len(costliest) else f"One layer ({len(shown)} of its {len(costliest)} kernels)"
    yield TextTable(title, ("<Kernel", "<Family", "Calls", "Time", "Share"), rows)


def _sync_table(host: HostSide, most: int, verbose: bool) -> Iterator[Block]:
    rows = [
        (
            sync.operator,
            _folder_and_file(sync.source or "-"),
            f"{sync.count:,}",
            duration(sync.blocked_us),
            duration(sync.idle_after_us),
        )
        for sync in host.syncs[:most]
        if verbose or sync.idle_after_us
    ]
    if rows:
        yield TextTable("Syncs", ("<Operator", "<Source", "Calls", "Host blocked", "Device idle after"), rows)


def _share_table(title: str, heading: str, shares: Sequence[Share]) -> Iterator[Block]:
    if shares:
        rows = [(row.name, duration(row.device_us), percent(row.share)) for row in shares]
        yield TextTable(title, (f"<{heading}", "Time", "Share"), rows)


def _by_innermost_classes(modules: tuple[Share, ...]) -> list[Share]:
    """Shortens the modules' paths, and adds up those that then have the same name."""
    merged: dict[str, Share] = {}
    for module in modules:
        name = "/".join(module.name.split("/")[-_MODULE_DEPTH:])
        so_far = merged.get(name, Share(name, device_us=0, share=0))
        merged[name] = Share(name, device_us=so_far.device_us + module.device_us, share=so_far.share + module.share)
    return sorted(merged.values(), key=lambda module: -module.device_us)


def _folder_and_file(source: str) -> str:
    return "/".join(source.split("/")[-2:])


def _rate(value: float | None) -> str:
    if value is None:
        return "-"
    if value >= 10:
        return f"{value:,.0f}"
    return f"{value:.2g}" if value >= 0.01 else "<0.01"
