"""A running job for the terminal."""

import time
from collections.abc import Iterator
from datetime import datetime

import numpy as np

from rankwise.analysis.results import Alert
from rankwise.core.terminal import Block, Text, TextTable, warning_blocks
from rankwise.core.text import count, duration, numbered, percent, seconds
from rankwise.live.progress import SILENT_S
from rankwise.live.snapshot import Snapshot
from rankwise.report.analyze import lost_time, phase_shares

_BARS = "▁▂▃▄▅▆▇█"
_TREND_WIDTH = 60
_MOST_RANKS, _MOST_ALERTS, _MOST_WARNINGS = 4, 5, 2
_STATES = {"running": "", "ended": ", ended", "failed": ", ended with an error", "silent": ", no longer heard from"}


def alert_news(alert: Alert) -> str:
    """One line, for a log."""
    ending = " has ended" if alert.status == "closed" else ""
    return f"Alert {alert.id}{ending}: {alert.summary}"


def status_line(snapshot: Snapshot) -> str:
    recent, run = snapshot.recent, snapshot.run
    if recent.step is None:
        ranks = f"{len(snapshot.hosts):,} of {count(snapshot.world_size, 'rank')}" if snapshot.hosts else "no rank"
        return f"No step yet, and {ranks} started{_STATES.get(run.state, '')}."
    pace = f", {duration(recent.median_us)} a step" if recent.steps else ""
    restarts = f", {count(run.restarts, 'restart')}" if run.restarts else ""
    size = f"{count(snapshot.world_size, 'rank')}, {seconds(run.wall_s)}"
    return f"Step {recent.step:,}{pace}, {size}{restarts}{_STATES.get(run.state, '')}."


def render(snapshot: Snapshot) -> Iterator[Block]:
    recent, run = snapshot.recent, snapshot.run
    yield Text(status_line(snapshot), bold=True)
    if recent.steps:
        usual = f", against a usual {duration(recent.usual_us)}" if recent.usual_us else ""
        pace = (
            f"{duration(recent.median_us)} over the last {recent.steps}{usual}; longest {duration(recent.longest_us)}"
        )
        yield Text(pace, "Step time:     ")
        yield Text(_trend(snapshot.chart.mean_us), "Whole run:     ")
        means_us = {name: float(np.mean(times_us)) for name, times_us in recent.phases_us.items()}
        yield Text(phase_shares(means_us), "Phases:        ")
    if run.lost:
        yield Text(lost_time(run), "Lost time:     ")
    if silent := [rank for rank, age_s in enumerate(recent.heartbeat_age_s) if age_s and age_s > SILENT_S]:
        yield Text(numbered("rank", silent), "No heartbeat:  ")
    if recent.activity:
        yield Text(recent.activity, "Watcher:       ")
    if not snapshot.is_final and (age_s := time.time() - snapshot.saved_s) > 6 * SILENT_S:
        yield Text(f"this view is {seconds(age_s)} old", "Watcher:       ")
    yield from _alerts(run.alerts)
    if recent.steps and snapshot.world_size > 1:
        yield _latest_ranks(snapshot)
    if snapshot.is_final:
        yield from warning_blocks(snapshot.warnings, _MOST_WARNINGS)


def _trend(mean_us: list[int]) -> str:
    """Bars from the shortest part of the run to the longest, but no closer than a tenth, so that noise stays flat."""
    if not mean_us:
        return ""
    parts = np.array([part.mean() for part in np.array_split(mean_us, min(_TREND_WIDTH, len(mean_us)))])
    heights = (parts - parts.min()) / max(parts.max() - parts.min(), parts.min() / 10, 1) * (len(_BARS) - 1)
    bars = "".join(_BARS[round(height)] for height in heights)
    return f"{bars} {duration(parts.min())} to {duration(parts.max())}"


def _alerts(alerts: tuple[Alert, ...]) -> Iterator[Block]:
    still_open = [alert for alert in alerts if alert.status == "open"]
    closed = f", and {len(alerts) - len(still_open):,} closed" if len(alerts) > len(still_open) else ""
    yield Text()
    yield Text(f"{count(len(still_open), 'open alert') if still_open else 'No open alert'}{closed}.", bold=True)
    for alert in still_open[-_MOST_ALERTS:]:
        yield Text(alert.summary, f"  {datetime.fromisoformat(alert.time).astimezone():%H:%M:%S}  ")


def _latest_ranks(snapshot: Snapshot) -> TextTable:
    recent, rows = snapshot.recent, []
    medians_us = {name: np.median(times_us) for name, times_us in recent.phases_us.items()}
    for rank in np.argsort(recent.lateness_us, kind="stable")[::-1][:_MOST_RANKS].tolist():
        late_us = recent.lateness_us[rank]
        excess_us = {name: times_us[rank] - medians_us[name] for name, times_us in recent.phases_us.items()}
        excess_us.pop("backward", None)  # lateness is taken before it
        is_noticeable = late_us >= recent.median_us / 100 and bool(excess_us)
        phase = max(excess_us, key=excess_us.__getitem__) if is_noticeable else ""
        share = percent(late_us / max(recent.median_us, 1))
        rows.append((str(rank), snapshot.hosts.get(rank, ""), duration(late_us), share, phase))
    return TextTable("Latest ranks", ("Rank", "<Host", "Late by", "Of a step", "<Mostly in"), rows)
