"""Works out which rank a timeout is due to, from what all the ranks said of it, and from which of them said nothing."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from rankwise.core.collectives import POINT_TO_POINT, SYNCHRONISING, UNEVEN, Kind, kind_of
from rankwise.core.confidence import Confidence
from rankwise.core.text import capitalised, count, numbered
from rankwise.failures.logs.matches import Log, MatchedLine, number_in, rank_in_path
from rankwise.failures.logs.rules import Retry, Rule

# A launcher kills some ranks before their own timeouts fall due, so silence tells only where it is the exception.
_MOST_SILENT_SHARE = 0.25
_MOST_CALLS_BEHIND = 2  # numbers that lie further apart may be those of two groups
_CLOSED = re.compile(rb"Sending process (\d+) closing signal")

_READ_ITS_LOG = (
    "Read the end of that rank's own log. If it was still at work, as in loading, saving or tokenising, move that "
    "work out of the job or raise the timeout. rankwise record --collectives-only and rankwise hang show where it was."
)
_MISSED_BARRIER = Rule("monitored_barrier", "", "communication", advice=_READ_ITS_LOG)
_SILENT = Rule("silent_rank", "", "communication", advice=_READ_ITS_LOG)
_DIFFERS = Rule(
    "collective_differs",
    "",
    "communication",
    retry=Retry.UNLIKELY,
    advice="Every rank must make the same calls, with the same sizes. Look for a branch on the rank or on its data, "
    "such as a last batch or an unused parameter. A longer timeout will not help.",
)
_BEHIND = Rule(
    "rank_behind",
    "",
    "communication",
    advice="Suspect that rank's device or its link. Look for an Xid in its host's dmesg, and run rankwise doctor.",
)


class Inference(NamedTuple):
    rule: Rule
    culprits: list[int]  # empty where the ranks disagree and no side is the larger
    evidence: MatchedLine
    verdict: str
    confidence: Confidence


class _Timeout(NamedTuple):
    line: MatchedLine
    seq: int
    kind: Kind
    sizes: tuple[int | None, int | None]  # of the input and the output, where the ranks must agree on them

    def __str__(self) -> str:
        name = self.line.match.captures["kind"]
        return name if self.sizes[0] is None else f"{name} of {count(self.sizes[0], 'element')}"


def infer(logs: list[Log], lines: list[MatchedLine]) -> Inference | None:
    if barrier := next((line for line in lines if line.rule.name == "monitored_barrier"), None):
        ranks = sorted({int(rank) for rank in re.findall(r"\d{1,7}", barrier.match.captures.get("ranks", ""))})
        verdict = f"{capitalised(numbered('rank', ranks))} failed to pass a monitored barrier, where the others waited."
        return Inference(_MISSED_BARRIER, ranks, barrier, verdict, Confidence.HIGH) if ranks else None
    if not (timeouts := _timeouts(lines)):
        return None
    numbers = [timeout.seq for timeout in timeouts.values()]
    if max(numbers) - min(numbers) > _MOST_CALLS_BEHIND:
        return _differing(timeouts)
    return _differing(timeouts) or _behind(timeouts) or _silent(timeouts, logs, lines)


def first_collective_failed_for_all(lines: list[MatchedLine]) -> bool:
    timeouts = _timeouts(lines)
    return len(timeouts) == max(timeouts, default=0) + 1 > 1 and all(found.seq == 1 for found in timeouts.values())


def _timeouts(lines: list[MatchedLine]) -> dict[int, _Timeout]:
    """Each rank's first. Empty unless they can all be of one group, in which the ranks have their global numbers."""
    if len({line.match.captures.get("group") for line in lines if line.rule.name == "timeout_status"}) > 1:
        return {}
    timeouts: dict[int, _Timeout] = {}
    for line in lines:
        captures, rank = line.match.captures, line.match.rank
        if line.rule.name != "collective_timeout" or rank is None or (seq := number_in(captures, "seq")) is None:
            continue
        kind = kind_of(captures["kind"])
        if number_in(captures, "member") not in (rank, None) or kind in (*POINT_TO_POINT, Kind.UNKNOWN):
            return {}
        sizes = (None, None) if kind in UNEVEN else (number_in(captures, "numel_in"), number_in(captures, "numel_out"))
        found = _Timeout(line, seq, kind, sizes)
        if timeouts.setdefault(rank, found)[1:] != found[1:]:
            return {}
    return timeouts


def _differing(timeouts: dict[int, _Timeout]) -> Inference | None:
    by_seq: dict[int, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, timeout in sorted(timeouts.items()):
        by_seq[timeout.seq][timeout.kind, timeout.sizes].append(rank)
    seq = min((seq for seq, sides in by_seq.items() if len(sides) > 1), default=None)
    if seq is None:
        return None
    usual, *rest = sorted(by_seq[seq].values(), key=len, reverse=True)
    odd = timeouts[rest[0][0]]
    verdict = (
        f"{capitalised(numbered('rank', rest[0]))} called {odd} as collective {seq}, where {numbered('rank', usual)} "
        f"called {timeouts[usual[0]]}."
    )
    if len(usual) == len(rest[0]):
        return Inference(_DIFFERS, [], odd.line, f"{verdict} The logs cannot tell which is wrong.", Confidence.MEDIUM)
    return Inference(_DIFFERS, sorted(rank for side in rest for rank in side), odd.line, verdict, Confidence.HIGH)


def _behind(timeouts: dict[int, _Timeout]) -> Inference | None:
    """No rank can finish an all-reduce before all have done their part. A broadcast's first ranks can."""
    seq = min(timeout.seq for timeout in timeouts.values())
    behind = sorted(rank for rank, timeout in timeouts.items() if timeout.seq == seq)
    first = timeouts[behind[0]]
    if 2 * len(behind) >= len(timeouts) or first.kind not in SYNCHRONISING:
        return None
    verdict = (
        f"{capitalised(numbered('rank', behind))} never finished collective {seq}, which "
        f"{numbered('rank', timeouts.keys() - set(behind))} had got past."
    )
    return Inference(_BEHIND, behind, first.line, verdict, Confidence.MEDIUM)


def _silent(timeouts: dict[int, _Timeout], logs: list[Log], lines: list[MatchedLine]) -> Inference | None:
    first = min(timeouts.values(), key=lambda timeout: timeout.seq)
    arrived, idle = set(timeouts), set()
    for line in lines:
        if line.rule.name == "told_of_timeout" and line.match.rank is not None:
            enqueued, completed = (number_in(line.match.captures, key) or 0 for key in ("enqueued", "completed"))
            if completed < first.seq <= enqueued:
                arrived.add(line.match.rank)
            elif completed == enqueued == first.seq - 1:
                idle.add(line.match.rank)
    where = f"collective {first.seq} ({first}), where {numbered('rank', arrived)} waited until the timeout"
    if (idle := idle - arrived) and len(idle) <= len(arrived):
        verdict = f"{capitalised(numbered('rank', idle))} never called {where}."
        return Inference(_SILENT, sorted(idle), first.line, verdict, Confidence.HIGH)
    told_size = _told_world_size(logs, lines)
    world_size = max(told_size, max(arrived) + 1)
    if world_size > 2 * len(arrived) or (len(arrived) == 1 and not told_size):
        return None
    silent = sorted(set(range(world_size)) - arrived)
    if not silent or len(silent) > max(_MOST_SILENT_SHARE * world_size, 1):
        return None
    verdict = (
        f"{capitalised(numbered('rank', silent))} never reported the timeout, and so most likely never reached {where}."
    )
    is_gap = len(silent) > 1 and silent[-1] - silent[0] == len(silent) - 1
    if is_gap:
        verdict += " If one host's log is not among these, add it."
    return Inference(_SILENT, silent, first.line, verdict, Confidence.LOW if is_gap else Confidence.MEDIUM)


def _told_world_size(logs: list[Log], lines: list[MatchedLine]) -> int:
    """At least this many ranks are known to have existed."""
    ranks: Iterable[int | None] = (*(line.match.rank for line in lines), *(rank_in_path(log.name) for log in logs))
    named = max((rank + 1 for rank in ranks if rank is not None), default=0)
    # When one rank fails, torchrun names each other process that it stops.
    stopped = [len(set(_CLOSED.findall(line.hit.before))) for line in lines if line.rule.name == "rank_failed"]
    told = max(max(stopped, default=-1) + 1, *(log.scan.opening.world_size for log in logs))
    return max(told, named) if told > 1 or len({line.match.rank for line in lines} - {None}) > 1 else 0
