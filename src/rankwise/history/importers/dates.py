"""Dates as spreadsheets and locales spell them, turned into ISO 8601 where they can mean only one day."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime

_NUMERIC = re.compile(
    r"(?P<first>[0-9]{1,2})(?P<mark>[-/.])(?P<second>[0-9]{1,2})(?P=mark)(?P<year>20[0-9]{2})(?P<clock>.*)"
)
_NAMED_MONTHS: tuple[str, ...] = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d-%b-%Y", "%d-%b-%y")
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


def is_day_first(cells: Iterable[str]) -> bool | None:
    """None unless the dates of a column show their order."""
    orders = set()
    for date in filter(None, map(_NUMERIC.fullmatch, cells)):
        if int(date["first"]) > 12 or date["mark"] == ".":
            orders.add(True)
        if int(date["second"]) > 12:
            orders.add(False)
    return orders.pop() if len(orders) == 1 else None


def as_iso(cell: str, day_first: bool | None) -> str:
    """Any other text is left as it is."""
    text, dates = cell.replace(",", ""), _NAMED_MONTHS
    if date := _NUMERIC.fullmatch(text):
        if day_first is None and int(date["first"]) != int(date["second"]):
            return cell
        day, month = (date["first"], date["second"]) if day_first else (date["second"], date["first"])
        text, dates = f"{date['year']}-{month}-{day}{date['clock']}", ("%Y-%m-%d",)
    elif not re.search("[A-Za-z]{3}", text):
        return cell
    for layout in (day + clock for day in dates for clock in _CLOCKS):
        with suppress(ValueError):
            return datetime.strptime(text, layout).isoformat()
    return cell
