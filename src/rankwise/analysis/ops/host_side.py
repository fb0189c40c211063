"""How far the host runs ahead of the device, and why the device stands idle.

Each gap in the device's work is split at the launch of the work that ends it. Before that launch the host is the
reason: a named activity, a sync that let the device run dry, or other host work. After it, the reason is latency or is
unknown.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from rankwise.analysis.ops.attribution import source_frames
from rankwise.analysis.ops.results import HostSide, Sync
from rankwise.analysis.rank.enclosing import enclosing, outermost
from rankwise.analysis.rank.labels import COST_OF_ACTIVITY
from rankwise.analysis.rank.runs import sorted_by
from rankwise.analysis.rank.work import Work
from rankwise.core.arrays import Ints, covering, firsts, median, quantile, take, time_within, union
from rankwise.traces.columns import Events, Role, Trace
from rankwise.traces.vocabulary import copies_to_host

# Launched work that takes longer than this to start on an idle device is waiting for something unrecorded.
_LONGEST_LATENCY_NS = 200_000
_MOST_SYNCS = 50  # that are listed


@dataclass
class _SyncTotals:
    count: int = 0
    blocked_ns: int = 0
    idle_after_ns: int = 0


class HostTally:
    """Adds up one rank's launches, idle time and syncs, over one trace or several."""

    def __init__(self) -> None:
        self._delays: list[Ints] = []
        self._depths: list[Ints] = []
        self._idle: Counter[str] = Counter()
        self._syncs: dict[tuple[str, str | None], _SyncTotals] = defaultdict(_SyncTotals)  # by operator and source

    def add(self, trace: Trace, work: Work) -> None:
        launched = work.on_device & work.launched
        if not launched.any():
            return
        launch = np.sort(work.launch[launched])
        self._delays.append((work.start - work.launch)[launched])
        launched_before = np.searchsorted(launch, launch, "left")
        started_before = np.searchsorted(np.sort(work.start[launched]), launch)
        self._depths.append(np.maximum(launched_before - started_before, 0))
        self._add_idle_time(trace, work)

    def _add_idle_time(self, trace: Trace, work: Work) -> None:
        device = sorted_by(np.flatnonzero(work.on_device), work.start)
        busy_start, busy_end = union(work.start[device], work.end[device])
        gap_begin, gap_end = busy_end[:-1], busy_start[1:]
        following = device[np.searchsorted(work.start[device], gap_end)]

        called = np.clip(work.launch[following], gap_begin, gap_end)
        returned = np.clip(work.launch_end[following], gap_begin, gap_end)
        after_call_ns = gap_end - called
        unknown = gap_end - returned > _LONGEST_LATENCY_NS
        self._idle["unknown"] += int(after_call_ns[unknown].sum())
        self._idle["launch_latency"] += int(after_call_ns[~unknown & (called > gap_begin)].sum())
        self._idle["between_kernels"] += int(after_call_ns[~unknown & (called == gap_begin)].sum())

        host_ns = self._add_activities(trace, gap_begin, called)
        after_sync_ns = self._add_syncs(trace.events, work, idle_from=gap_begin, idle_ns=host_ns)
        self._idle["host_sync"] += after_sync_ns
        self._idle["host"] += int(host_ns.sum()) - after_sync_ns

    def _add_activities(self, trace: Trace, begin: Ints, end: Ints) -> Ints:
        """Counts the idle time that the host spent in named activities, and returns what is left of each gap."""
        events, left_ns = trace.events, end - begin
        for activity in reversed(COST_OF_ACTIVITY):  # where they nest, the later one owns the time
            during = trace.during(activity)
            intervals = union(events.start[during], events.end[during])
            inside_ns = np.minimum(time_within(*intervals, begin, end), left_ns)
            self._idle[str(activity)] += int(inside_ns.sum())
            left_ns = left_ns - inside_ns
        return left_ns

    def _add_syncs(self, events: Events, work: Work, *, idle_from: Ints, idle_ns: Ints) -> int:
        """Returns the idle time that began while the host was in a sync."""
        blocking_copies = work.row[(work.role == Role.MEMORY) & work.launched & (work.end <= work.launch_end)]
        reads = [row for row in blocking_copies.tolist() if copies_to_host(events.names[events.name[row]])]
        calls = np.union1d(events.rows(Role.SYNC), events.launch[reads])
        operator = enclosing(events, outermost(events, events.role == Role.OPERATOR), calls)
        owner = np.where(operator >= 0, operator, calls)  # `.item()` is a copy and then a sync, and counts once

        # Calls that overlap or touch make one interval, and a gap that begins in it goes to the first of them.
        start, end = union(events.start[calls], events.end[calls] + 1)
        interval = covering(start, end, idle_from)
        in_sync = interval >= 0
        first_call = np.searchsorted(events.start[calls], start[interval[in_sync]])
        idle_after_ns = np.bincount(first_call, idle_ns[in_sync], len(calls)).astype(np.int64)

        frames = take(events.name, source_frames(events, calls), -1)
        columns = (events.name[owner], frames, firsts(owner), (events.end - events.start)[calls], idle_after_ns)
        for name, frame, count, blocked, idle_after in zip(*(column.tolist() for column in columns), strict=True):
            totals = self._syncs[events.names[name], events.names[frame] if frame >= 0 else None]
            totals.count += count
            totals.blocked_ns += blocked
            totals.idle_after_ns += idle_after
        return int(idle_after_ns.sum())

    def result(self) -> HostSide | None:
        if not self._delays:
            return None
        delays, depths = np.concatenate(self._delays), np.concatenate(self._depths)
        syncs = [
            Sync(
                operator=operator,
                source=source,
                count=totals.count,
                blocked_us=totals.blocked_ns / 1000,
                idle_after_us=totals.idle_after_ns / 1000,
            )
            for (operator, source), totals in self._syncs.items()
        ]
        return HostSide(
            launches=len(delays),
            launch_delay_median_us=round(median(delays)) / 1000,
            launch_delay_p90_us=round(quantile(delays, 0.9)) / 1000,
            queue_depth_median=median(depths),
            queue_depth_max=int(depths.max()),
            idle_us={reason: time / 1000 for reason, time in self._idle.most_common() if time},
            syncs=tuple(sorted(syncs, key=lambda sync: (-sync.idle_after_us, -sync.blocked_us))[:_MOST_SYNCS]),
        )
