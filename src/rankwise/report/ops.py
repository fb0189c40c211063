"""One rank's operators for the terminal."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rankwise.analysis.ops.results import HostSide, Operator, OperatorProfile, Share
from rankwise.core.terminal import Block, Text, TextTable, warning_blocks
from rankwise.core.text import count, dimensions, duration, percent, short_name
from rankwise.report.analyze import remedy_blocks, step_summary

_IDLE = {"host": "the host being late", "host_sync": "after syncs", "unknown": "behind unrecorded work"}


def render(result: OperatorProfile, top: int, verbose: bool) -> Iterator[Block]:
    where = "on the device" if result.has_device else "in operators and collectives"
    steps = step_summary(result.steps, result.step_us, result.step_kinds)
    yield Text(f"Rank {result.rank} works for {duration(result.device_us)} {where}; {steps}.", bold=True)
    yield from _overview(result)
    shown = result.operators[:top]
    if shown:
        headings = ("<Operator", "<Shapes", "<Dtype", "Calls", "Time", "Share", "TFLOP/s", "GB/s", "<Roof")
        title = "Operators" + (
            f" ({top} of {len(result.operators):,}; see --top)" if len(result.operators) > top else ""
        )
        yield TextTable(title, headings, [_row(each, result) for each in shown])
    else:
        yield from (Text(), Text("No operator fits. Loosen --match, --family or --phase."))
    most = 15 if verbose else 3
    yield from _shares("By module", "Module", _by_last_classes(result.modules)[:most])
    if verbose:
        yield from _shares(
            "By source line", "Function", [replace(each, name=_path_end(each.name)) for each in result.sources[:most]]
        )
        yield from _shares("By annotation", "Annotation", result.annotations[:most])
        yield from _shares("Backward work", "Forward operator", result.backward_by_forward_operator[:most])
    if result.host and (syncs := [each for each in result.host.syncs[:most] if verbose or each.idle_after_us]):
        rows = [
            (
                each.operator,
                _path_end(each.source or "-"),
                f"{each.count:,}",
                duration(each.blocked_us),
                duration(each.idle_after_us),
            )
            for each in syncs
        ]
        yield TextTable("Syncs", ("<Operator", "<Source", "Calls", "Host blocked", "Device idle after"), rows)
    for index, finding in enumerate(result.findings if verbose else result.findings[:3], 1):
        yield from (Text(), Text(f"{finding.summary} Confidence: {finding.confidence}.", f"{index}. "))
        yield Text(finding.advice, "   Do:         ")
        yield from remedy_blocks(finding)
    yield from warning_blocks(result.warnings, None if verbose else 4)


def _overview(result: OperatorProfile) -> Iterator[Block]:
    families = sorted(result.families, key=lambda each: -(each.compute_share or 0))
    compute = [(each.name, each.compute_share or 0) for each in families]
    for label, shares in (
        ("Compute:      ", compute),
        ("Phases:       ", [(each.name, each.share) for each in result.phases]),
    ):
        if text := ", ".join(f"{percent(share)} {name.replace('_', ' ')}" for name, share in shares if share >= 0.005):
            yield Text(text.replace("gemm", "GEMM"), label)
    if result.device_us and result.has_device:
        parts = (("has no operator", result.unattributed_us), ("is in graph launches", result.graph_us))
        gaps = [
            f"{percent(time / result.device_us)} {what}" for what, time in parts if time > 0.0005 * result.device_us
        ]
        yield Text(", ".join(gaps) or "all work is tied to an operator", "Attribution:  ")
    if used := result.utilization:
        span = "step" if result.steps else "trace"
        text = f"{'at least ' * (used.counted < 0.95)}{_rate(used.tflops)} TFLOP/s over the {span}"
        if used.share and result.peaks:
            text += f", {percent(used.share)} of the peak of {result.peaks.device}"
        if used.share_without_recompute and used.share_without_recompute != used.share:
            text += f" ({percent(used.share_without_recompute)} without recomputation)"
        yield Text(text, "Utilisation:  ")
    if result.host:
        yield from _host(result.host)


def _host(host: HostSide) -> Iterator[Block]:
    delay = f"{duration(host.launch_delay_median_us)} (p90 {duration(host.launch_delay_p90_us)})"
    queue = f"{host.queue_depth_median:,.0f} queued (at most {host.queue_depth_max:,})"
    yield Text(f"{count(host.launches, 'piece')} of work, with a median delay of {delay} and {queue}", "Launches:     ")
    total = sum(host.idle_us.values())
    reasons = [
        f"{duration(time)} {_IDLE.get(why, why.replace('_', ' '))}"
        for why, time in host.idle_us.items()
        if time > 0.01 * total
    ]
    if reasons:
        yield Text(", ".join(reasons), "Device idle:  ")


def _path_end(source: str) -> str:
    return "/".join(source.split("/")[-2:])


def _rate(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 10 else f"{value:.2g}" if value >= 0.01 else "<0.01"


def _row(operator: Operator, result: OperatorProfile) -> list[str]:
    tags = [operator.origin] * (operator.origin != "operator") + [str(operator.step_kind)] * (
        len(result.step_kinds) > 1 and bool(operator.step_kind)
    )
    shapes = " ".join(dimensions(shape) for shape in operator.shapes if shape)
    roof = " ".join(filter(None, (operator.bound, percent(operator.peak_share) if operator.peak_share else None)))
    return [
        short_name(operator.name, 44),
        " ".join([f"({', '.join(tags)})"] * bool(tags) + [shapes]).strip(),
        operator.dtype or "",
        f"{operator.count:,}",
        duration(operator.device_us),
        percent(operator.device_us / result.device_us),
        _rate(operator.tflops),
        _rate(operator.gb_per_s),
        roof,
    ]


def _by_last_classes(modules: tuple[Share, ...]) -> list[Share]:
    merged: dict[str, Share] = {}
    for module in modules:
        name = "/".join(module.name.split("/")[-3:])
        known = merged.get(name, Share(name, 0, 0))
        merged[name] = Share(name, known.device_us + module.device_us, known.share + module.share)
    return sorted(merged.values(), key=lambda each: -each.device_us)


def _shares(title: str, heading: str, shares: Sequence[Share]) -> Iterator[Block]:
    if shares:
        rows = [(each.name, duration(each.device_us), percent(each.share)) for each in shares]
        yield TextTable(title, (f"<{heading}", "Time", "Share"), rows)
