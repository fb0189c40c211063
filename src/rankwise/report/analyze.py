"""An analysis for the terminal: the verdict, the evidence, what to do, and on request the tables."""

from collections.abc import Iterator

from rankwise.analysis.results import AnalysisData, Evidence, Finding, Imbalance, StepKind
from rankwise.core.terminal import Block, Text, TextTable, warning_blocks
from rankwise.core.text import a_step, count, duration, listing, percent, short_name
from rankwise.report.tables import fabric_table, tables

_IN_FULL, _IN_BRIEF, _WARNINGS = 1, 2, 3
_MOST_LOADS = 16
_MOSTLY_LAST = 0.6


def render(result: AnalysisData, verbose: bool) -> Iterator[Block]:
    yield Text(result.verdict, bold=True)
    yield from _findings(result, verbose)
    yield Text()
    yield from _overview(result)
    if result.fabric:
        yield Text(result.fabric.verdict, "Fabric:        ")
        if result.fabric.transfers:
            yield fabric_table(result, None if verbose else 5)
        yield from warning_blocks(result.fabric.warnings, None)
    unsaid = [warning for warning in result.warnings if warning not in result.verdict]
    yield from warning_blocks(unsaid, None if verbose else _WARNINGS)
    if verbose:
        yield from tables(result)


def _findings(result: AnalysisData, verbose: bool) -> Iterator[Block]:
    findings = result.findings
    shown = [each for at, each in enumerate(findings) if verbose or at < _IN_FULL + _IN_BRIEF or each.remedy]
    for index, finding in enumerate(shown):
        if index or finding.summary not in result.verdict:
            if verbose or index <= _IN_FULL:
                yield Text()
            yield Text(finding.summary, f"{index + 1}. ")
        if verbose or index < _IN_FULL or finding.remedy:  # its line alone could be written where it does nothing
            yield from _details(finding, verbose, with_evidence=verbose or not index)
    if rest := len(findings) - len(shown):
        yield Text(f"{count(rest, 'more finding')} with --verbose.")
    combined = [each for each in findings if _is_predicted(each) and each.step_kind == result.step_kind]
    numbers = [str(at) for at, each in enumerate(shown, 1) if each in combined]
    if result.combined_gain_us and len(numbers) == len(combined) > 1:
        per_step = f" {a_step(result.step_kind)}" if result.steps else ""
        yield Text(
            f"Fixing {listing(numbers)} together would save about {duration(result.combined_gain_us)}{per_step}."
        )


def _is_predicted(finding: Finding) -> bool:
    return not finding.upper_bound or bool(finding.remedy and not finding.remedy.upper_bound)


def _details(finding: Finding, verbose: bool, with_evidence: bool) -> Iterator[Block]:
    if with_evidence:
        shown = finding.evidence if verbose else finding.evidence[:1] + finding.evidence[1:][-1:]
        for index, evidence in enumerate(shown):
            yield Text(_evidence(evidence), "   Evidence:   " if not index else " " * 15)
    yield Text(finding.advice, "   Do:         ")
    yield from remedy_blocks(finding)
    yield Text(" ".join([f"{finding.confidence}.", *finding.caveats]), "   Confidence: ")
    if verbose and finding.loads:
        busiest = sorted(finding.loads, key=lambda load: -load.share)[:_MOST_LOADS]
        rows = [
            (str(load.rank), "?" if load.tokens is None else f"{load.tokens:,}", percent(load.share))
            for load in busiest
        ]
        yield TextTable("   Received in a dispatch", ("Rank", "Tokens", "Of its group's"), rows)
    if verbose and finding.differences:
        rows = [
            (short_name(each.name, 100), duration(each.own_us), duration(each.peers_us)) for each in finding.differences
        ]
        yield TextTable("   Where it differs", ("<Work", "Here", "Peers"), rows)


def remedy_blocks(finding: Finding) -> Iterator[Block]:
    if remedy := finding.remedy:
        needs = f"  # needs the extra {remedy.extra!r}" * (remedy.extra != "torch")
        yield Text(remedy.code + needs, "   Write:      ")


def _evidence(evidence: Evidence) -> str:
    place = f"rank {evidence.rank}" + ("" if evidence.step is None else f", step {evidence.step}")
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
    if len(present) == 1:
        split = f", all {next(iter(present))}"
    else:
        split = ": " + listing([f"{duration(time)} {name}" for name, time in present.items()]) if present else ""
    return f"{duration(imbalance.total_us)} {per_step}{share}{split}"


def _overview(result: AnalysisData) -> Iterator[Block]:
    ranks = (
        count(result.world_size, "rank")
        if not result.missing_ranks
        else f"{len(result.ranks):,} of {result.world_size:,} ranks"
    )
    steps = step_summary(result.steps, result.step_us, result.step_kinds)
    matched, unmatched = result.collectives.matched, result.collectives.unmatched
    traffic = (
        f"{matched:,} of {count(matched + unmatched, 'collective')} matched"
        if matched + unmatched
        else "no collectives"
    )
    if result.unprofiled_step_us:
        steps += f" ({duration(result.unprofiled_step_us)} unprofiled)"
    basis = f"replay error {percent(result.replay_error)}" if result.source == "traces" else "from collective records"
    yield Text(f"{ranks}, {steps}, {traffic}; {basis}", "Job:           ")
    if imbalance := imbalance_summary(result):
        yield Text(imbalance, "Imbalance:     ")
        latest = max(result.ranks, key=lambda rank: rank.last_arrivals)
        if latest.last_arrivals > _MOSTLY_LAST * matched and len(result.ranks) > 2 and latest.stage is None:
            yield Text(
                f"rank {latest.rank}, at {latest.last_arrivals:,} of {count(matched, 'collective')}", "Last to come:  "
            )
    on_device = any(rank.device for rank in result.ranks)
    splits = [split for rank in result.ranks if (split := rank.device if on_device else rank.cpu)]
    if span := sum(split.span_us for split in splits):
        parts = {
            "compute": sum(split.compute_us for split in splits),
            "exposed communication": sum(split.exposed_comm_us for split in splits),
            "exposed memory operations": sum(split.exposed_memory_us for split in splits),
            "idle" if on_device else "outside operators": sum(split.idle_us for split in splits),
        }
        text = ", ".join(f"{percent(time / span)} {name}" for name, time in parts.items() if time >= 0.0005 * span)
        yield Text(text, "Device time:   " if on_device else "CPU time:      ")
    path = result.critical_path
    kinds = ", ".join(f"{percent(share)} {kind.replace('_', ' ')}" for kind, share in list(path.by_kind.items())[:3])
    on = ", ".join(f"{percent(share)} on rank {rank}" for rank, share in list(path.by_rank.items())[:2])
    if kinds:
        where = f"in {result.step_kind} steps, " if len(result.step_kinds) > 1 else ""
        yield Text(f"{where}{kinds}; {on}" if result.conclusive else where + kinds, "Critical path: ")
