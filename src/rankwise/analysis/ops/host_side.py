"""How far the host runs ahead of the device, and why the device stands idle."""

from collections import Counter, defaultdict

import numpy as np

from rankwise.analysis.ops.attribution import source_frames
from rankwise.analysis.ops.results import HostSide, Sync
from rankwise.analysis.rank.enclosing import enclosing, outermost
from rankwise.analysis.rank.labels import COST_OF_ACTIVITY
from rankwise.analysis.rank.work import Work
from rankwise.core.arrays import NEVER, Ints, covering, firsts, median, quantile, take, time_within, union
from rankwise.traces.columns import Events, Role, Trace
from rankwise.traces.vocabulary import copies_to_host

# Launched work that takes longer than this to start on an idle device is waiting for something unrecorded.
_LONGEST_LATENCY_NS = 200_000
_MOST_SYNCS = 50


class HostTally:
    def __init__(self) -> None:
        self._delays: list[Ints] = []
        self._depths: list[Ints] = []
        self._idle: Counter[str] = Counter()
        self._syncs: dict[tuple[str, str | None], Ints] = defaultdict(lambda: np.zeros(3, np.int64))

    def add(self, trace: Trace, work: Work) -> None:
        launched = work.on_device & work.launched
        if not launched.any():
            return
        launch = np.sort(work.launch[launched])
        self._delays.append((work.start - work.launch)[launched])
        waiting = np.searchsorted(launch, launch, "left") - np.searchsorted(np.sort(work.start[launched]), launch)
        self._depths.append(np.maximum(waiting, 0))

        device = np.flatnonzero(work.on_device)
        device = device[np.argsort(work.start[device], kind="stable")]
        busy_start, busy_end = union(work.start[device], work.end[device])
        begin, end = busy_end[:-1], busy_start[1:]
        following = device[np.searchsorted(work.start[device], end)]
        # Until the next work is launched the host is the reason. After that it is latency, or it is unknown.
        called = np.clip(work.launch[following], begin, end)
        after_call = end - called
        unknown = end - np.clip(work.launch_end[following], begin, end) > _LONGEST_LATENCY_NS
        self._idle["unknown"] += int(after_call[unknown].sum())
        self._idle["launch_latency"] += int(after_call[~unknown & (called > begin)].sum())
        self._idle["between_kernels"] += int(after_call[~unknown & (called == begin)].sum())
        late = self._without_activities(trace, begin, called)
        after_sync = self._add_syncs(trace.events, work, begin, late)
        self._idle["host_sync"] += after_sync
        self._idle["host"] += int(late.sum()) - after_sync

    def _without_activities(self, trace: Trace, begin: Ints, end: Ints) -> Ints:
        events, left = trace.events, end - begin
        for activity in reversed(COST_OF_ACTIVITY):
            wanted = trace.during(activity)
            start, finish = union(events.start[wanted], events.end[wanted])
            inside = np.minimum(time_within(start, finish, begin, end), left)
            self._idle[str(activity)] += int(inside.sum())
            left = left - inside
        return left

    def _add_syncs(self, events: Events, work: Work, idle_from: Ints, idle_ns: Ints) -> int:
        """Returns the idle time that began while the host was in a sync."""
        copies = work.row[(work.role == Role.MEMORY) & work.launched & (work.end <= work.launch_end)]
        reads = [row for row in copies.tolist() if copies_to_host(events.names[events.name[row]])]
        calls = np.union1d(events.rows(Role.SYNC), events.launch[reads])
        operator = enclosing(events, outermost(events, events.role == Role.OPERATOR), calls)
        owner = np.where(operator >= 0, operator, calls)  # `.item()` is a copy and then a sync, and counts once
        start, end = union(events.start[calls], events.end[calls] + 1)
        stretch = covering(start, end, idle_from)
        culprit = np.searchsorted(events.start[calls], take(start, stretch, NEVER)[stretch >= 0])
        idle = np.bincount(culprit, idle_ns[stretch >= 0], len(calls)).astype(np.int64)
        first = firsts(owner)
        figures = np.stack([first, (events.end - events.start)[calls], idle], 1)
        frames = take(events.name, source_frames(events, calls), -1).tolist()
        for name, frame, own in zip(events.name[owner].tolist(), frames, figures, strict=True):
            self._syncs[events.names[name], events.names[frame] if frame >= 0 else None] += own
        return int(idle.sum())

    def result(self) -> HostSide | None:
        if not self._delays:
            return None
        delays, depths = np.concatenate(self._delays), np.concatenate(self._depths)
        syncs = [Sync(*key, int(own[0]), int(own[1]) / 1000, int(own[2]) / 1000) for key, own in self._syncs.items()]
        return HostSide(
            launches=len(delays),
            launch_delay_median_us=round(median(delays)) / 1000,
            launch_delay_p90_us=round(quantile(delays, 0.9)) / 1000,
            queue_depth_median=median(depths),
            queue_depth_max=int(depths.max()),
            idle_us={reason: time / 1000 for reason, time in self._idle.most_common() if time},
            syncs=tuple(sorted(syncs, key=lambda sync: (-sync.idle_after_us, -sync.blocked_us))[:_MOST_SYNCS]),
        )
