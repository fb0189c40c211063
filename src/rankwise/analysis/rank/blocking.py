"""Finds where the host was blocked, and on what.

A device sync is an event in the trace. A wait for a gloo collective is not, nor is a library's spinning on a flag that
a kernel sets. Each of those is a quiet stretch that ends when the awaited work does.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.dependencies import Dependency
from rankwise.analysis.rank.host import HostTimeline
from rankwise.analysis.rank.steps import Steps
from rankwise.analysis.rank.work import OVERLAP_NS, Work
from rankwise.core.arrays import NEVER, Ints, changes, covering, median, stacked, take, union
from rankwise.traces.columns import Activity, Events, Role, Trace
from rankwise.traces.vocabulary import copies_to_host

# A blocked thread is back within this of the device's finishing. A longer sync waited for something unrecorded.
_WAKE_NS = 200_000
# With more ranks than cores, gloo's worker and the thread it wakes were seen up to a 4 ms time slice apart.
_SLICE_NS = 5_000_000
_FULL_QUEUE = 16
_AHEAD_NS = 30_000  # the device's clock against the host's
# A shorter silence inside an operator too often ends with a kernel by chance.
_SHORTEST_SPIN_NS = 1_000_000


class Waits(NamedTuple):
    begin: Ints
    end: Ints
    source: Ints  # the queued operation waited for, or -1 to discount the time without adding a dependency
    link: Ints


@dataclass(frozen=True)
class Blocking:
    waits: Waits  # sorted by end
    unknown: tuple[Ints, Ints]  # time in syncs that no recorded work explains
    watched_from: Ints  # by operation: for a send or recv that ends only when waited for, when that wait began


def find_blocking(trace: Trace, host: HostTimeline, work: Work, steps: Steps) -> Blocking:
    events = trace.events
    syncs, unknown = _syncs(trace, host, work)
    collectives, watched_from = _collective_waits(events, host, work, steps)
    waits = stacked([syncs, _full_queue(events, host, work, steps), _unmarked_syncs(events, host, work), collectives])
    waits = stacked([waits, _spins(events, host, work, awaited=waits.source)])
    order = np.lexsort((waits.begin, waits.end))
    return Blocking(Waits(*(column[order] for column in waits)), unknown, watched_from)


def _waits(begin: Ints, limit: Ints, source: Ints, work: Work, link: Ints | Dependency) -> Waits:
    end = np.clip(take(work.end, source, NEVER), begin, limit)
    keep = source >= 0
    return Waits(begin[keep], end[keep], source[keep], np.broadcast_to(np.asarray(link, np.int64), keep.shape)[keep])


def _awaited(work: Work, begin: Ints, end: Ints) -> Ints:
    """The device operation that each call most likely waited for, even if it was over before the call began."""
    if not len(work.by_end):
        return np.full(len(begin), -1)
    near = work.ending_near(end)
    valid = (work.launch[near] <= begin[:, None]) & (work.start[near] < end[:, None])
    valid &= ~work.is_comm[near] | (work.end[near] > begin[:, None])
    return work.closest(end, near, valid)


def _syncs(trace: Trace, host: HostTimeline, work: Work) -> tuple[Waits, tuple[Ints, Ints]]:
    events = trace.events
    calls = np.flatnonzero((events.role == Role.SYNC) & host.on_lane & bool(len(work.by_end)))
    begin, end = events.start[calls], events.end[calls]
    source = _awaited(work, begin, end)
    explained = np.maximum(begin, take(work.end, source, NEVER))
    # Freeing memory first waits for the device. What it takes beyond that is the allocator's own time.
    frees = np.array([activity is Activity.ALLOCATOR for activity in trace.activities], bool)[events.name[calls]]
    unknown = (end - explained > _WAKE_NS) & ~frees

    # A copy to or from pageable memory returns only when it is done, whatever its name says.
    copies = np.flatnonzero((work.role == Role.MEMORY) & work.launched & (work.start < work.launch_end))
    call = events.launch[work.row[copies]]
    reads = np.array([copies_to_host(events.names[name]) for name in events.name[work.row[copies]].tolist()], bool)
    slow = work.start[copies] - work.launch[copies] > _WAKE_NS
    done = work.end[copies] <= work.launch_end[copies]
    copies = copies[(events.role[call] == Role.COPY_CALL) & host.on_lane[call] & ((reads & done) | slow)]
    begins, ends = np.append(begin, work.launch[copies]), np.append(end, work.launch_end[copies])
    links = np.append(np.where(frees, Dependency.ALLOCATOR, Dependency.SYNC), np.full(len(copies), Dependency.SYNC))
    waits = _waits(begins, ends, np.append(source, copies), work, links)
    return waits, union(explained[unknown], end[unknown])


def _full_queue(events: Events, host: HostTimeline, work: Work, steps: Steps) -> Waits:
    """A host that is far ahead of its device blocks inside its launches."""
    calls = np.flatnonzero((events.role == Role.LAUNCH) & host.on_lane)
    usual = int(median(events.end[calls] - events.start[calls]))
    calls = calls[events.end[calls] - events.start[calls] > max(4 * usual, usual + 20_000)]
    launched = work.launched & work.on_device
    backlog = np.searchsorted(np.sort(work.launch[launched]), events.start[calls])
    backlog -= np.searchsorted(np.sort(work.end[launched]), events.end[calls])
    calls = calls[backlog >= _FULL_QUEUE]
    begin, end = events.start[calls], events.end[calls] - usual
    # Every launch may block, so one dependency in each thirty-second of a step stands for the rest.
    last = changes((begin // max(int(steps.typical_ns) // 32, 1))[::-1])[::-1]
    source = np.where(last, _awaited(work, begin, end), -1)
    source[take(work.end, source, NEVER) < begin] = -1
    end = np.where(source >= 0, np.minimum(take(work.end, source, 0), end), end)
    return Waits(begin, end, source, np.full(len(begin), Dependency.ORDER))


def _unmarked_syncs(events: Events, host: HostTimeline, work: Work) -> Waits:
    """In a filtered trace, a sync is a quiet stretch that ends just after the device has run dry."""
    quiet = np.flatnonzero(~host.busy & (np.diff(host.bounds) > _WAKE_NS))
    quiet = quiet[take(events.role, host.row[quiet], Role.STEP) <= Role.ANNOTATION]
    begin, end = host.bounds[quiet], host.bounds[quiet + 1]
    syncs = union(*(side[events.has_role(Role.SYNC, Role.COPY_CALL)] for side in (events.start, events.end)))
    awaited = np.full(len(quiet), -1)
    for waited_for in (work.on_device & ~work.is_comm, work.on_device):  # a stream's sync leaves sends in flight
        device = np.flatnonzero(work.launched & waited_for)
        device = device[np.argsort(work.launch[device], kind="stable")]
        reach = np.maximum.accumulate(work.end[device])
        latest = np.maximum.accumulate(np.where(work.end[device] == reach, np.arange(len(device)), 0))
        source = take(device[latest], np.searchsorted(work.launch[device], begin, "right") - 1, -1)
        dry = take(work.end, source, NEVER)
        prompt = (dry <= end + _AHEAD_NS) & (end - dry < np.maximum(_WAKE_NS // 2, (dry - begin) // 20))
        awaited = np.where((dry - begin > _WAKE_NS) & prompt & (covering(*syncs, dry) < 0), source, awaited)
    return _waits(begin, end, awaited, work, Dependency.SYNC)


def _spins(events: Events, host: HostTimeline, work: Work, awaited: Ints) -> Waits:
    """An operator that launches a kernel and then polls for its result, as DeepEP's dispatch does.

    The host falls silent after a launch, and its next event begins as that kernel ends. Other streams may be busy
    all the while. `awaited` has the operations that are known to be waited for already.
    """
    device = np.flatnonzero(work.launched & work.on_device)
    device = device[np.argsort(work.launch[device], kind="stable")]
    next_launch = np.append(work.launch[device[1:]], -NEVER)[: len(device)]
    pending = np.minimum(work.end[device], next_launch) - work.launch_end[device] > _SHORTEST_SPIN_NS
    source = np.setdiff1d(device[pending], awaited)
    if not len(source):
        return _waits(source, source, source, work, Dependency.SYNC)

    rows = np.flatnonzero(host.on_lane & (events.role != Role.PYTHON))
    done = work.end[source]
    position = np.searchsorted(events.start[rows], done - OVERLAP_NS)
    before, resumed = rows[position - 1], np.append(events.start[rows], -NEVER)[position]
    is_open = events.end[before] > done - OVERLAP_NS
    silent_from = np.maximum(np.where(is_open, events.start[before], events.end[before]), work.launch_end[source])
    spins = (resumed <= done + OVERLAP_NS) & (done - silent_from > _SHORTEST_SPIN_NS)
    spins &= ~(is_open & (events.role[before] >= Role.RUNTIME))  # a driver call that blocks has its own rule
    spins &= ~np.append(host.in_activity, False)[covering(host.bounds[:-1], host.bounds[1:], (silent_from + done) // 2)]
    return _waits(silent_from[spins], resumed[spins], source[spins], work, Dependency.SYNC)


def _collective_waits(events: Events, host: HostTimeline, work: Work, steps: Steps) -> tuple[Waits, Ints]:
    watched_from = np.full(len(work), NEVER)
    found, returned = [], NEVER
    queued = np.flatnonzero(~work.on_device)
    for index in queued[np.argsort(work.end[queued], kind="stable")].tolist():
        on_caller = bool(host.on_lane[work.row[index]])
        if (stretch := _waiting_stretch(host, work, index, on_caller)) is not None:
            found.append((host.bounds[stretch], host.bounds[stretch + 1], index))
            if on_caller:  # the members of a batch are waited for one after another
                watched_from[index], returned = max(host.bounds[stretch], returned), work.end[index]
        elif work.step[index] >= 0 and work.end[index] < (closing := steps.end[work.step[index]] - 1):
            found.append((closing, closing, index))  # it ran in the background, but its step needs it
    begin, limit, source = np.array(found, np.int64).reshape(-1, 3).T
    return _waits(begin, limit, source, work, Dependency.ORDER), watched_from


def _waiting_stretch(host: HostTimeline, work: Work, index: int, on_caller: bool) -> int | None:
    """The stretch in which the host waited for one gloo collective, if it did."""
    launch, called, finish = int(work.launch[index]), int(work.launch_end[index]), int(work.end[index])
    first, last = np.searchsorted(host.bounds, [max(launch, finish - _SLICE_NS), finish - 1], "right") - 1
    last = min(last, len(host.row) - 1)
    if first < 0 or last < first:
        return None
    if on_caller:  # the annotation of a send or recv closes when `wait()` returns
        return int(last) if host.bounds[last] >= launch else None
    begin, end = host.bounds[first : last + 1], host.bounds[first + 1 : last + 2]
    waited = np.minimum(end, finish) - begin
    slack = np.where(host.may_block[first : last + 1], np.maximum(2_000_000, waited // 2), _WAKE_NS + waited // 10)
    straight_after_call = (begin <= called + 50_000) & host.may_block[first : last + 1]
    fits = (begin >= launch) & ~host.busy[first : last + 1] & (finish - end <= 4 * waited)
    fits &= straight_after_call | ((end - finish <= slack) & (waited > 100_000))
    return int(first + np.where(fits, waited, -1).argmax()) if fits.any() else None
