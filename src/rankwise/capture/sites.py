"""Numbers the places in a job's code from which it makes its small collectives.

Barriers and reductions of a few numbers look alike wherever they come from, so one pairs up with any other. Their
places are what shows that a rank has made one too many. Large collectives are told apart by their sizes.
"""

import sys
from collections.abc import Callable
from types import CodeType, FrameType

from rankwise.records.log_writer import line

MOST_BYTES = 1024
_MOST_SITES, _MOST_FRAMES = 4096, 12


class CallSites:
    def __init__(self) -> None:
        self.on_new: list[Callable[[], None]] = []
        self.lines: list[str] = []  # for the log, in order of number
        self._numbers: dict[tuple[int, ...], int] = {}
        self._codes: list[CodeType] = []  # kept alive, so that no other takes the id of one

    def of_caller(self) -> int | None:
        """For the hook of a collective. None where no Python code called it, or once there are too many places."""
        frames: list[FrameType] = []
        identity: list[int] = []
        frame = sys._getframe(1).f_back
        while frame and len(frames) < _MOST_FRAMES:
            frames.append(frame)
            identity += (id(frame.f_code), frame.f_lasti)  # hashing code, and finding a line, are both slow
            frame = frame.f_back
        number = self._numbers.get(key := tuple(identity))
        if number is None and frames and len(self.lines) < _MOST_SITES:
            number = self._numbers[key] = len(self.lines)
            self._codes += [frame.f_code for frame in frames]
            stack = [f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}" for frame in frames]
            self.lines.append(line("site", number=number, stack=stack))
            for listener in self.on_new:
                listener()
        return number
