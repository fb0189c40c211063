"""CSV as people and spreadsheets save it: any separator, title rows, blank rows and decimal commas."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import dropwhile, islice, zip_longest
from typing import Any, NamedTuple

import clevercsv

from rankwise.history.importers.record import BadRecordError, has_failed

EMPTY = ("", "-", "n/a", "na", "<na>", "null", "none", "#n/a")
_NUMERIC = re.compile(r"[-+]?[.,]*+\d[\d.,]*+(?:e[-+]?\d+)?", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # a thousand, or one with three decimals
_WITH_POINT = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d*)(?:\.\d*)?(?:e[-+]?\d+)?", re.IGNORECASE)
_GROUPING_SPACE = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}\b)")
_GUARD = re.compile(r"^'(?=[=+\-@])")  # the apostrophe that keeps a spreadsheet from running a cell
_ERROR = re.compile(r"#[A-Z/0]+[!?]|#{3,}")  # as in #DIV/0!, or a column that was too narrow
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_SAMPLED_CHARACTERS = 20_000  # to find the separator in
_TO_POINT = str.maketrans(",.", ".,")


class Sheet(NamedTuple):
    rows: list[tuple[int, list[str]]]  # with their lines, from the first that is as wide as the table
    decimal: str | None  # None where the file does not show which mark it uses
    separator: str

    def number(self, cell: str, column: str) -> float | str | None:
        """A number, a word, or None for an empty cell."""
        if cell.lower() in EMPTY:
            return None
        bare = _bare(cell)
        if not _NUMERIC.fullmatch(bare):
            if _ERROR.fullmatch(cell):
                raise BadRecordError(f"{column} is {cell[:40]!r}, a spreadsheet's error. Mend that cell")
            if re.match(r"\W?\d", cell) or (re.search(r"\s\d", cell) and not has_failed("", cell)):
                raise BadRecordError(f"{column} is {cell[:40]!r}. Write the number alone, and its unit in the heading")
            return cell
        if self.decimal is None and _GROUPED.fullmatch(bare) and ("," in bare or self.separator == ";"):
            raise BadRecordError(f"{column} is {cell!r}, which is ambiguous. Save it with no thousands separator")
        bare = bare.translate(_TO_POINT) if self.decimal == "," else bare
        if not _WITH_POINT.fullmatch(bare):
            raise BadRecordError(f"{column} is {cell[:40]!r}, unlike the file's other numbers. Use one decimal mark")
        return float(bare.replace(",", ""))

    def setting(self, cell: str, column: str) -> str:
        """One spelling for a count, such as 1024, 1024.0 and 1,024, since each would start a series."""
        value = self.number(cell, column) if is_number(cell) and not cell.isdecimal() else None
        return str(int(value)) if isinstance(value, float) and value.is_integer() else cell


def is_number(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(_bare(cell))) and (cell.count(".") < 2 or "," in cell)


def _bare(cell: str) -> str:
    return _GROUPING_SPACE.sub("", cell).replace("\u2212", "-")


def read_sheet(text: str, most_rows: int | None = None) -> Sheet:
    dialect = clevercsv.Detector().detect(text[:_SAMPLED_CHARACTERS], delimiters=",;\t|")
    separator = (dialect and dialect.delimiter) or ","  # a single column has none
    rows = _rows(text, separator, most_rows)
    filled = Counter(min(sum(map(bool, row)), 3) for _, row in rows[:200])
    usual = max(filled, key=lambda width: (filled[width], width), default=0)
    first = next((at for at, (_, row) in enumerate(rows) if sum(map(bool, row)) >= max(usual, 2)), len(rows))
    if 0 < first < len(rows) and _heads_an_index(rows[first - 1][1], rows[first][1]):
        first -= 1
    marks: Counter[str] = Counter()
    for cell in (_bare(cell) for _, row in rows[first:] for cell in row):
        if _NUMERIC.fullmatch(cell) and not _GROUPED.fullmatch(cell):
            fits = [mark for mark, own in ((".", cell), (",", cell.translate(_TO_POINT))) if _WITH_POINT.fullmatch(own)]
            if len(fits) == 1:
                marks.update(fits)
    return Sheet(rows[first:], max(marks, key=marks.__getitem__, default=None), separator)


def _heads_an_index(row: list[str], following: list[str]) -> bool:
    """pandas and R leave the first heading empty, so that row has fewer cells than the table's."""
    headings = list(dropwhile(lambda cell: not cell, row))
    whole = len(row) == len(following) and len(headings) < len(row) and all(headings)
    return whole and any(map(is_number, following))


def raw_rows(text: str, separator: str) -> Any:
    """A csv reader. It takes the lines one by one, since a StringIO would hold four bytes for each character."""
    start = len("sep=;") if re.match("sep=.", text, re.IGNORECASE) else 0
    lines: Iterator[str] = (line[0] for line in _LINE.finditer(text, start))
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _rows(text: str, separator: str, most: int | None = None) -> list[tuple[int, list[str]]]:
    reader, rows, line = raw_rows(text, separator), [], 1
    try:
        for row in islice(reader, most):
            cells = [_GUARD.sub("", cell.strip()) for cell in row]
            if any(cells) and not cells[0].startswith("# "):
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        if most is None:
            raise BadRecordError(f"line {line} is not CSV: {error}") from None
    return rows


def cells_of(names: list[str], row: list[str]) -> dict[str, str]:
    if any(row[len(names) :]):
        raise BadRecordError(f"the row has {len(row)} cells under {len(names)} headings. Quote cells that hold a comma")
    return defaultdict(str, {name: cell for name, cell in zip_longest(names, row, fillvalue="") if name})
