"""Chooses, among the matched lines of all logs, the one that explains the rest."""

import re
from collections import defaultdict
from typing import NamedTuple

from rankwise.core.confidence import Confidence
from rankwise.failures.logs.results import SCHEMA, Echo, LogFailure, Match
from rankwise.failures.logs.rules import Retry, RuleRole, RuleSet
from rankwise.failures.logs.scan import Hit, Scan, last_lines

_ONE_FAILURE_LINES = 150  # from one rank's exception to the next's, with a long traceback between
_ONE_FAILURE_S = 86_400  # logs may be in different time zones
_DAYS_IN_MONTH = (31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
_MOST_CONTEXT, _MOST_OTHERS = 6, 10
_RANK_IN_PATH = re.compile(r"(?<![a-z])(?<!local_)rank[-_ =]?(\d{1,7})", re.IGNORECASE)
_LOCAL_RANK_IN_PATH = re.compile(r"attempt_\d+[/\\](\d{1,4})[/\\]")  # torchrun --log-dir
_NO_MATCH = {0: "There is no line to explain: the input is empty.", 1: "No rule matches the only line."}
_NO_CAUSE = {
    RuleRole.SYMPTOM: "These logs show only what followed from a failure elsewhere",
    RuleRole.SUMMARY: "These logs say that the run failed, but not why",
}


class _MatchedLine(NamedTuple):
    hit: Hit
    match: Match


def first_cause(scans: dict[str, Scan], rules: RuleSet, warnings: list[str]) -> LogFailure:
    found = [each for name, scan in scans.items() for each in _with_ranks(name, scan, rules)]
    lines = sum(scan.lines for scan in scans.values())
    if not found:
        ending = last_lines(next(reversed(scans.values())).ending, _MOST_CONTEXT)
        context = tuple(parts.message.decode(errors="replace") for parts in ending)
        verdict = _NO_MATCH.get(lines, f"No rule matches any of the {lines:,} lines.")
        advice = "If the run did fail, the cause may be in another rank's log or in dmesg. --rules adds your own."
        return LogFailure(
            SCHEMA, verdict, None, Confidence.LOW, Retry.UNKNOWN, advice, (), context, (), lines, tuple(warnings)
        )
    role = min((each.match.role for each in found), key=list(RuleRole).index)
    rivals = [each for each in found if each.match.role is role]
    hit, match = _choose(rivals, rules)
    rule = rules.rules[hit.rule]
    by_rule: dict[int, list[Match]] = defaultdict(list)
    for each in found:
        by_rule[each.hit.rule].append(each.match)
    ranks = {
        index: tuple(sorted({each.rank for each in own if each.rank is not None})) for index, own in by_rule.items()
    }
    order = sorted(
        by_rule.keys() - {hit.rule}, key=lambda index: (list(RuleRole).index(rules.rules[index].role), index)
    )
    others = [each for each in rivals if each.match.category != match.category]
    contested = any(each.match.rank is not None or not rules.rules[each.hit.rule].last for each in others)
    confidence = Confidence.MEDIUM if contested or rule.last else Confidence.HIGH
    who = f"rank {match.rank}" if match.rank is not None else f"local rank {match.local_rank}"
    on = "" if match.rank is None and match.local_rank is None else f" on {who}"
    return LogFailure(
        schema=SCHEMA,
        verdict=f"{_NO_CAUSE.get(role, 'The first cause')}{on if role is RuleRole.CAUSE else ''}: {match.line[:400]}",
        cause=match,
        confidence=confidence if role is RuleRole.CAUSE else Confidence.LOW,
        retry=rule.outlook,
        advice=rule.advice,
        ranks=ranks[hit.rule],
        context=_context(hit),
        others=tuple(Echo(by_rule[index][0], ranks[index]) for index in order[:_MOST_OTHERS]),
        lines=lines,
        warnings=tuple(warnings),
    )


def _with_ranks(name: str, scan: Scan, rules: RuleSet) -> list[_MatchedLine]:
    captured = [rules.captures(hit.rule, hit.parts.message) for hit in scan.hits]
    numbers = [[_number(captures.get(key)) for key in ("rank", "local_rank")] for captures in captured]
    # torchrun's summary gives both numbers of each rank that failed. Several hosts' summaries may disagree.
    global_ranks: dict[int, set[int]] = defaultdict(set)
    for rank, local in numbers:
        if rank is not None and local is not None:
            global_ranks[local].add(rank)
    in_path, local_in_path = (
        [*map(int, pattern.findall(name)), None][-2:][0] for pattern in (_RANK_IN_PATH, _LOCAL_RANK_IN_PATH)
    )
    found = []
    for hit, captures, (rank, local) in zip(scan.hits, captured, numbers, strict=True):
        if rank is None and local is None:  # else the line is about another process than the one that wrote it
            rank, local = _first(hit.parts.rank, in_path), _first(hit.parts.local_rank, local_in_path)
        if rank is None and local is not None and len(global_ranks[local]) == 1:
            (rank,) = global_ranks[local]
        rule, line = rules.rules[hit.rule], hit.parts.message.decode(errors="replace")
        local = local if rank is None else None
        found.append(
            _MatchedLine(
                hit, Match(rule.name, rule.category, rule.role, name, hit.line_number, line, rank, local, captures)
            )
        )
    return found


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) < 10 else None


def _first(*values: int | None) -> int | None:
    return next((value for value in values if value is not None), None)


def _choose(rivals: list[_MatchedLine], rules: RuleSet) -> _MatchedLine:
    """The earliest rule decides, unless another rank had failed before the line that it matched."""
    if any(each.match.rank is not None for each in rivals):  # programs print these as they start, and go on
        rivals = [
            each
            for each in rivals
            if each.match.rank is not None
            or not (each.match.category == "environment" or rules.rules[each.hit.rule].last)
        ]
    rivals = _not_survived(rivals, rules)
    index = min(each.hit.rule for each in rivals)
    own = [each for each in rivals if each.hit.rule == index]
    if rules.rules[index].last:
        own = _fatal(own)
    best = own[0]
    ranked = [each for each in _fatal(rivals) if each.match.rank is not None] if best.match.rank is not None else []
    for each in [*own, *(other for other in ranked if other.match.rank != best.match.rank)]:
        if _precedes(each, best):
            best = each
    return best


def _not_survived(rivals: list[_MatchedLine], rules: RuleSet) -> list[_MatchedLine]:
    """Without the errors that lie so far before another that the job must have gone on in between."""
    own = [each for each in rivals if each.match.category != "communication"]  # those may come a long timeout later
    final_lines: dict[str, int] = {}
    for each in sorted(own, key=lambda each: -each.hit.line_number):
        if final_lines.get(each.match.file, 0) - each.hit.line_number <= _ONE_FAILURE_LINES:
            final_lines[each.match.file] = each.hit.line_number
    latest_s = max((_seconds(each) or 0 for each in own), default=0)

    def survived(each: _MatchedLine) -> bool:
        early = rules.rules[each.hit.rule].last and each.hit.line_number < final_lines.get(each.match.file, 0)
        return early or latest_s - (_seconds(each) or latest_s) > _ONE_FAILURE_S

    return [each for each in rivals if not survived(each)] or rivals


def _seconds(found: _MatchedLine) -> float | None:
    month, day, second = found.hit.parts.time or (0, 0, 0)
    return (sum(_DAYS_IN_MONTH[: month - 1]) + day) * 86_400 + second if month else None


def _fatal(found: list[_MatchedLine]) -> list[_MatchedLine]:
    """Each rule's last line for each rank in each file."""
    return list(
        {(each.match.file, each.match.rank, each.match.local_rank, each.hit.rule): each for each in found}.values()
    )


def _precedes(one: _MatchedLine, other: _MatchedLine) -> bool:
    if one.match.file == other.match.file:
        return one.hit.line_number < other.hit.line_number
    times = one.hit.parts.time, other.hit.parts.time
    return times[0] is not None and times[1] is not None and times[0] < times[1]


def _context(hit: Hit) -> tuple[str, ...]:
    own = [parts for parts in last_lines(hit.before) if parts[1:3] == hit.parts[1:3] and parts.message.strip(b"^~ ")]
    return tuple(parts.message.decode(errors="replace") for parts in own[-_MOST_CONTEXT:])
