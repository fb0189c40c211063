"""The result of a collective benchmark, ours or nccl-tests'. `bench --json` prints these fields under these names."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

FORMAT, VERSION = "rankwise bench", 1


@dataclass(frozen=True)
class RankLatency:
    rank: int
    p50_us: float
    p90_us: float
    p99_us: float
    max_us: float


@dataclass(frozen=True)
class Measurement:
    """The percentiles are over iterations. `size_bytes` is the whole buffer's, as in nccl-tests."""

    operation: str
    dtype: str
    ranks: tuple[int, ...]
    size_bytes: int
    p50_us: float  # nccl-tests gives a mean instead, and no other percentile
    algorithm_gb_per_s: float
    bus_gb_per_s: float
    hosts: int | None = None
    wrong: int | None = None  # elements, over all ranks and iterations; None where nothing was checked
    iterations: int | None = None
    p90_us: float | None = None
    p99_us: float | None = None
    max_us: float | None = None
    per_rank: tuple[RankLatency, ...] = ()
    path: str | None = None  # that the fused all-reduce took
    job_count: int | None = None  # in a replay: how often the job ran it, and its transfer there
    job_transfer_us: float | None = None


@dataclass(frozen=True)
class Fit:
    """time = latency + size / bandwidth"""

    operation: str
    dtype: str
    ranks: tuple[int, ...]
    latency_us: float
    algorithm_gb_per_s: float | None  # None where the sizes were too small to show it
    error: float  # the median share by which the line misses


@dataclass(frozen=True)
class Link:
    source: int
    target: int
    gb_per_s: float
    latency_us: float  # half a round trip
    usual_gb_per_s: float  # of like links: those within a host, or those between hosts
    slow: bool


@dataclass(frozen=True)
class Benchmark:
    format: str
    schema: int
    verdict: str
    backend: str
    world_size: int
    clock: str  # "host" or "device"
    runner: str  # "eager" or "graph"
    results: tuple[Measurement, ...]
    wrong: int = 0  # elements, in all
    fits: tuple[Fit, ...] = ()
    links: tuple[Link, ...] = ()
    slow_ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()  # by rank
    inventory: dict[str, Any] = field(default_factory=dict)  # of rank 0's node
    warnings: tuple[str, ...] = ()


def sweeps(results: Iterable[Measurement]) -> dict[tuple[str, str, tuple[int, ...]], list[Measurement]]:
    """By operation, dtype and group, each in order of size."""
    found: dict[tuple[str, str, tuple[int, ...]], list[Measurement]] = {}
    for each in results:
        found.setdefault((each.operation, each.dtype, each.ranks), []).append(each)
    return {key: sorted(own, key=lambda each: each.size_bytes) for key, own in found.items()}
