"""Streams a log, and keeps the lines that rules match."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from rankwise.core.compression import BrokenStreamError, whole_lines
from rankwise.core.text import without_colours
from rankwise.failures.logs.opening import Opening, read_opening
from rankwise.failures.logs.prefixes import SplitLine, split
from rankwise.failures.logs.rules import RuleRole, RuleSet

_BLOCK_BYTES, _LONGEST_LINE = 1 << 20, 16 << 20
_KEPT_OF_A_LINE = 4000
# After this many lines in one block, a rule is not looked for in the rest of it, so a flood costs little.
_MOST_IN_A_BLOCK = 32
_TRACEBACK_BYTES = 1 << 15
EXCEPTION = re.compile(rb"(?:[\w<>]+\.)*_?[A-Z]\w*[a-z]\w*(?:(: )|$)")
_MOST_SHAPES = 10_000
_DIGITS = b"0123456789"
_KEPT_AT_EACH_END = 500
_MOST_OF_EVERY_RANK = 200_000
_TRACEBACK = b"Traceback (most recent call last)"
_CONTEXT_LINES, _CONTEXT_BYTES = 30, 8000


class Hit(NamedTuple):
    rule: int
    line_number: int
    parts: SplitLine
    before: bytes  # the text that leads up to it


@dataclass(frozen=True)
class Scan:
    hits: list[Hit]  # in the file's order
    lines: int
    ending: bytes
    broken: str | None
    opening: Opening


class _Floods:
    """Blanks the lines that keep looking like a match and adding nothing. Lines that differ only in digits are one."""

    def __init__(self) -> None:
        self._wasted: Counter[bytes] = Counter()
        self._shapes: set[bytes] = set()

    def note(self, line: bytes) -> None:
        if len(self._wasted) < _MOST_SHAPES:
            self._wasted[line.translate(None, _DIGITS + b"\n")] += 1

    def drained(self, block: bytes) -> bytes:
        self._shapes |= {shape for shape, times in self._wasted.items() if times >= _MOST_IN_A_BLOCK}
        self._wasted.clear()
        if not self._shapes:
            return block
        shapes, pairs = self._shapes, zip(block.split(b"\n"), block.translate(None, _DIGITS).split(b"\n"), strict=True)
        rest = b"\n".join([b"" if shape in shapes else line for line, shape in pairs])
        if len(rest) == len(block) or len(shapes) > _MOST_SHAPES:
            shapes.clear()
        return rest


def scan(chunks: Iterator[bytes], rules: RuleSet) -> Scan:
    first: dict[int, list[Hit]] = defaultdict(list)
    latest: dict[int, deque[Hit]] = defaultdict(lambda: deque(maxlen=_KEPT_AT_EACH_END))
    of_every_rank: dict[tuple[object, ...], Hit] = {}
    lines, ending, broken, floods, opening = 0, b"", None, _Floods(), Opening()
    try:
        for raw in whole_lines(chunks, _BLOCK_BYTES, _LONGEST_LINE):
            block = without_colours(raw)
            if b"\xc2" in block:  # a log that was copied from a web page has no-break spaces
                block = block.replace("\xa0".encode(), b" ")
            if b"\n" not in block:  # the line ends of old Macs
                block = block.replace(b"\r", b"\n")
            if not ending:
                opening = read_opening(block)
            block, counted = floods.drained(block), 0
            for index, start, parts in sorted(_matches(block, rules, floods), key=lambda match: match[1]):
                lines, counted = lines + block.count(b"\n", counted, start), start
                before = (ending if start < _CONTEXT_BYTES else b"") + block[max(start - _CONTEXT_BYTES, 0) : start]
                hit = Hit(index, lines + 1, parts, before)
                if len(first[index]) < _KEPT_AT_EACH_END:
                    first[index].append(hit)
                elif rules.rules[index].every_rank and len(of_every_rank) < _MOST_OF_EVERY_RANK:
                    key = (index, parts.writer, parts.rank, *rules.captures(index, parts.message).values())
                    of_every_rank.setdefault(key, hit._replace(before=b""))
                else:
                    latest[index].append(hit)
            lines += block.count(b"\n", counted)
            ending = (ending + block[-_CONTEXT_BYTES:])[-_CONTEXT_BYTES:]
    except BrokenStreamError as error:
        broken = str(error)
    hits = sorted(chain(*first.values(), *latest.values(), of_every_rank.values()), key=lambda hit: hit.line_number)
    return Scan(hits, lines + (ending[-1:] not in (b"\n", b"")), ending, broken, opening)


def _matches(block: bytes, rules: RuleSet, floods: _Floods) -> Iterator[tuple[int, int, SplitLine]]:
    seen: Counter[int] = Counter()
    tired: frozenset[int] = frozenset()
    finder, position = rules.finder(tired), 0
    while position < len(block) and (found := finder.search(block, position)):
        at = found.start()
        start = block.rfind(b"\n", 0, at) + 1
        position = block.find(b"\n", at) + 1 or len(block)
        # A progress bar redraws its line, and an error may follow it with no line end between.
        left = max(start, block.rfind(b"\r", start, at) + 1, at - _KEPT_OF_A_LINE // 2)
        text, redrawn, _ = block[left : min(position, left + _KEPT_OF_A_LINE)].partition(b"\r")
        if redrawn:
            position = left + len(text) + 1
        parts = split(text if left == start or block[left - 1] == ord("\r") else b"... " + text)
        index, parts = rules.match(parts)
        if index is None or rules.rules[index].role is RuleRole.IGNORE or index in tired:
            floods.note(text)
            continue
        if not rules.rules[index].traceback:
            yield index, start, _with_rank_of_traceback(block, start, parts)
        elif (ending := _exception_after(block, position, parts)) and rules.match(ending[1])[0] is None:
            yield index, ending[0], _with_rank_of_traceback(block, *ending)
        if not rules.rules[index].every_rank:
            seen[index] += 1
        if seen[index] == _MOST_IN_A_BLOCK:
            finder = rules.finder(tired := tired | {index})


def _exception_after(block: bytes, position: int, opening: SplitLine) -> tuple[int, SplitLine] | None:
    """An exception may have any name. It is the first line of that rank's that is neither a frame nor its source."""
    after_frame = False
    for line in block[position : position + _TRACEBACK_BYTES].split(b"\n"):
        parts = split(line[:_KEPT_OF_A_LINE])
        if parts.writer == opening.writer:
            if (named := EXCEPTION.match(parts.message)) and (named[1] or not after_frame):
                return position, parts
            after_frame = parts.message.startswith(b'File "')
        position += len(line) + 1
    return None


def _with_rank_of_traceback(block: bytes, start: int, parts: SplitLine) -> SplitLine:
    """A logger's prefix is only on the first line of a traceback, so the exception at its end has none."""
    if parts.rank is not None or parts.time or not EXCEPTION.match(parts.message):
        return parts
    if (at := block.rfind(_TRACEBACK, max(start - _TRACEBACK_BYTES, 0), start)) < 0:
        return parts
    first, *frames = block[max(block.rfind(b"\n", 0, at) + 1, at - _KEPT_OF_A_LINE) : start].split(b"\n")
    opening = split(first[: 2 * _KEPT_OF_A_LINE])
    if opening.writer != parts.writer or not all(frame[:1] in b" \t\r" for frame in frames):
        return parts
    is_from_engine = opening.is_from_engine or b" hit an exception" in opening.message
    return parts._replace(rank=opening.rank, time=opening.time, is_from_engine=is_from_engine)


def last_lines(text: bytes, most: int = _CONTEXT_LINES) -> list[SplitLine]:
    lines = text.rstrip().split(b"\n")[len(text) >= _CONTEXT_BYTES :]
    return [parts for line in lines[-most:] if (parts := split(line.rstrip().rpartition(b"\r")[2])).message]
