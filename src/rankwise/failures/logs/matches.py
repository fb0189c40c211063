"""A log's matched lines, each with its rule and the rank that it is about."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from rankwise.failures.logs.results import Match
from rankwise.failures.logs.rules import Rule, RuleRole, RuleSet
from rankwise.failures.logs.scan import EXCEPTION, Hit, Scan, last_lines

_DAYS_IN_MONTH = (31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
_LONGEST_TRACEBACK = 100  # lines
_IS_ROUTINE = re.compile(rb"\b(?:INFO|DEBUG)\b")  # a program logs at these levels what it has dealt with
_RANK_IN_PATH = re.compile(r"(?<![a-z])(?<!local_)rank[-_ =]?(\d{1,7})", re.IGNORECASE)
_LOCAL_RANK_IN_PATH = re.compile(r"attempt_\d+[/\\](\d{1,4})[/\\]")  # torchrun --log-dir


class MatchedLine(NamedTuple):
    hit: Hit
    rule: Rule
    match: Match

    @property
    def time_s(self) -> float | None:
        """Since the start of its year."""
        month, day, second = self.hit.parts.time or (0, 0, 0)
        return (sum(_DAYS_IN_MONTH[: month - 1]) + day) * 86_400 + second if month else None

    def in_role(self, role: RuleRole) -> "MatchedLine":
        return self._replace(match=replace(self.match, role=role))


class Log(NamedTuple):
    name: str
    scan: Scan
    lines: list[MatchedLine]


def matched_log(name: str, scan: Scan, rules: RuleSet) -> Log:
    captured = [rules.captures(hit.rule, hit.parts.message) for hit in scan.hits]
    numbers = [[number_in(captures, key) for key in ("rank", "local_rank")] for captures in captured]
    # torchrun's summary gives both numbers of each rank that failed. Several hosts' summaries may disagree.
    global_ranks: dict[int, set[int]] = defaultdict(set)
    for rank, local in numbers:
        if rank is not None and local is not None:
            global_ranks[local].add(rank)
    in_path, local_in_path = rank_in_path(name), _last_number(_LOCAL_RANK_IN_PATH, name)
    lines = []
    for hit, captures, (rank, local) in zip(scan.hits, captured, numbers, strict=True):
        if _was_ignored(hit):
            continue
        if rank is None and local is None:  # else the line is about another process than the one that wrote it
            rank, local = _first(hit.parts.rank, in_path), _first(hit.parts.writer.local_rank, local_in_path)
        if rank is None and local is not None and len(global_ranks[local]) == 1:
            (rank,) = global_ranks[local]
        rule = rules.rules[hit.rule]
        if _IS_ROUTINE.search(hit.parts.logged.removesuffix(hit.parts.message)):
            rule = structs.replace(rule, last=True)
        match = Match(
            rule=rule.name,
            category=rule.category,
            role=rule.role,
            file=name,
            line_number=hit.line_number,
            line=hit.parts.message.decode(errors="replace"),
            rank=rank,
            local_rank=local if rank is None else None,
            captures=captures,
        )
        lines.append(MatchedLine(hit, rule, match))
    return Log(name, scan, lines)


def _was_ignored(hit: Hit) -> bool:
    """Python prints an exception in a finaliser with its traceback, and goes on."""
    if b"Exception ignored" not in hit.before:
        return False
    earlier = [
        parts.message for parts in last_lines(hit.before, _LONGEST_TRACEBACK) if parts.writer == hit.parts.writer
    ]
    opening = max((at for at, message in enumerate(earlier) if message.startswith(b"Traceback (most")), default=0)
    is_at_its_end = EXCEPTION.match(hit.parts.message) and not any(map(EXCEPTION.match, earlier[opening + 1 :]))
    return opening > 0 and bool(is_at_its_end) and earlier[opening - 1].startswith(b"Exception ignored")


def rank_in_path(name: str) -> int | None:
    return _last_number(_RANK_IN_PATH, name)


def number_in(captures: dict[str, str], key: str) -> int | None:
    text = captures.get(key, "")
    return int(text) if text.isdecimal() and len(text) < 20 else None


def _last_number(pattern: re.Pattern[str], text: str) -> int | None:
    found = pattern.findall(text)
    return int(found[-1]) if found else None


def _first(*values: int | None) -> int | None:
    return next((value for value in values if value is not None), None)
