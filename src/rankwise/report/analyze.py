"""An analysis for the terminal: the verdict, the evidence, what to do, and on request the tables."""

from collections.abc import Iterator

from rankwise.analysis.results import AnalysisData, Evidence, Finding, Imbalance, Load, LostTime, StepKind, WholeRun
from rankwise.core.terminal import Block, Text, TextTable, warning_blocks
from rankwise.core.text import a_step, count, duration, listing, numbered, percent, seconds, short_name, size
from rankwise.report.serving import serving_blocks
from rankwise.report.tables import fabric_table, tables

# How much is shown without --verbose, so that the answer stays short.
_FINDINGS_IN_FULL = 1
_FINDINGS_IN_BRIEF = 2
_MOST_WARNINGS = 3
_MOST_FABRIC_ROWS = 5

_MOST_LOADS = 16
_MOST_LOSSES = 8
_MOST_PATH_KINDS = 3
_MOST_PATH_RANKS = 2
_MOSTLY_LAST = 0.6  # a rank is named as the last to come if it is last at over this share of the collectives
LEAST_SHOWN_SHARE = 0.0005  # less would round to 0.0%


def render(result: AnalysisData, verbose: bool) -> Iterator[Block]:
    yield Text(result.verdict, bold=True)
    yield from _findings(result, verbose)
    yield Text()
    yield from _overview(result)
    if result.serving:
        yield from serving_blocks(result.serving, verbose)
    if result.fabric:
        yield Text(result.fabric.verdict, "Fabric:        ")
        if result.fabric.transfers:
            yield fabric_table(result, None if verbose else _MOST_FABRIC_ROWS)
        yield from warning_blocks(result.fabric.warnings, None)
    unsaid = [warning for warning in result.warnings if warning not in result.verdict]
    yield from warning_blocks(unsaid, None if verbose else _MOST_WARNINGS)
    if verbose:
        yield from tables(result)


def _findings(result: AnalysisData, verbose: bool) -> Iterator[Block]:
    shown = [
        finding
        for index, finding in enumerate(result.findings)
        if verbose or index < _FINDINGS_IN_FULL + _FINDINGS_IN_BRIEF or finding.remedy
    ]
    for index, finding in enumerate(shown):
        is_first = index == 0
        if not (is_first and finding.summary in result.verdict):
            if verbose or index <= _FINDINGS_IN_FULL:
                yield Text()
            yield Text(finding.summary, f"{index + 1}. ")
        # A remedy always comes with its advice: its line alone could be written where it does nothing.
        if verbose or index < _FINDINGS_IN_FULL or finding.remedy:
            yield from _details(finding, verbose, with_evidence=verbose or is_first)
        else:
            yield from _best_change(finding)
    if hidden := len(result.findings) - len(shown):
        yield Text(f"{count(hidden, 'more finding')} with --verbose.")
    yield from _combined_gain(result, shown)


def _combined_gain(result: AnalysisData, shown: list[Finding]) -> Iterator[Block]:
    """It refers to the findings by number, so it is given only if all that it covers are shown."""
    covered = [
        finding for finding in result.findings if _is_predicted(finding) and finding.step_kind == result.step_kind
    ]
    numbers = [str(number) for number, finding in enumerate(shown, 1) if finding in covered]
    if result.combined_gain_us and len(covered) > 1 and len(numbers) == len(covered):
        per_step = f" {a_step(result.step_kind)}" if result.steps else ""
        yield Text(
            f"Fixing {listing(numbers)} together would save about {duration(result.combined_gain_us)}{per_step}."
        )


def _is_predicted(finding: Finding) -> bool:
    """Whether its gain, or its remedy's, is a prediction and not just a bound."""
    return not finding.upper_bound or bool(finding.remedy and not finding.remedy.upper_bound)


def _details(finding: Finding, verbose: bool, with_evidence: bool) -> Iterator[Block]:
    if with_evidence:
        shown = finding.evidence
        if not verbose and len(shown) > 2:
            shown = (shown[0], shown[-1])
        label = "   Evidence:   "
        for index, evidence in enumerate(shown):
            yield Text(_evidence(evidence), label if index == 0 else " " * len(label))
    yield Text(finding.advice, "   Do:         ")
    yield from remedy_blocks(finding)
    yield from _best_change(finding)
    yield Text(" ".join([f"{finding.confidence}.", *finding.caveats]), "   Confidence: ")
    if verbose and finding.loads:
        rows = [
            (str(load.rank), "?" if load.tokens is None else f"{load.tokens:,}", percent(load.share))
            for load in largest_loads(finding)
        ]
        yield TextTable("   Received in a dispatch", ("Rank", "Tokens", "Of its group's"), rows)
    if verbose and finding.differences:
        rows = [
            (short_name(difference.name, 100), duration(difference.own_us), duration(difference.peers_us))
            for difference in finding.differences
        ]
        yield TextTable("   Where it differs", ("<Work", "Here", "Peers"), rows)


def largest_loads(finding: Finding) -> list[Load]:
    return sorted(finding.loads, key=lambda load: -load.share)[:_MOST_LOADS]


def remedy_blocks(finding: Finding) -> Iterator[Block]:
    if remedy := finding.remedy:
        line = remedy.code
        if remedy.extra != "torch":
            line += f"  # needs the extra {remedy.extra!r}"
        yield Text(line, "   Write:      ")


def _best_change(finding: Finding) -> Iterator[Block]:
    if best := finding.best_change:
        yield Text(f"{best.summary} See `rankwise what-if TRACES {best.options}`.", "   Try:        ")


def _evidence(evidence: Evidence) -> str:
    place = f"rank {evidence.rank}"
    if evidence.step is not None:
        place += f", step {evidence.step}"
    event = f"{short_name(evidence.event, 90)} for {duration(evidence.duration_us)}"
    return f"{place}, ts {evidence.time_us:.0f}: {event}; {evidence.note}"


def step_summary(steps: int, step_us: float | None, kinds: tuple[StepKind, ...]) -> str:
    if kinds and sum(kind.steps for kind in kinds) == steps:
        return listing([f"{count(kind.steps, f'{kind.name} step')} of {duration(kind.step_us)}" for kind in kinds])
    return f"{count(steps, 'step')} of {duration(step_us)}" if step_us else "no steps"


def imbalance_summary(result: AnalysisData) -> str | None:
    """What imbalance costs, for each kind of step."""
    if result.imbalance is None:
        return None
    if len(result.step_kinds) < 2:
        return _imbalance(result.imbalance, result.step_us, a_step(result.step_kind) if result.steps else "in all")
    return "; ".join(
        _imbalance(kind.imbalance, kind.step_us, a_step(kind.name)) for kind in result.step_kinds if kind.imbalance
    )


def _imbalance(imbalance: Imbalance, step_us: float | None, per_step: str) -> str:
    share = f" ({percent(imbalance.total_us / step_us)})" if step_us else ""
    parts = {
        "explained": imbalance.explained_us,
        "jitter": imbalance.jitter_us,
        "unexplained": imbalance.unexplained_us,
    }
    present = {name: time for name, time in parts.items() if time}
    text = f"{duration(imbalance.total_us)} {per_step}{share}"
    if len(present) == 1:
        text += f", all {next(iter(present))}"
    elif present:
        text += ": " + listing([f"{duration(time)} {name}" for name, time in present.items()])
    return text


def _overview(result: AnalysisData) -> Iterator[Block]:
    yield Text(_job_summary(result), "Job:           ")
    if imbalance := imbalance_summary(result):
        yield Text(imbalance, "Imbalance:     ")
        yield from _last_to_come(result)
    if result.run:
        yield from _whole_run(result.run)
    yield from _time_breakdown(result)
    yield from _critical_path(result)
    yield from _memory(result)


def _memory(result: AnalysisData) -> Iterator[Block]:
    fullest = max(result.ranks, key=lambda rank: rank.peak_memory_bytes or 0, default=None)
    if not fullest or not fullest.peak_memory_bytes:
        return
    peak = f"{size(fullest.peak_memory_bytes)} on rank {fullest.rank}"
    if fullest.peak_reserved_bytes:
        line = f"peaks at {peak}, of {size(fullest.peak_reserved_bytes)} reserved; rankwise memory says what holds it"
    else:  # the host's allocator counts only while it is profiled
        line = f"the recorded steps allocate up to {peak}; rankwise memory adds older tensors, and says what holds it"
    yield Text(line, "Memory:        ")


def _whole_run(run: WholeRun) -> Iterator[Block]:
    if run.phases_us:
        yield Text(phase_shares(run.phases_us), "Phases:        ")
    if run.lost:
        yield Text(lost_time(run), "Lost time:     ")


def phase_shares(phases_us: dict[str, float]) -> str:
    total_us = sum(phases_us.values())
    shown = sorted(
        (name for name in phases_us if phases_us[name] >= LEAST_SHOWN_SHARE * total_us > 0), key=phases_us.__getitem__
    )
    return ", ".join(f"{percent(phases_us[name] / total_us)} {name}" for name in reversed(shown))


def lost_label(lost: LostTime) -> str:
    name = "warm-up" if lost.cause == "warm_up" else lost.cause.replace("_", " ")
    return f"{name} ({numbered('rank', lost.ranks)})" if lost.ranks else name


def lost_time(run: WholeRun) -> str:
    """Alerts of the same kind and ranks count together."""
    shares: dict[str, float] = {}
    for lost in run.lost:
        shares[lost_label(lost)] = shares.get(lost_label(lost), 0) + lost.share
    largest = sorted(shares, key=shares.__getitem__, reverse=True)[:_MOST_LOSSES]
    return ", ".join(f"{percent(shares[label])} {label}" for label in largest)


def _job_summary(result: AnalysisData) -> str:
    if result.missing_ranks:
        ranks = f"{len(result.ranks):,} of {result.world_size:,} ranks"
    else:
        ranks = count(result.world_size, "rank")
    steps = step_summary(result.steps, result.step_us, result.step_kinds)
    if result.unprofiled_step_us:
        steps += f" ({duration(result.unprofiled_step_us)} unprofiled)"
    matched = result.collectives.matched
    total = matched + result.collectives.unmatched
    collectives = f"{matched:,} of {count(total, 'collective')} matched" if total else "no collectives"
    if result.run and result.source == "steps":
        restarts = f", {count(result.run.restarts, 'restart')}" if result.run.restarts else ""
        profiles = count(len(result.run.profiles), "profile")
        running = "; still running" if result.run.state == "running" else ""
        return f"{ranks}, {steps} in {seconds(result.run.wall_s)}{restarts}; from step records and {profiles}{running}"
    basis = "from collective records" if result.replay_error is None else f"replay error {percent(result.replay_error)}"
    return f"{ranks}, {steps}, {collectives}; {basis}"


def _last_to_come(result: AnalysisData) -> Iterator[Block]:
    matched = result.collectives.matched
    latest = max(result.ranks, key=lambda rank: rank.last_arrivals)
    if latest.last_arrivals > _MOSTLY_LAST * matched and len(result.ranks) > 2 and latest.stage is None:
        text = f"rank {latest.rank}, at {latest.last_arrivals:,} of {count(matched, 'collective')}"
        yield Text(text, "Last to come:  ")


def _time_breakdown(result: AnalysisData) -> Iterator[Block]:
    on_device = any(rank.device for rank in result.ranks)
    by_rank = [rank.device if on_device else rank.cpu for rank in result.ranks]
    breakdowns = [breakdown for breakdown in by_rank if breakdown]
    span_us = sum(breakdown.span_us for breakdown in breakdowns)
    if not span_us:
        return
    times_us = {
        "compute": sum(breakdown.compute_us for breakdown in breakdowns),
        "exposed communication": sum(breakdown.exposed_comm_us for breakdown in breakdowns),
        "exposed memory operations": sum(breakdown.exposed_memory_us for breakdown in breakdowns),
        "idle" if on_device else "outside operators": sum(breakdown.idle_us for breakdown in breakdowns),
    }
    shares = [
        f"{percent(time_us / span_us)} {name}"
        for name, time_us in times_us.items()
        if time_us >= LEAST_SHOWN_SHARE * span_us
    ]
    yield Text(", ".join(shares), "Device time:   " if on_device else "CPU time:      ")


def _critical_path(result: AnalysisData) -> Iterator[Block]:
    top_kinds = list(result.critical_path.by_kind.items())[:_MOST_PATH_KINDS]
    top_ranks = list(result.critical_path.by_rank.items())[:_MOST_PATH_RANKS]
    if not top_kinds:
        return
    text = ", ".join(f"{percent(share)} {kind.replace('_', ' ')}" for kind, share in top_kinds)
    if len(result.step_kinds) > 1:
        text = f"in {result.step_kind} steps, {text}"
    if result.conclusive:
        text += "; " + ", ".join(f"{percent(share)} on rank {rank}" for rank, share in top_ranks)
    yield Text(text, "Critical path: ")
