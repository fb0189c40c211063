"""Finds where the host was blocked, and on what.

A device sync is an event in the trace. A wait for a gloo collective is not, nor is a library's spinning on a flag that
a kernel sets. Each of those is a quiet stretch that ends when the awaited work does.

There are five kinds of wait, each with a function here: syncs and blocking copies, launches into a full queue, syncs
that a filtered trace left out, waits for gloo, and spins.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.dependencies import Dependency
from rankwise.analysis.rank.host import HostTimeline
from rankwise.analysis.rank.runs import last_of_each_run, previous_marked, sorted_by
from rankwise.analysis.rank.steps import Steps
from rankwise.analysis.rank.work import OVERLAP_NS, Work
from rankwise.core.arrays import NEVER, Ints, covering, median, stacked, take, union
from rankwise.traces.columns import DEVICE_ROLES, LAUNCH_ROLES, Activity, Events, Role, Trace
from rankwise.traces.vocabulary import copies_to_host

# The roles of the events within which the host may call a sync that a filtered trace left out.
_MAY_HIDE_A_SYNC = (Role.STEP, Role.OPERATOR, Role.WRAPPER, Role.ANNOTATION)
_DRIVER_OR_DEVICE = (Role.RUNTIME, Role.SYNC, *LAUNCH_ROLES, *DEVICE_ROLES)

# A blocked thread is back within this of the device's finishing. A longer sync waited for something unrecorded.
_WAKE_NS = 200_000

# A launch blocked if it took this many times as long as usual and this much longer, with this many operations pending.
_BLOCKED_LAUNCH_FACTOR = 4
_BLOCKED_LAUNCH_EXTRA_NS = 20_000
_FULL_QUEUE = 16
# Every launch may block, so a step has at most this many such dependencies, which stand for the rest.
_QUEUE_WAITS_PER_STEP = 32

_AHEAD_NS = 30_000  # the device's clock against the host's
# After an unmarked sync, the host is back within the longer of this time and the wait divided by this number.
_UNMARKED_WAKE_NS = _WAKE_NS // 2
_UNMARKED_WAKE_DIVISOR = 20

# A shorter silence inside an operator too often ends with a kernel by chance.
_SHORTEST_SPIN_NS = 1_000_000

# With more ranks than cores, gloo's worker and the thread it wakes were seen up to a 4 ms time slice apart.
_SLICE_NS = 5_000_000
# A stretch that begins within this of a collective's call, in code that may block, is the wait for it.
_STRAIGHT_AFTER_CALL_NS = 50_000
# Any other stretch must have waited this long, and must end soon after the collective.
_SHORTEST_GLOO_WAIT_NS = 100_000
# In code that may block, soon is the longer of this time and the wait divided by this number.
_BLOCKING_SLACK_NS = 2_000_000
_BLOCKING_SLACK_DIVISOR = 2
# Elsewhere it is `_WAKE_NS` plus the wait divided by this number.
_OTHER_SLACK_DIVISOR = 10
# A stretch may also end before the collective's event does, by up to this many times its wait.
_EARLY_END_FACTOR = 4


class Waits(NamedTuple):
    begin: Ints
    end: Ints
    source: Ints  # the queued operation waited for, or -1 to discount the time without adding a dependency
    link: Ints  # a `Dependency`


@dataclass(frozen=True)
class Blocking:
    waits: Waits  # sorted by end
    unknown: tuple[Ints, Ints]  # time in syncs that no recorded work explains
    watched_from: Ints  # by operation: for a send or recv that ends only when waited for, when that wait began


def find_blocking(trace: Trace, host: HostTimeline, work: Work, steps: Steps) -> Blocking:
    events = trace.events
    syncs, unknown = _syncs(trace, host, work)
    gloo_waits, watched_from = _gloo_waits(host, work, steps)
    waits = stacked(
        [
            syncs,
            _blocking_copies(events, host, work),
            _full_queue(events, host, work, steps),
            _unmarked_syncs(events, host, work),
            gloo_waits,
        ]
    )
    waits = stacked([waits, _spins(events, host, work, awaited=waits.source)])
    order = np.lexsort((waits.begin, waits.end))
    return Blocking(Waits(*(column[order] for column in waits)), unknown, watched_from)


def _waits_for(work: Work, source: Ints, *, begin: Ints, limit: Ints, link: Ints | Dependency) -> Waits:
    """Waits that end with their source, and no later than their limit. Those with no source are left out."""
    end = np.clip(take(work.end, source, NEVER), begin, limit)
    keep = source >= 0
    links = np.broadcast_to(np.asarray(link, np.int64), keep.shape)
    return Waits(begin[keep], end[keep], source[keep], links[keep])


def _awaited(work: Work, begin: Ints, end: Ints) -> Ints:
    """The device operation that each call most likely waited for, even if it was over before the call began."""
    if not len(work.by_end):
        return np.full(len(begin), -1)
    near = work.ending_near(end)  # a row of candidates for each call
    valid = (work.launch[near] <= begin[:, None]) & (work.start[near] < end[:, None])
    valid &= ~work.is_comm[near] | (work.end[near] > begin[:, None])  # a collective must still have been running
    return work.closest(end, near, valid)


def _syncs(trace: Trace, host: HostTimeline, work: Work) -> tuple[Waits, tuple[Ints, Ints]]:
    """The waits in sync calls, and the time in those calls that no recorded work explains."""
    events = trace.events
    has_device = bool(len(work.by_end))
    calls = np.flatnonzero((events.role == Role.SYNC) & host.on_lane & has_device)
    begin, end = events.start[calls], events.end[calls]
    source = _awaited(work, begin, end)
    explained_until = np.maximum(begin, take(work.end, source, NEVER))
    # Freeing memory first waits for the device. What it takes beyond that is the allocator's own time.
    frees = np.array([activity is Activity.ALLOCATOR for activity in trace.activities], bool)[events.name[calls]]
    unknown = (end - explained_until > _WAKE_NS) & ~frees
    link = np.where(frees, Dependency.ALLOCATOR, Dependency.SYNC)
    return _waits_for(work, source, begin=begin, limit=end, link=link), union(explained_until[unknown], end[unknown])


def _blocking_copies(events: Events, host: HostTimeline, work: Work) -> Waits:
    """A copy to or from pageable memory returns only when it is done, whatever its name says."""
    copies = np.flatnonzero((work.role == Role.MEMORY) & work.launched & (work.start < work.launch_end))
    call = events.launch[work.row[copies]]
    to_host = np.array([copies_to_host(events.names[name]) for name in events.name[work.row[copies]].tolist()], bool)
    done_on_return = work.end[copies] <= work.launch_end[copies]
    began_late = work.start[copies] - work.launch[copies] > _WAKE_NS
    blocked = (to_host & done_on_return) | began_late
    copies = copies[(events.role[call] == Role.COPY_CALL) & host.on_lane[call] & blocked]
    return _waits_for(work, copies, begin=work.launch[copies], limit=work.launch_end[copies], link=Dependency.SYNC)


def _full_queue(events: Events, host: HostTimeline, work: Work, steps: Steps) -> Waits:
    """A host that is far ahead of its device blocks inside its launches."""
    calls = np.flatnonzero((events.role == Role.LAUNCH) & host.on_lane)
    length = events.end[calls] - events.start[calls]
    usual_ns = int(median(length))
    calls = calls[length > max(_BLOCKED_LAUNCH_FACTOR * usual_ns, usual_ns + _BLOCKED_LAUNCH_EXTRA_NS)]

    launched = work.launched & work.on_device
    launched_before = np.searchsorted(np.sort(work.launch[launched]), events.start[calls])
    finished_on_return = np.searchsorted(np.sort(work.end[launched]), events.end[calls])
    calls = calls[launched_before - finished_on_return >= _FULL_QUEUE]

    begin, end = events.start[calls], events.end[calls] - usual_ns
    period_ns = max(int(steps.typical_ns) // _QUEUE_WAITS_PER_STEP, 1)
    source = np.where(last_of_each_run(begin // period_ns), _awaited(work, begin, end), -1)
    source[take(work.end, source, NEVER) < begin] = -1
    end = np.where(source >= 0, np.minimum(take(work.end, source, 0), end), end)
    return Waits(begin, end, source, np.full(len(begin), Dependency.ORDER))


def _unmarked_syncs(events: Events, host: HostTimeline, work: Work) -> Waits:
    """In a filtered trace, a sync is a quiet stretch that ends just after the device has run dry."""
    quiet = np.flatnonzero(~host.busy & (np.diff(host.bounds) > _WAKE_NS))
    quiet = quiet[np.isin(take(events.role, host.row[quiet], Role.STEP), _MAY_HIDE_A_SYNC)]
    begin, end = host.bounds[quiet], host.bounds[quiet + 1]
    is_marked = events.has_role(Role.SYNC, Role.COPY_CALL)
    marked_syncs = union(events.start[is_marked], events.end[is_marked])
    awaited = np.full(len(quiet), -1)
    for waited_for in (work.on_device & ~work.is_comm, work.on_device):  # a stream's sync leaves sends in flight
        source = _last_to_end(work, np.flatnonzero(work.launched & waited_for), launched_by=begin)
        dry_at = take(work.end, source, NEVER)
        waited_ns = dry_at - begin
        wake_ns = np.maximum(_UNMARKED_WAKE_NS, waited_ns // _UNMARKED_WAKE_DIVISOR)
        woke_promptly = (dry_at <= end + _AHEAD_NS) & (end - dry_at < wake_ns)
        unmarked = covering(*marked_syncs, dry_at) < 0
        awaited = np.where((waited_ns > _WAKE_NS) & woke_promptly & unmarked, source, awaited)
    return _waits_for(work, awaited, begin=begin, limit=end, link=Dependency.SYNC)


def _last_to_end(work: Work, operations: Ints, launched_by: Ints) -> Ints:
    """For each time, which of the operations that had been launched by then ends last, or -1."""
    operations = sorted_by(operations, work.launch)
    end = work.end[operations]
    last_so_far = operations[previous_marked(end == np.maximum.accumulate(end))]
    return take(last_so_far, np.searchsorted(work.launch[operations], launched_by, "right") - 1, -1)


def _spins(events: Events, host: HostTimeline, work: Work, awaited: Ints) -> Waits:
    """An operator that launches a kernel and then polls for its result, as DeepEP's dispatch does.

    The host falls silent after a launch, and its next event begins as that kernel ends. Other streams may be busy
    all the while. `awaited` has the operations that are known to be waited for already.
    """
    device = sorted_by(np.flatnonzero(work.launched & work.on_device), work.launch)
    next_launch = np.append(work.launch[device], -NEVER)[1:]
    pending_ns = np.minimum(work.end[device], next_launch) - work.launch_end[device]
    source = np.setdiff1d(device[pending_ns > _SHORTEST_SPIN_NS], awaited)
    if not len(source):
        return Waits(*np.zeros((len(Waits._fields), 0), np.int64))

    # The host's events on either side of each kernel's end.
    rows = np.flatnonzero(host.on_lane & (events.role != Role.PYTHON))
    done = work.end[source]
    position = np.searchsorted(events.start[rows], done - OVERLAP_NS)
    before = rows[position - 1]
    resumed = np.append(events.start[rows], -NEVER)[position]
    is_open = events.end[before] > done - OVERLAP_NS
    silent_from = np.maximum(np.where(is_open, events.start[before], events.end[before]), work.launch_end[source])

    spins = (resumed <= done + OVERLAP_NS) & (done - silent_from > _SHORTEST_SPIN_NS)
    spins &= ~(is_open & np.isin(events.role[before], _DRIVER_OR_DEVICE))  # a driver call that blocks has its own rule
    spins &= ~np.append(host.in_activity, False)[host.stretch_at((silent_from + done) // 2)]
    return _waits_for(work, source[spins], begin=silent_from[spins], limit=resumed[spins], link=Dependency.SYNC)


def _gloo_waits(host: HostTimeline, work: Work, steps: Steps) -> tuple[Waits, Ints]:
    """The waits for gloo's collectives, and `Blocking.watched_from`."""
    watched_from = np.full(len(work), NEVER)
    found = []
    previous_return = NEVER
    for part in sorted_by(np.flatnonzero(~work.on_device), work.end).tolist():
        on_caller = bool(host.on_lane[work.row[part]])
        stretch = _waiting_stretch(host, work, part, on_caller=on_caller)
        if stretch is not None:
            found.append((host.bounds[stretch], host.bounds[stretch + 1], part))
            if on_caller:  # the members of a batch are waited for one after another
                watched_from[part] = max(host.bounds[stretch], previous_return)
                previous_return = work.end[part]
        elif work.step[part] >= 0:
            last_moment = steps.end[work.step[part]] - 1
            if work.end[part] < last_moment:  # it ran in the background, but its step needs it
                found.append((last_moment, last_moment, part))
    begin, limit, source = np.array(found, np.int64).reshape(-1, 3).T
    return _waits_for(work, source, begin=begin, limit=limit, link=Dependency.ORDER), watched_from


def _waiting_stretch(host: HostTimeline, work: Work, part: int, *, on_caller: bool) -> int | None:
    """The stretch in which the host waited for one gloo collective, if it did."""
    launch, call_end, finish = int(work.launch[part]), int(work.launch_end[part]), int(work.end[part])
    first, last = np.searchsorted(host.bounds, [max(launch, finish - _SLICE_NS), finish - 1], "right") - 1
    last = min(last, len(host.row) - 1)
    if first < 0 or last < first:
        return None
    if on_caller:  # the annotation of a send or recv closes when `wait()` returns
        return int(last) if host.bounds[last] >= launch else None

    candidates = slice(first, last + 1)
    begin, end = host.bounds[:-1][candidates], host.bounds[1:][candidates]
    may_block = host.may_block[candidates]
    waited = np.minimum(end, finish) - begin
    slack = np.where(
        may_block,
        np.maximum(_BLOCKING_SLACK_NS, waited // _BLOCKING_SLACK_DIVISOR),
        _WAKE_NS + waited // _OTHER_SLACK_DIVISOR,
    )
    possible = (begin >= launch) & ~host.busy[candidates] & (finish - end <= _EARLY_END_FACTOR * waited)
    straight_after_call = may_block & (begin <= call_end + _STRAIGHT_AFTER_CALL_NS)
    ends_with_it = (end - finish <= slack) & (waited > _SHORTEST_GLOO_WAIT_NS)
    fits = possible & (straight_after_call | ends_with_it)
    if not fits.any():
        return None
    return int(first + np.where(fits, waited, -1).argmax())  # the longest
