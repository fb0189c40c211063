"""Latency and bandwidth by kind, group and size, in memory that does not grow."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from rankwise.capture.calls import Form
from rankwise.core.collectives import Kind, bus_factor

# Latencies are rounded to this many leading bits, so a percentile is within 0.8%.
_BITS = 7
_MASKS = [-1 << max(length - _BITS, 0) for length in range(65)]
_MOST_SIZES = 64  # in one group and kind; further ones are gathered by powers of two


@dataclass(frozen=True)
class CollectiveStatistics:
    """A latency includes the wait for late ranks, so the bandwidths, which are of the median, are lower bounds."""

    kind: str
    group: str
    group_size: int
    size_bytes: int
    clock: str
    count: int
    total_us: float
    p50_us: float
    p99_us: float
    max_us: float
    algorithm_gb_per_s: float
    bus_gb_per_s: float


class LatencyHistogram:
    __slots__ = ("counts", "max_ns", "total_ns")

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        self.max_ns = self.total_ns = 0

    def add(self, latencies_ns: list[int]) -> None:
        self.counts.update([each & _MASKS[each.bit_length()] for each in latencies_ns])
        self.total_ns += sum(latencies_ns)
        self.max_ns = max(self.max_ns, *latencies_ns)

    def percentile_ns(self, share: float) -> int:
        left = share * sum(self.counts.values())
        for floor in sorted(self.counts):
            if (left := left - self.counts[floor]) <= 0:
                return min(floor + (1 << max(floor.bit_length() - _BITS, 0)) // 2, self.max_ns)
        return self.max_ns


class Latencies:
    def __init__(self) -> None:
        self._series: dict[tuple[Kind, str, int, str], dict[int, LatencyHistogram]] = {}

    def series_of(self, form: Form) -> LatencyHistogram:
        key = (form.kind, form.group.name, len(form.group.ranks), form.clock)
        by_size, size = self._series.setdefault(key, {}), form.size_bytes
        if size not in by_size and len(by_size) >= _MOST_SIZES:
            size = 1 << max(size - 1, 0).bit_length()
        return by_size.get(size) or by_size.setdefault(size, LatencyHistogram())

    def statistics(self) -> Iterator[CollectiveStatistics]:
        for (kind, group, group_size, clock), by_size in sorted(self._series.items()):
            for size_bytes, series in sorted(by_size.items()):
                p50_ns, p99_ns = series.percentile_ns(0.5), series.percentile_ns(0.99)
                rate = size_bytes / max(p50_ns, 1)
                yield CollectiveStatistics(
                    kind=str(kind),
                    group=group,
                    group_size=group_size,
                    size_bytes=size_bytes,
                    clock=clock,
                    count=sum(series.counts.values()),
                    total_us=series.total_ns / 1000,
                    p50_us=p50_ns / 1000,
                    p99_us=p99_ns / 1000,
                    max_us=series.max_ns / 1000,
                    algorithm_gb_per_s=rate,
                    bus_gb_per_s=rate * bus_factor(kind, group_size),
                )
