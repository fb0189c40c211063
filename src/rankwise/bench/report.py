"""A collective benchmark for the terminal."""

from collections.abc import Iterator

from rankwise.bench.results import Benchmark, Measurement, sweeps
from rankwise.core.terminal import Block, Text, TextTable, warning_blocks
from rankwise.core.text import count, duration, numbered, percent, rate, size

_WIDEST_MATRIX, _MOST_LINKS = 12, 20


def render(result: Benchmark, verbose: bool) -> Iterator[Block]:
    yield Text(result.verdict, bold=True)
    where = f"{count(result.world_size, 'rank')} on {count(len(set(result.hosts)), 'host')}, {result.backend}"
    clock = "the host's clock" if result.clock == "host" else "device events"
    yield Text(f"{where}, {result.runner}, timed by {clock}. {'' if result.wrong else 'Every result was right.'}")
    fits = {(fit.operation, fit.dtype, fit.ranks): fit for fit in result.fits}
    for key, own in sweeps(result.results).items():
        title = f"{key[0]}{f' ({own[0].path})' if own[0].path else ''}, {key[1]}, {numbered('rank', key[2])}"
        if fit := fits.get(key):
            slope = f" + size / {rate(fit.algorithm_gb_per_s)} GB/s" if fit.algorithm_gb_per_s else ""
            title += f": about {duration(fit.latency_us)}{slope}, to within {percent(fit.error)}"
        headings = (
            "Size",
            "p50",
            "p90",
            "p99",
            "Max",
            "Alg GB/s",
            "Bus GB/s",
            "<Longest p50",
            "Wrong",
            "Calls in job",
            "In job",
        )
        yield TextTable(title, headings, [_row(each) for each in own])
        if verbose:
            rows = [
                (size(each.size_bytes), str(one.rank), *map(duration, (one.p50_us, one.p90_us, one.p99_us, one.max_us)))
                for each in own
                for one in each.per_rank
            ]
            yield TextTable("By rank", ("Size", "Rank", "p50", "p90", "p99", "Max"), rows)
    if result.links:
        yield _links(result, verbose)
    yield from warning_blocks(result.warnings, None)


def _row(each: Measurement) -> list[str]:
    longest = max(each.per_rank, key=lambda one: one.p50_us)
    times = [duration(time or 0) for time in (each.p50_us, each.p90_us, each.p99_us, each.max_us)]
    rates = [rate(one) if each.size_bytes else "-" for one in (each.algorithm_gb_per_s, each.bus_gb_per_s)]
    job = [f"{each.job_count:,}", duration(each.job_transfer_us or 0)] if each.job_count else ["-", "-"]
    slowest = f"rank {longest.rank}, {duration(longest.p50_us)}"
    return [size(each.size_bytes), *times, *rates, slowest, f"{each.wrong:,}" if each.wrong else "-", *job]


def _links(result: Benchmark, verbose: bool) -> TextTable:
    if result.world_size <= _WIDEST_MATRIX and not verbose:
        cells = {(each.source, each.target): "*" * each.slow + rate(each.gb_per_s) for each in result.links}
        ranks = range(result.world_size)
        rows = [[str(source), *(cells.get((source, target), "-") for target in ranks)] for source in ranks]
        return TextTable("GB/s from each row's rank to each column's (* is slow)", ("", *map(str, ranks)), rows)
    links = sorted(result.links, key=lambda each: each.gb_per_s / each.usual_gb_per_s)[
        : None if verbose else _MOST_LINKS
    ]
    rows = [
        [
            *(f"rank {rank} on {result.hosts[rank]}" for rank in (each.source, each.target)),
            rate(each.gb_per_s),
            rate(each.usual_gb_per_s),
            duration(each.latency_us),
            "slow" * each.slow,
        ]
        for each in links
    ]
    return TextTable("Links, the slowest first", ("<From", "<To", "GB/s", "Usual", "Latency", "<"), rows)
