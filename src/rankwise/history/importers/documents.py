"""JSON values with the lines that they start on."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from rankwise.history.importers.record import MOST_RESULTS, TOO_MANY, BadRecordError

_DECODER = json.JSONDecoder()
_BETWEEN = re.compile(r"[\s,]*")
_OPENING = re.compile(r"^[ \t]*(?:\{\s*[\"}]|\[\s*[{\]])", re.MULTILINE)
_NEXT = re.compile(r"\n(?=\{|\[\s*\{)")
_MOST_FAULTS = 20
_KEYS_OF_A_RESULT = ('"metric"', '"stats"', '"real_time"')  # of PyTorch's records, pytest-benchmark and Google's
_MOST_CONTAINERS = 16 * MOST_RESULTS  # a v3 record has about 13


class Document(NamedTuple):
    line: int
    value: Any
    start: int


class Documents:
    """A file may hold an object, a list, or one of either on each line, after a launcher's own lines."""

    def __init__(self, text: str) -> None:
        self.text, self.found = text, list[Document]()
        self.problems: list[tuple[int, str]] = []
        self._counted = (0, 1)
        opening = _OPENING.search(text)
        if opening and (
            max(map(text.count, _KEYS_OF_A_RESULT)) > MOST_RESULTS
            or text.count("{") + text.count("[") > _MOST_CONTAINERS
        ):
            raise BadRecordError(TOO_MANY)
        position = opening.start() if opening else len(text)
        while (position := self._skip(position)) < len(text) and len(self.problems) < _MOST_FAULTS:
            try:
                if text[position] == "[":
                    for each, position in self._elements(position):  # noqa: B007, B020 (it ends past the list)
                        if each:
                            self._keep(each)
                else:
                    value, end = _DECODER.raw_decode(text, position)
                    self._keep(Document(self._line(position), value, position))
                    position = end
            except (ValueError, RecursionError) as error:
                at = getattr(error, "pos", position)
                fault = "it is nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", error)
                ended = not text[at:].strip() or str(fault).startswith("Unterminated")
                self.problems.append(
                    (self._line(position if ended else at), "it ends early" if ended else f"it is not JSON: {fault}")
                )
                position = following.end() if (following := _NEXT.search(text, position + 1)) else len(text)
        if position < len(text):
            self.problems.append((self._line(position), "the rest was not read, after so many faults"))

    def _keep(self, document: Document) -> None:
        self.found.append(document)
        if len(self.found) > MOST_RESULTS:
            raise BadRecordError(TOO_MANY)

    def _skip(self, position: int) -> int:
        return found.end() if (found := _BETWEEN.match(self.text, position)) else position

    def _line(self, position: int) -> int:
        start, line = self._counted if position >= self._counted[0] else (0, 1)
        self._counted = (position, line + self.text.count("\n", start, position))
        return self._counted[1]

    def _elements(self, position: int) -> Iterator[tuple[Document | None, int]]:
        position = self._skip(position + 1)
        while not self.text.startswith("]", position):
            value, end = _DECODER.raw_decode(self.text, position)
            yield Document(self._line(position), value, position), (position := self._skip(end))
        yield None, position + 1

    def within(self, document: Document, key: str) -> Iterator[tuple[int, Any]]:
        """The items of one of its lists, each with its line."""
        items = document.value[key]
        opening = re.compile(rf'"{key}"\s*:\s*\[').search(self.text, document.start)
        placed = [each for each, _ in self._elements(opening.end() - 1) if each] if opening else []
        lines = [each.line for each in placed] if len(placed) == len(items) else [document.line] * len(items)
        return zip(lines, items, strict=True)
