"""Finds the line of the job's own code that made each allocation.

An exported trace gives only the line at which a function begins. The profiler's own events also have the line that
each call was made from. An operator such as `a * b` is no call, so its line is known only to lie between the calls
before and after it.
"""

from collections.abc import Iterator
from typing import Any

from rankwise.capture import internals
from rankwise.capture.internals import Place
from rankwise.core.stacks import is_own_file, source_line


def allocation_lines(profiler: Any) -> list[tuple[int, str]]:
    """Each allocation's address and line, in order of time. The line is empty where none is known."""
    found = []
    waiting = [(event, "") for event in internals.event_tree(profiler)]
    while waiting:
        event, line = waiting.pop()
        if (address := internals.allocated_address(event)) is not None:
            found.append((event.start_time_ns, address, line))
        elif children := event.children:
            function = internals.called_function(event)
            is_own = function is not None and is_own_file(function.file)
            waiting += _with_lines(children, function) if function and is_own else [(each, line) for each in children]
    return [(address, line) for _, address, line in sorted(found)]


def _with_lines(children: list[Any], function: Place) -> Iterator[tuple[Any, str]]:
    """For the events directly inside one of the job's functions."""
    called_from = [internals.calling_line(child) for child in children]
    following: list[int | None] = [None] * (len(children) + 1)
    for position in reversed(range(len(children))):
        following[position] = called_from[position] or following[position + 1]
    previous = function.line
    for child, own, after in zip(children, called_from, following, strict=False):
        previous = own or previous
        yield child, source_line(function.file, _between(previous, own or after), function.name)


def _between(previous: int, following: int | None) -> str:
    if following is None:
        return f"{previous}+"
    if following < previous:  # a loop has gone round
        return f"~{following}"
    return f"{previous}-{following}" if following > previous else str(previous)
