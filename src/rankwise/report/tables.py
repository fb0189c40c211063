"""The tables of `analyze --verbose`."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import fmean

from rankwise.analysis.results import AnalysisData, Breakdown, Group, Rank, Step, Total
from rankwise.core.terminal import TextTable
from rankwise.core.text import duration, numbered, percent, rate, short_name, size

_MOST_ROWS = 32
_SPLIT = ("Compute", "Exposed comm", "Exposed memory", "Idle", "Overlap")


def tables(result: AnalysisData) -> Iterator[TextTable]:
    everything = (
        _ranks(result),
        _steps(result),
        _bandwidth(result),
        _waits(result),
        _totals("Top kernels", [total for rank in result.ranks for total in rank.top_kernels], len(result.ranks)),
        _totals(
            "Top operators on the host",
            [total for rank in result.ranks for total in rank.top_operators],
            len(result.ranks),
        ),
        _path(result),
    )
    for table in everything:
        if len(table.rows) > _MOST_ROWS:
            title = f"{table.title} ({_MOST_ROWS} of {len(table.rows):,} rows; --json has all)"
            yield TextTable(title, table.headings, table.rows[:_MOST_ROWS])
        elif table.rows:
            yield table


def _split(splits: list[Breakdown]) -> list[str]:
    span, comm = max(sum(each.span_us for each in splits), 1e-9), sum(each.comm_us for each in splits)
    columns = zip(
        *((each.compute_us, each.exposed_comm_us, each.exposed_memory_us, each.idle_us) for each in splits), strict=True
    )
    times = [sum(column) for column in columns]
    return [*(percent(time / span) for time in times), percent(1 - times[1] / comm) if comm else "-"]


def _ranks(result: AnalysisData) -> TextTable:
    def row(rank: Rank) -> list[str]:
        split = [each for each in (rank.device, rank.cpu) if each]
        clock = duration(rank.clock_offset_us) if rank.clock_aligned else "?"
        stage = [] if not staged else ["-" if rank.stage is None else str(rank.stage)]
        spans = [duration(split[0].span_us), *_split(split)] if split else ["-"] * (1 + len(_SPLIT))
        waits = [duration(rank.wait_us), duration(rank.caused_wait_us)]
        return [str(rank.rank), *stage, clock, *spans, *waits]

    staged = any(rank.stage is not None for rank in result.ranks)
    ranks = (
        result.ranks if len(result.ranks) <= _MOST_ROWS else sorted(result.ranks, key=lambda rank: -rank.caused_wait_us)
    )
    headings = ("Rank", *["Stage"] * staged, "Clock", "Span", *_SPLIT, "Waited", "Made others wait")
    return TextTable("Ranks", headings, [row(rank) for rank in ranks])


def _steps(result: AnalysisData) -> TextTable:
    by_number: dict[int, list[tuple[int, Step]]] = defaultdict(list)
    for rank in result.ranks:
        for step in rank.steps:
            by_number[step.number].append((rank.rank, step))
    rows = []
    for number, steps in sorted(by_number.items()):
        culprit, worst = max(steps, key=lambda each: each[1].caused_wait_us)
        blame = f"rank {culprit}, {duration(worst.caused_wait_us)}" if worst.caused_wait_us else "-"
        length = duration(fmean(step.duration_us for _, step in steps))
        rows.append([str(number), length, *_split([step.breakdown for _, step in steps]), blame])
    return TextTable("Steps, over all ranks", ("Step", "Length", *_SPLIT, "<Made others wait most"), rows)


def group_title(group: Group) -> str:
    ranks = numbered("rank", group.ranks) if group.ranks else "unknown ranks"
    return f"{ranks} ({short_name(group.label or group.purpose)})"


def _bandwidth(result: AnalysisData) -> TextTable:
    rows = []
    for row in result.collectives.bandwidth:
        rates = (
            "-" if each is None else ">= " * row.lower_bound + rate(each)
            for each in (row.algorithm_gb_per_s, row.bus_gb_per_s)
        )
        what = (
            row.kind,
            group_title(result.collectives.groups[row.group]),
            "?" if row.size_bytes is None else size(row.size_bytes),
        )
        rows.append([*what, f"{row.count:,}", duration(row.wait_us), duration(row.transfer_us), *rates])
    return TextTable(
        "Collectives (medians)",
        ("<Kind", "<Group", "Size", "Count", "Wait", "Transfer", "Algorithm GB/s", "Bus GB/s"),
        rows,
    )


def _waits(result: AnalysisData) -> TextTable:
    waits = result.collectives.longest_waits
    least = min(sorted((each.wait_us for each in waits), reverse=True)[:10], default=0)
    rows = [
        [
            "-" if each.step is None else str(each.step),
            each.kind,
            group_title(result.collectives.groups[each.group]),
            duration(each.wait_us),
            duration(each.transfer_us),
            f"rank {each.last_rank}",
            "no trace" if each.blamed_rank is None else f"rank {each.blamed_rank}",
        ]
        for each in waits
        if each.wait_us >= least
    ]
    return TextTable(
        "Longest waits", ("Step", "<Kind", "<Group", "Wait", "Transfer", "Last to arrive", "Leads back to"), rows[:10]
    )


def _totals(title: str, totals: list[Total], ranks: int) -> TextTable:
    times: dict[str, float] = defaultdict(float)
    calls: Counter[str] = Counter()
    for total in totals:
        times[total.name] += total.total_us
        calls[total.name] += total.count
    top = sorted(times, key=lambda name: -times[name])[:10]
    rows = [(short_name(name, 100), f"{calls[name] / ranks:,.0f}", duration(times[name] / ranks)) for name in top]
    return TextTable(f"{title}, on the average rank", ("<Name", "Calls", "Time"), rows)


def _path(result: AnalysisData) -> TextTable:
    path = result.critical_path
    rows = [(str(each.rank), duration(each.duration_us), each.mostly.replace("_", " ")) for each in path.segments]
    title = "Critical path" + ("" if path.step is None else f" through step {path.step}")
    return TextTable(title, ("Rank", "Time", "<Mostly"), rows if len(rows) > 1 else [])


def fabric_table(result: AnalysisData, most: int | None) -> TextTable:
    rows = [
        [
            each.kind,
            group_title(result.collectives.groups[each.group]),
            size(each.size_bytes),
            f"{each.count:,}",
            *map(rate, (each.bus_gb_per_s, each.fabric_bus_gb_per_s)),
            percent(each.share),
            "rough" * bool(each.caveats),
        ]
        for each in (result.fabric.transfers[:most] if result.fabric else ())
    ]
    headings = ("<Kind", "<Group", "Size", "Count", "Bus GB/s", "Benchmark", "Share", "<")
    return TextTable("Transfers against the benchmark, by time lost", headings, rows)
