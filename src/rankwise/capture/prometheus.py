"""Statistics in Prometheus's text format, for node_exporter's textfile collector."""

from rankwise.capture.latency import CollectiveStatistics
from rankwise.records import prometheus


def exposition(rank: int, statistics: list[CollectiveStatistics], dropped: int, waiting_s: float | None) -> str:
    lines: list[str] = []

    def family(name: str, kind: str, meaning: str) -> str:
        lines.extend(prometheus.family(name, kind, meaning))
        return f"rankwise_{name}"

    labelled = [(_labels(rank, each), each) for each in statistics]
    name = family("collective_latency_seconds", "summary", "From call to end, since the recorder started.")
    for labels, each in labelled:
        lines += [
            f'{name}{{{labels},quantile="0.5"}} {each.p50_us / 1e6:.9g}',
            f'{name}{{{labels},quantile="0.99"}} {each.p99_us / 1e6:.9g}',
            f"{name}_sum{{{labels}}} {each.total_us / 1e6:.12g}",
            f"{name}_count{{{labels}}} {each.count}",
        ]
    name = family("collective_latency_max_seconds", "gauge", "The longest latency.")
    lines += [f"{name}{{{labels}}} {each.max_us / 1e6:.9g}" for labels, each in labelled]
    name = family("collective_bus_bytes_per_second", "gauge", "Bus bandwidth at the median latency: a lower bound.")
    lines += [f"{name}{{{labels}}} {each.bus_gb_per_s * 1e9:.6g}" for labels, each in labelled]
    if waiting_s is not None:
        name = family("collective_oldest_open_seconds", "gauge", "The age of the oldest collective that has not ended.")
        lines.append(f'{name}{{rank="{rank}"}} {waiting_s:.3f}')
    name = family("collectives_dropped_total", "counter", "Records lost to a full buffer or a failed write.")
    lines.append(f'{name}{{rank="{rank}"}} {dropped}')
    return "\n".join(lines) + "\n"


def _labels(rank: int, each: CollectiveStatistics) -> str:
    return prometheus.labels(rank=rank, kind=each.kind, group=each.group, size_bytes=each.size_bytes, clock=each.clock)
