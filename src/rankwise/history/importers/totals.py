"""Finds the rows that a spreadsheet or a script has added to sum up the others."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from statistics import fmean, geometric_mean, median, stdev

from rankwise.history.importers.record import BadRecordError
from rankwise.history.importers.sheets import Sheet

Row = tuple[int, list[str]]
_ALWAYS = re.compile(r"(?:grand |sub-? ?)?totals?|overall|average|avg|geo(?:metric)?[ _]?mean|gmean")
# These are also operators that people benchmark, so the figures must bear the name out.
_IF_IT_ADDS_UP: dict[str, tuple[Callable[[list[float]], float], ...]] = {
    "sum": (math.fsum,),
    "mean": (fmean, geometric_mean),
    "median": (median,),
    "min": (min,),
    "max": (max,),
    "std": (stdev,),
    "all": (math.fsum, fmean),  # pandas' margins
}
_ROUNDING = 0.002


def summary_rows(sheet: Sheet, names: list[str], rows: list[Row], metrics: list[str]) -> dict[int, str]:
    """Their labels, by line."""
    if "attempt" in names or "model" not in names:  # our own export has none
        return {}
    labels = {line: _label(row, names.index("model")) for line, row in rows}
    words = {line: label.lower().partition(" (")[0].rstrip(":. ") for line, label in labels.items()}
    subtotals = {f"{word} total" for word in words.values()}  # as Excel names them
    candidates = {
        line for line, word in words.items() if word in _IF_IT_ADDS_UP or word in subtotals or _ALWAYS.fullmatch(word)
    }
    others = [row for line, row in rows if line not in candidates]
    if not others or not candidates:
        return {}
    columns = {at: _numbers(sheet, others, at) for at, name in enumerate(names) if name in (*metrics, "value")}
    found = {
        line: labels[line]
        for line, row in rows
        if line in candidates and (words[line] not in _IF_IT_ADDS_UP or _adds_up(sheet, row, words[line], columns))
    }
    # An operator's time can be the least or the most by chance.
    return found if any(words[line] not in ("min", "max") for line in found) else {}


def _label(row: list[str], model_at: int) -> str:
    """The word may be in the first column, with no model beside it."""
    return row[model_at] if row[model_at:] and row[model_at] else next(filter(None, row))


def _numbers(sheet: Sheet, rows: list[list[str]], at: int) -> list[float]:
    found = []
    for row in rows:
        with suppress(BadRecordError):
            if row[at:] and isinstance(value := sheet.number(row[at], ""), float):
                found.append(value)
    return found


def _adds_up(sheet: Sheet, row: list[str], word: str, columns: dict[int, list[float]]) -> bool:
    present = {at: own[0] for at, values in columns.items() if (own := _numbers(sheet, [row], at)) and values[1:]}
    for function in _IF_IT_ADDS_UP[word]:
        with suppress(ValueError, OverflowError):
            if present and all(_rounds_to(function(columns[at]), own, row[at]) for at, own in present.items()):
                return True
    return False


def _rounds_to(exact: float, shown: float, cell: str) -> bool:
    decimals = re.search(r"[.,](\d+)$", cell)
    return math.isclose(exact, shown, rel_tol=_ROUNDING, abs_tol=0.5 / 10 ** len(decimals[1]) if decimals else 0)
