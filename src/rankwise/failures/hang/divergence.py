"""Finds where a rank left the common path, from the places in the code that its collectives came from.

A collective pairs up with the other members' next one, wherever that was called. So an extra barrier on one rank
finishes, and the job hangs only later, at a call that looks innocent. The sign of it is a shift: from some call on, one
rank's places are those of the others, a call or a few later. For example, with rank 0's extra call in `save`:

    rank 0:  train  train  save      finalize (stuck)
    others:  train  train  finalize

Places alone prove nothing, since healthy jobs also meet from different branches, as when one rank downloads first.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from rankwise.core.confidence import Confidence
from rankwise.core.stacks import Stack, own_frames, short_frame
from rankwise.failures.hang.state import GroupId, RecordedCall
from rankwise.failures.hang.waits import StuckJob, Wait

_SITE_FRAMES = 8
_MOST_SHIFT = 8  # calls


class Divergence(NamedTuple):
    """The first call that some ranks made from another place than the rest."""

    ranks: list[int]
    others: list[int]
    own: RecordedCall
    usual: RecordedCall
    extra_calls: int  # negative where the ranks skipped calls, and 0 where that is not known
    confidence: Confidence


class _Parting(NamedTuple):
    position: int
    shifts: tuple[int, ...]  # all that fit. In a loop, one extra call may look like several skipped ones


@lru_cache(maxsize=4096)
def site_of(stack: Stack) -> Stack:
    """What calls from one place share, on any host. It is empty where the place is not known."""
    return tuple(short_frame(frame) for frame in own_frames(stack)[:_SITE_FRAMES])


def divergences(job: StuckJob) -> Iterator[tuple[Wait, Divergence]]:
    """At most one for each group, with the group's first wait, which it explains."""
    first_waits: dict[GroupId, Wait] = {}
    for wait in sorted(job.waits, key=lambda wait: wait.call.seq):
        if not wait.call.is_message:
            first_waits.setdefault(wait.group, wait)
    for wait in first_waits.values():
        if found := _divergence(job, wait):
            yield wait, found


def _divergence(job: StuckJob, wait: Wait) -> Divergence | None:
    paths, common = _paths(job, wait)
    ranks_by_path: dict[tuple[Stack, ...], list[int]] = defaultdict(list)
    for rank, path in paths.items():
        ranks_by_path[tuple(site_of(call.stack) for call in path[:common])].append(rank)
    if len(ranks_by_path) < 2:
        return None

    def longest(ranks: list[int]) -> list[RecordedCall]:
        return max((paths[rank] for rank in ranks), key=len)

    largest, *rest = sorted(ranks_by_path.values(), key=len, reverse=True)
    usual = longest(largest)
    parted: dict[_Parting, list[int]] = defaultdict(list)
    for ranks in rest:
        if parting := _shifted(longest(ranks), usual, common) or _first_time_apart(longest(ranks), usual, common):
            parted[parting] += ranks
    if not parted:
        return None
    parting = min(parted)
    ranks, others = sorted(parted[parting]), sorted(paths.keys() - {*parted[parting]})
    own = longest(ranks)
    if own[parting.position].signature != usual[parting.position].signature:
        return None  # a plainer mismatch
    found = Divergence(
        ranks,
        others,
        own[parting.position],
        usual[parting.position],
        extra_calls=_extra_calls(parting, lead=len(own) - len(usual)),
        confidence=Confidence.HIGH if parting.shifts else Confidence.MEDIUM if parting.position else Confidence.LOW,
    )
    if len(ranks) >= len(others):
        found = _without_majority(found, earlier=usual[: parting.position])
    return found if _explains(found, wait) else None


def _extra_calls(parting: _Parting, lead: int) -> int:
    """In a loop both directions may fit. Then `lead` tells, which is how many more calls the ranks have made."""
    if len({shift > 0 for shift in parting.shifts}) == 1:
        return parting.shifts[0]
    return next((shift for shift in parting.shifts if shift * lead > 0), 0)


def _paths(job: StuckJob, wait: Wait) -> tuple[dict[int, list[RecordedCall]], int]:
    """The members' calls from the first that all have on record, and how many of those all have made, to the wait."""
    by_seq = {rank: calls for rank in wait.group.members if (calls := job.collectives_in(rank, wait.group))}
    if not any(call.stack for calls in by_seq.values() for call in calls.values()):
        return {}, 0
    paths: dict[int, list[RecordedCall]] = {}
    first = max(_start_of_last_run(calls) for calls in by_seq.values())
    for rank, calls in by_seq.items():
        paths[rank] = [calls[seq] for seq in range(first, max(calls) + 1)]
    return paths, max(min(wait.call.seq - first + 1, *map(len, paths.values())), 0)


def _start_of_last_run(calls: dict[int, RecordedCall]) -> int:
    """A record may have gaps."""
    seq = max(calls)
    while seq - 1 in calls:
        seq -= 1
    return seq


def _are_apart(one: RecordedCall, other: RecordedCall) -> bool:
    sites = site_of(one.stack), site_of(other.stack)
    return all(sites) and sites[0] != sites[1]


def _shifted(own: list[RecordedCall], usual: list[RecordedCall], common: int) -> _Parting | None:
    """The first call from which on one path is the other, moved by a few calls."""
    made_together: set[Stack] = set()
    sizes = range(1, _MOST_SHIFT + 1)
    for position in range(common):
        site = site_of(usual[position].stack)
        if not _are_apart(own[position], usual[position]):
            made_together.add(site)
            continue
        extra = [size for size in sizes if _go_together(own, position + size, usual, position)]
        skipped = [-size for size in sizes if _go_together(own, position, usual, position + size)]
        if extra and skipped and site not in made_together:
            return None  # they go round a loop in turns, and always have
        if extra or skipped:
            return _Parting(position, (*extra, *skipped))
    return None


def _go_together(one: list[RecordedCall], one_at: int, other: list[RecordedCall], other_at: int) -> bool:
    if one_at >= len(one) or other_at >= len(other) or site_of(one[one_at].stack) != site_of(other[other_at].stack):
        return False
    pairs = zip(one[one_at:], other[other_at:], strict=False)
    return not any(_are_apart(*pair) or pair[0].signature.kind is not pair[1].signature.kind for pair in pairs)


def _first_time_apart(own: list[RecordedCall], usual: list[RecordedCall], common: int) -> _Parting | None:
    """Where the latest calls came from different places, unless the job does that again and again."""
    position = common
    while position and _are_apart(own[position - 1], usual[position - 1]):
        position -= 1
    if position == common or (position == 0 and common > 1):
        return None
    sites = [(site_of(own[at].stack), site_of(usual[at].stack)) for at in range(position + 1)]
    earlier = [pair for pair in sites[:-1] if all(pair)]
    is_mostly_apart = 2 * sum(one != other for one, other in earlier) > len(earlier)
    # Ranks that were started in different ways, as a server's driver and its workers are, differ in outer frames.
    may_be_one_place = not earlier and sites[-1][0][0] == sites[-1][1][0]
    later = [(site_of(own[at].stack), site_of(usual[at].stack)) for at in range(position + 1, common)]
    return None if sites[-1] in earlier + later or is_mostly_apart or may_be_one_place else _Parting(position, ())


def _without_majority(found: Divergence, earlier: list[RecordedCall]) -> Divergence:
    """One side's extra call is the other's skipped one. It was skipped if both used to make it."""
    swapped = Divergence(found.others, found.ranks, found.usual, found.own, -found.extra_calls, found.confidence)
    familiar = {site_of(call.stack) for call in earlier}
    if found.extra_calls:
        caller, skipper = (found, swapped) if found.extra_calls > 0 else (swapped, found)
        blamed = skipper if site_of(caller.own.stack) in familiar else caller
        return blamed._replace(confidence=Confidence.MEDIUM)
    strayed = [side for side in (found, swapped) if site_of(side.own.stack) not in familiar]
    if len(strayed) == 1:
        return strayed[0]._replace(confidence=Confidence.MEDIUM)
    return found._replace(confidence=Confidence.LOW)


def _explains(found: Divergence, wait: Wait) -> bool:
    """Ranks that are missing from the wait must be so because the paths parted, and not for a reason of their own."""
    if not wait.absent:
        return True
    is_left_waiting = {*wait.stuck} <= {*found.ranks}
    if found.extra_calls:
        return is_left_waiting if found.extra_calls > 0 else {*wait.absent} <= {*found.ranks}
    # Ranks that take turns, as to fill a cache, meet from two branches of one function.
    in_other_functions = _functions(found.own) != _functions(found.usual)
    return is_left_waiting and in_other_functions and len(found.ranks) < len(found.others)


def _functions(call: RecordedCall) -> list[str]:
    return [frame.rpartition(" in ")[2] for frame in site_of(call.stack)]
