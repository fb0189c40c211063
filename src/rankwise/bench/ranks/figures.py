"""From the ranks' timings to percentiles, bandwidths, fitted lines and the ranks that stand out."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from rankwise.bench.plan import OPERATIONS, Case
from rankwise.bench.ranks.runners import Timings
from rankwise.bench.results import Fit, Measurement, RankLatency, sweeps
from rankwise.core.collectives import SYNCHRONISING, bus_factor
from rankwise.core.text import numbered


def _percentiles(times_us: np.ndarray) -> list[float]:
    return np.percentile(times_us, [50, 90, 99, 100]).round(3).tolist()


def measurement(case: Case, ranks: tuple[int, ...], timings: list[Timings], hosts: list[str]) -> Measurement:
    """An iteration takes the ranks' mean time, as in nccl-tests, or the longest where a sender can return early."""
    kind, times = OPERATIONS[case.operation], np.array([each.times_us for each in timings])
    p50_us, p90_us, p99_us, max_us = _percentiles(times.mean(0) if kind in SYNCHRONISING else times.max(0))
    checked, size_bytes = [each.wrong for each in timings if each.wrong is not None], timings[0].size_bytes
    rate = size_bytes / max(p50_us, 1e-3) / 1000
    return Measurement(
        operation=case.operation,
        dtype=case.dtype,
        ranks=ranks,
        size_bytes=size_bytes,
        p50_us=p50_us,
        algorithm_gb_per_s=float(f"{rate:.6g}"),
        bus_gb_per_s=float(f"{rate * bus_factor(kind, len(ranks)):.6g}"),
        hosts=len({hosts[rank] for rank in ranks}),
        wrong=sum(checked) if checked else None,
        iterations=times.shape[1],
        p90_us=p90_us,
        p99_us=p99_us,
        max_us=max_us,
        per_rank=tuple(RankLatency(rank, *_percentiles(own)) for rank, own in zip(ranks, times, strict=True)),
        path=timings[0].path,
        job_count=case.job_count,
        job_transfer_us=case.job_transfer_us,
    )


def fits(results: list[Measurement]) -> Iterator[Fit]:
    for key, own in sweeps(results).items():
        sizes, times = np.array([(each.size_bytes, max(each.p50_us, 1e-3)) for each in own]).T
        if len(set(sizes)) < 3:
            continue
        # By relative error, or the largest size alone would decide.
        slope, latency = np.polyfit(sizes, times, 1, w=1 / times)
        if slope * sizes.max() < latency:
            slope, latency = 0, np.median(times)
        elif latency < 0:
            slope, latency = np.median(times / sizes), 0
        error = float(np.median(np.abs((latency + slope * sizes) / times - 1)))
        yield Fit(*key, round(float(latency), 3), float(f"{1e-3 / slope:.5g}") if slope else None, round(error, 3))


def unlike_ranks(results: list[Measurement]) -> Iterator[str]:
    """Where all members do the same, a rank that is off in most cases."""
    alike = [each for each in results if OPERATIONS[each.operation] in SYNCHRONISING and len(each.ranks) > 2]
    alike = [each for each in alike if each.operation != "all_to_all_uneven"]
    cases, longer, shorter = Counter(rank for each in alike for rank in each.ranks), Counter[int](), Counter[int]()
    for each in alike:
        usual = float(np.median([own.p50_us for own in each.per_rank]))
        longer.update(own.rank for own in each.per_rank if own.p50_us > 1.5 * usual)
        shorter.update(own.rank for own in each.per_rank if own.p50_us < usual / 1.5)
    for counts, words in (
        (longer, "takes longer than the others"),
        (shorter, "takes less than the others, as the rank that they wait for does"),
    ):
        if ranks := [rank for rank in counts if counts[rank] >= max(0.7 * cases[rank], 3)]:
            yield (
                f"In most cases, a call on {numbered('rank', ranks)} {words}. Try --pairwise, and rankwise doctor "
                "there."
            )
