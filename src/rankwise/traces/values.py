"""Reads single values from a trace, where any of them may be of the wrong type or damaged."""

import re
from typing import Any

from rankwise.core.collectives import MOST_RANKS, Members, members_of

_MOST_DIGITS = 19  # as many as a 64-bit integer has


def whole_number(value: Any, limit: int = 2**63) -> int | None:
    """The value as an integer from 0 up to the limit, whether it was written as a number or as text."""
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) <= _MOST_DIGITS:
        value = int(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and 0 <= value < limit else None


def parse_members(listed: Any, size: int | None) -> Members | None:
    """A group's ranks from a list, or from its text.

    Kineto cuts a list of over 30 short with `...`. If the ranks before that are evenly spaced, `size` gives the rest.
    """
    is_cut = isinstance(listed, str) and "..." in listed
    if isinstance(listed, str):
        listed = re.findall(r"\d+", listed.partition("...")[0])
    if not isinstance(listed, list):
        return None
    ranks = [rank for item in listed if (rank := whole_number(item, MOST_RANKS)) is not None]
    if not ranks or len(set(ranks)) != len(listed):  # an item is no rank, or is repeated
        return None
    members = members_of(ranks)
    if not is_cut:
        return members
    if size and isinstance(members, range):
        return range(members.start, members.start + members.step * size, members.step)
    return None
