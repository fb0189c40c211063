"""Finds the JSON values in a text, such as a benchmark's results after its launcher's own lines."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_DECODER = json.JSONDecoder()
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_FIRST_ON_A_LINE = re.compile(r"^[ \t]*(?:\{\s*[\"}]|\[\s*[{\]])", re.MULTILINE)
_NEXT_ON_A_LINE = re.compile(r"(?<=\n)(?:\{|\[\s*\{)")
_OBJECT_ANYWHERE = re.compile(r'\{\s*"')
# Each fault costs a pass over the text before it.
_MOST_FAULTS, _MOST_FALSE_STARTS = 20, 100


class Document(NamedTuple):
    line: int
    value: Any
    start: int


def has_json(text: str) -> bool:
    """Whether any line starts as an object or a list of them does."""
    return bool(_FIRST_ON_A_LINE.search(text))


class Documents:
    """Iterating gives each value, and each element of a list, and fills `problems` with what could not be read.

    By default the first value starts a line, and all that follows it must be JSON. With `amid_text`, objects may stand
    anywhere, and whatever lies between them is passed over.
    """

    def __init__(self, text: str, *, amid_text: bool = False) -> None:
        self._text, self._amid_text = text, amid_text
        self.problems: list[tuple[int, str]] = []  # each with its line
        self._counted = (0, 1)  # a position and its line, so that lines are counted only once

    def __iter__(self) -> Iterator[Document]:
        first, following = (_OBJECT_ANYWHERE,) * 2 if self._amid_text else (_FIRST_ON_A_LINE, _NEXT_ON_A_LINE)
        position = self._find(first, 0)
        while (position := self._skip(position)) < len(self._text):
            if len(self.problems) >= (_MOST_FALSE_STARTS if self._amid_text else _MOST_FAULTS):
                self.problems.append((self._line(position), "the rest was not read, after so many faults"))
                return
            try:
                if self._text[position] == "[":
                    position = self._skip(position + 1)
                    while not self._text.startswith("]", position):
                        document, position = self._read(position)
                        yield document
                    position += 1
                else:
                    document, position = self._read(position)
                    yield document
            except (ValueError, RecursionError) as error:
                self.problems.append(self._describe(error, position))
                position = self._find(following, position + 1)
            if self._amid_text:
                position = self._find(following, position)

    def within(self, document: Document, key: str) -> Iterator[tuple[int, Any]]:
        """The items of one of its lists, each with its line."""
        items, lines = document.value[key], []
        if opening := re.compile(rf'"{key}"\s*:\s*\[').search(self._text, document.start):
            position = self._skip(opening.end())
            while not self._text.startswith("]", position):
                item, position = self._read(position)
                lines.append(item.line)
        if len(lines) != len(items):  # that was another list with the same key
            lines = [document.line] * len(items)
        return zip(lines, items, strict=True)

    def _read(self, position: int) -> tuple[Document, int]:
        """The value that starts there, and where the next one may start."""
        value, end = _DECODER.raw_decode(self._text, position)
        return Document(self._line(position), value, position), self._skip(end)

    def _describe(self, error: Exception, start: int) -> tuple[int, str]:
        at = getattr(error, "pos", start)
        fault = "it is nested too deeply" if isinstance(error, RecursionError) else str(getattr(error, "msg", error))
        if not self._text[at:].strip() or fault.startswith("Unterminated"):
            return self._line(start), "it ends early"
        return self._line(at), f"it is not JSON: {fault}"

    def _find(self, opening: re.Pattern[str], position: int) -> int:
        found = opening.search(self._text, position)
        return found.start() if found else len(self._text)

    def _skip(self, position: int) -> int:
        found = _BETWEEN_VALUES.match(self._text, position)
        return found.end() if found else position

    def _line(self, position: int) -> int:
        start, line = self._counted if position >= self._counted[0] else (0, 1)
        self._counted = (position, line + self._text.count("\n", start, position))
        return self._counted[1]
