"""The tables of `analyze --verbose`."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from rankwise.analysis.results import AnalysisData, Breakdown, Group, JobTotal, Rank, Step
from rankwise.core.terminal import TextTable
from rankwise.core.text import duration, numbered, percent, rate, short_name, size

_MOST_ROWS = 32
_TOP = 10  # rows in the table of the longest waits
_BREAKDOWN_HEADINGS = ("Compute", "Exposed comm", "Exposed memory", "Idle", "Overlap")


def tables(result: AnalysisData) -> Iterator[TextTable]:
    everything = (
        _lateness(result) if result.source == "steps" else _ranks(result),
        _profiles(result),
        _steps(result),
        _bandwidth(result),
        _waits(result),
        _totals("Top kernels, without those of collectives", result.top_kernels),
        _totals("Top operators on the host", result.top_operators),
        _path(result),
    )
    for table in everything:
        if len(table.rows) > _MOST_ROWS:
            title = f"{table.title} ({_MOST_ROWS} of {len(table.rows):,} rows; --json has all)"
            yield TextTable(title, table.headings, table.rows[:_MOST_ROWS])
        elif table.rows:
            yield table


def _breakdown_cells(breakdowns: list[Breakdown]) -> list[str]:
    """The cells under `_BREAKDOWN_HEADINGS`, for these breakdowns taken together."""
    span_us = max(sum(breakdown.span_us for breakdown in breakdowns), 1e-9)  # never 0, since it divides
    compute_us = sum(breakdown.compute_us for breakdown in breakdowns)
    comm_us = sum(breakdown.comm_us for breakdown in breakdowns)
    exposed_comm_us = sum(breakdown.exposed_comm_us for breakdown in breakdowns)
    exposed_memory_us = sum(breakdown.exposed_memory_us for breakdown in breakdowns)
    idle_us = sum(breakdown.idle_us for breakdown in breakdowns)
    shares = [percent(time_us / span_us) for time_us in (compute_us, exposed_comm_us, exposed_memory_us, idle_us)]
    overlap = percent(1 - exposed_comm_us / comm_us) if comm_us else "-"
    return [*shares, overlap]


def _ranks(result: AnalysisData) -> TextTable:
    has_stages = any(rank.stage is not None for rank in result.ranks)
    ranks = list(result.ranks)
    if len(ranks) > _MOST_ROWS:  # the table will be cut short, so those that matter go first
        ranks.sort(key=lambda rank: -rank.caused_wait_us)
    headings = ["Rank", "Stage"] if has_stages else ["Rank"]
    headings += ["Clock", "Span", *_BREAKDOWN_HEADINGS]
    if result.collectives.matched:  # or no wait can be known
        headings += ["Waited", "Made others wait"]
    return TextTable("Ranks", headings, [_rank_row(rank, has_stages)[: len(headings)] for rank in ranks])


def _lateness(result: AnalysisData) -> TextTable:
    ranks = sorted(result.ranks, key=lambda rank: -rank.caused_wait_us)
    rows = [(str(rank.rank), rank.host or "", duration(rank.caused_wait_us)) for rank in ranks]
    return TextTable("Ranks", ("Rank", "<Host", "Made others wait"), rows)


def _profiles(result: AnalysisData) -> TextTable:
    profiles = result.run.profiles if result.run else ()
    rows = [(f"{profile.first_step:,}", f"{profile.name}.html", profile.verdict) for profile in profiles]
    return TextTable("Profiles", ("From step", "<Page, in the folder profiles", "<Verdict"), rows)


def _rank_row(rank: Rank, has_stages: bool) -> list[str]:
    cells = [str(rank.rank)]
    if has_stages:
        cells.append("-" if rank.stage is None else str(rank.stage))
    cells.append(duration(rank.clock_offset_us) if rank.clock_aligned else "?")
    if breakdowns := [breakdown for breakdown in (rank.device, rank.cpu) if breakdown]:
        cells += [duration(breakdowns[0].span_us), *_breakdown_cells(breakdowns)]
    else:
        cells += ["-"] * (1 + len(_BREAKDOWN_HEADINGS))
    return [*cells, duration(rank.wait_us), duration(rank.caused_wait_us)]


def _steps(result: AnalysisData) -> TextTable:
    by_number: dict[int, list[tuple[int, Step]]] = defaultdict(list)
    for rank in result.ranks:
        for step in rank.steps:
            by_number[step.number].append((rank.rank, step))
    rows = []
    for number, steps in sorted(by_number.items()):
        culprit, worst = max(steps, key=lambda rank_and_step: rank_and_step[1].caused_wait_us)
        blame = f"rank {culprit}, {duration(worst.caused_wait_us)}" if worst.caused_wait_us else "-"
        length = duration(fmean(step.duration_us for _, step in steps))
        rows.append([str(number), length, *_breakdown_cells([step.breakdown for _, step in steps]), blame])
    return TextTable("Steps, over all ranks", ("Step", "Length", *_BREAKDOWN_HEADINGS, "<Made others wait most"), rows)


def group_title(group: Group) -> str:
    ranks = numbered("rank", group.ranks) if group.ranks else "unknown ranks"
    return f"{ranks} ({short_name(group.label or group.purpose)})"


def _bandwidth(result: AnalysisData) -> TextTable:
    rows = [
        [
            row.kind,
            group_title(result.collectives.groups[row.group]),
            "?" if row.size_bytes is None else size(row.size_bytes),
            f"{row.count:,}",
            "-" if row.matched == 0 else duration(row.wait_us),
            duration(row.transfer_us),
            _rate_cell(row.algorithm_gb_per_s, row.lower_bound),
            _rate_cell(row.bus_gb_per_s, row.lower_bound),
        ]
        for row in result.collectives.bandwidth
    ]
    headings = ("<Kind", "<Group", "Size", "Count", "Wait", "Transfer", "Algorithm GB/s", "Bus GB/s")
    return TextTable("Collectives (medians)", headings, rows)


def _rate_cell(gb_per_s: float | None, lower_bound: bool) -> str:
    if gb_per_s is None:
        return "-"
    return f">= {rate(gb_per_s)}" if lower_bound else rate(gb_per_s)


def _waits(result: AnalysisData) -> TextTable:
    """The longest waits, kept in order of time."""
    collectives = result.collectives.longest_waits
    longest_us = sorted((collective.wait_us for collective in collectives), reverse=True)[:_TOP]
    least_us = min(longest_us, default=0)
    rows = [
        [
            "-" if collective.step is None else str(collective.step),
            collective.kind,
            group_title(result.collectives.groups[collective.group]),
            duration(collective.wait_us),
            duration(collective.transfer_us),
            f"rank {collective.last_rank}",
            "no trace" if collective.blamed_rank is None else f"rank {collective.blamed_rank}",
        ]
        for collective in collectives
        if collective.wait_us >= least_us
    ]
    headings = ("Step", "<Kind", "<Group", "Wait", "Transfer", "Last to arrive", "Leads back to")
    return TextTable("Longest waits", headings, rows[:_TOP])


def _totals(title: str, totals: tuple[JobTotal, ...]) -> TextTable:
    rows = [(short_name(total.name, 100), f"{total.count:,.0f}", duration(total.mean_us)) for total in totals]
    return TextTable(f"{title}, on the average rank", ("<Name", "Calls", "Time"), rows)


def _path(result: AnalysisData) -> TextTable:
    path = result.critical_path
    rows = [
        (str(segment.rank), duration(segment.duration_us), segment.mostly.replace("_", " "))
        for segment in path.segments
    ]
    title = "Critical path" + ("" if path.step is None else f" through step {path.step}")
    return TextTable(title, ("Rank", "Time", "<Mostly"), rows if len(rows) > 1 else [])


def fabric_table(result: AnalysisData, most: int | None) -> TextTable:
    shortfalls = result.fabric.transfers[:most] if result.fabric else ()
    rows = [
        [
            shortfall.kind,
            group_title(result.collectives.groups[shortfall.group]),
            size(shortfall.size_bytes),
            f"{shortfall.count:,}",
            rate(shortfall.bus_gb_per_s),
            rate(shortfall.fabric_bus_gb_per_s),
            percent(shortfall.share),
            "rough" if shortfall.caveats else "",
        ]
        for shortfall in shortfalls
    ]
    headings = ("<Kind", "<Group", "Size", "Count", "Bus GB/s", "Benchmark", "Share", "<")
    return TextTable("Transfers against the benchmark, by time lost", headings, rows)
