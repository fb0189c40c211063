"""Ranks and steps as users list them."""

import re

from rankwise.core.errors import RankwiseError

_RANGE = re.compile(r"(\d{1,15})(?:-(\d{1,15}))?", re.ASCII)
_LONGEST_RANGE = 1 << 20


def parse_numbers(text: str, option: str) -> list[int]:
    numbers: set[int] = set()
    for item in re.split(r"[,\s]+", text.strip(" ,[]")):
        found = _RANGE.fullmatch(item)
        if not found or not 0 <= int(found[2] or found[1]) - int(found[1]) < _LONGEST_RANGE:
            raise RankwiseError(f"{option} takes numbers such as 3 or 0-3,8, not {text!r}.")
        numbers.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return sorted(numbers)
