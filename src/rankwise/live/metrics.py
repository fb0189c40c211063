"""A snapshot in Prometheus's text format, for node_exporter's textfile collector."""

from collections import Counter
from collections.abc import Iterable
from urllib.parse import quote

from rankwise.analysis.results import FindingKind
from rankwise.live.snapshot import Snapshot
from rankwise.records.prometheus import family, labels

_ALWAYS_LISTED = (
    *(FindingKind.STRAGGLER, FindingKind.SLOWDOWN, FindingKind.PERIODIC_STALL),
    *(FindingKind.MEMORY_GROWTH, FindingKind.NO_PROGRESS),
)


def file_name(run_name: str) -> str:
    """Several jobs may be followed from one host, into one collector's folder."""
    return f"rankwise_job_{quote(run_name, safe='', errors='replace')[-200:]}.prom"


def exposition(snapshot: Snapshot, run_name: str) -> str:
    recent, run, lines = snapshot.recent, snapshot.run, []

    def add(name: str, kind: str, meaning: str, samples: Iterable[tuple[str, float | None]]) -> None:
        lines.extend(family(name, kind, meaning))
        lines.extend(f"rankwise_{name}{{{text}}} {value:.12g}" for text, value in samples if value is not None)

    job = labels(run=run_name)
    ranks = [f"{job},{labels(rank=rank, host=snapshot.hosts.get(rank, ''))}" for rank in range(snapshot.world_size)]
    add("steps_total", "counter", "Steps since the rank started.", zip(ranks, recent.records, strict=True))
    if recent.steps:
        add("step_seconds", "gauge", "The median of the recent steps.", [(job, recent.median_us / 1e6)])
        add("step_longest_seconds", "gauge", "The longest of the recent steps.", [(job, recent.longest_us / 1e6)])
        phases = (
            (f'{rank},phase="{phase}"', time_us / 1e6)
            for phase, times_us in recent.phases_us.items()
            for rank, time_us in zip(ranks, times_us, strict=True)
        )
        add("step_phase_seconds", "gauge", "The mean time in each phase of the recent steps.", phases)
        lateness = ((rank, time_us / 1e6) for rank, time_us in zip(ranks, recent.lateness_us, strict=True))
        add("lateness_seconds", "gauge", "How long after the median rank it reaches its passes.", lateness)
    if recent.usual_us:
        add("step_usual_seconds", "gauge", "A step before any slowdown that is open.", [(job, recent.usual_us / 1e6)])
    ages = zip(ranks, recent.heartbeat_age_s, strict=True)
    add("heartbeat_age_seconds", "gauge", "Since a rank that has not ended was last heard from.", ages)
    open_alerts = Counter(dict.fromkeys(_ALWAYS_LISTED, 0))
    open_alerts.update(alert.kind for alert in run.alerts if alert.status == "open")
    add(
        "alerts_open",
        "gauge",
        "Alerts that are open.",
        ((f'{job},kind="{kind}"', n) for kind, n in open_alerts.items()),
    )
    lost: dict[str, float] = {}
    for item in run.lost:
        lost[item.cause] = lost.get(item.cause, 0) + item.share
    shares = ((f"{job},{labels(cause=cause)}", share) for cause, share in lost.items())
    add("lost_ratio", "gauge", "The share of the run's wall time that was lost.", shares)
    add("job_running", "gauge", "1 until the watcher knows that the job is over.", [(job, not snapshot.is_final)])
    add("watcher_timestamp_seconds", "gauge", "When these figures were taken.", [(job, round(snapshot.saved_s))])
    return "\n".join(lines) + "\n"
