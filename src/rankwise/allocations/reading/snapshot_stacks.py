"""The stacks of a snapshot, and the modules' calls and the steps that they imply.

A snapshot names neither. A frame called `forward` stands for a module, which is known by where it is called. A step is
a turn of the job's outermost loop.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from rankwise.allocations.history import ModuleCall, Phase, Site
from rankwise.allocations.reading.sites import Frame, Sites, shown, site_of
from rankwise.core.arrays import Ints, changes
from rankwise.core.stacks import is_own_file, short_frame
from rankwise.traces.vocabulary import SEARCHED_CHARS

_NATIVE_FILE = re.compile(r"^$|^\?\?$|\.(?:c|cc|cpp|cu|cuh|h|hpp|tcc|S|so)(?:\.\d+)*$")
_NATIVE_OPERATOR = re.compile(r"at::_ops::(\w+?)(?:_[A-Z]\w*)?::call\(")
_NATIVE_NAMES = {
    "autograd::Engine::": "autograd::engine",
    "AccumulateGrad": "torch::autograd::AccumulateGrad",
    "getCurrentCUDABlasHandle": "cuBLAS workspace",
}
_MOST_FRAMES = 2000
_MOST_GUESSES = 4
_LEAST_TURNS = 3  # of a loop, for it to count as the steps


class Stacks:
    """Numbers a snapshot's distinct stacks. Stack 0 is the empty one.

    A large snapshot has millions of lists of a hundred frames each, of which few differ. Python compares two lists of
    the same objects many times faster than it hashes one. And a training loop repeats, so a stack is first compared
    with those that have followed its predecessor before.
    """

    def __init__(self) -> None:
        self.frames: list[tuple[Frame, ...]] = [()]  # by stack, outermost first
        self._numbers: dict[tuple[Frame, ...], int] = {(): 0}
        self._by_items: dict[tuple[int, ...], int] = {}
        self._frame_by_id: dict[int, Frame | None] = {}
        self._followers: dict[int, list[tuple[list[Any], int]]] = defaultdict(list)

    def numbers(self, lists: list[Any]) -> Ints:
        """The lists must outlive this object, which remembers their ids."""
        ids = np.fromiter(map(id, lists), np.uint64, len(lists))
        _, firsts, inverse = np.unique(ids, return_index=True, return_inverse=True)
        in_order = np.argsort(firsts)
        numbers = np.empty(len(firsts), np.int64)
        numbers[in_order] = list(self._each_number(map(lists.__getitem__, firsts[in_order].tolist())))
        return numbers[inverse]

    def _each_number(self, lists: Iterable[Any]) -> Iterable[int]:
        number = 0
        for listed in lists:
            guesses = self._followers[number]
            for guess, number in guesses:  # noqa: B007 (the one that matches is yielded)
                if guess == listed:
                    break
            else:
                number = self._number(listed)
                if len(guesses) < _MOST_GUESSES and _is_flat(listed):
                    guesses.append((listed, number))
            yield number

    def _number(self, listed: Any) -> int:
        if not listed or not isinstance(listed, list | tuple):
            return 0
        listed = listed[:_MOST_FRAMES]
        if (number := self._by_items.get(items := tuple(map(id, listed)))) is None:
            stack = _with_modules([frame for item in reversed(listed) if (frame := self._frame(item))])
            if (number := self._numbers.setdefault(stack, len(self.frames))) == len(self.frames):
                self.frames.append(stack)
            self._by_items[items] = number
        return number

    def _frame(self, item: Any) -> Frame | None:
        if id(item) not in self._frame_by_id:
            self._frame_by_id[id(item)] = _frame(item)
        return self._frame_by_id[id(item)]

    def site(self, number: int) -> Site:
        return site_of(self.frames[number], has_lines=True)

    def site_numbers(self, numbers: Ints, sites: Sites, empty: Site) -> Ints:
        """`empty` is the site of the empty stack."""
        by_stack = [sites[empty], *(sites[self.site(number)] for number in range(1, len(self.frames)))]
        return np.array(by_stack)[numbers]


def _is_flat(listed: Any) -> bool:
    """Comparing anything with such a list takes bounded time."""
    if type(listed) is not list or len(listed) > _MOST_FRAMES:
        return False
    return all(type(item) is dict and all(type(value) in (str, int) for value in item.values()) for item in listed)


def _frame(item: Any) -> Frame | None:
    """Of C++'s frames, only those that name an operator or autograd's engine say anything."""
    if not isinstance(item, dict):
        return None
    file, line, name = item.get("filename"), item.get("line"), item.get("name")
    if not isinstance(file, str) or not isinstance(name, str):
        return None
    file, name = file[-SEARCHED_CHARS:], name[:SEARCHED_CHARS]
    if not _NATIVE_FILE.search(file):
        return Frame(name, file, line if type(line) is int and 0 <= line < 2**31 else 0)
    if found := _NATIVE_OPERATOR.match(name):
        return Frame(f"aten::{found[1]}")
    return next((Frame(meaning) for mark, meaning in _NATIVE_NAMES.items() if mark in name), None)


def _with_modules(stack: list[Frame]) -> tuple[Frame, ...]:
    caller = ""
    for position, frame in enumerate(stack):
        is_wrapper = "/nn/parallel/" in frame.file or "/torch/distributed/" in frame.file
        if frame.name == "forward" and frame.file and not is_wrapper:
            stack[position] = frame._replace(module=shown(PurePosixPath(frame.file).stem + caller))
        if frame.file and is_own_file(frame.file):
            caller = f" at {short_frame(frame.file)}:{frame.line}"
    return tuple(stack)


def module_calls(stacks: Stacks, stack: Ints, born: Ints) -> list[ModuleCall]:
    """From the stacks of the forward passes' blocks.

    A call lasts while the frames outside it stay the same. The layers of a loop share those, so one of them also ends
    when its `forward` comes back to the line that it began with.
    """
    levels = [_levels(frames) for frames in stacks.frames]
    calls: list[ModuleCall] = []
    open_calls: list[list[Any]] = []  # each has its key, name, first line, latest line and first position
    runs = np.flatnonzero(changes(stack))
    for number, position in zip(
        [*stack[runs].tolist(), 0], [*born[runs].tolist(), int(born.max(initial=0)) + 1], strict=True
    ):
        depth = 0
        for call, (key, _, line) in zip(open_calls, levels[number], strict=False):
            if call[0] != key or (line == call[2] != call[3]):
                break
            call[3] = line
            depth += 1
        while len(open_calls) > depth:
            _, name, _, _, first = open_calls.pop()
            calls.append(ModuleCall(name, name, first, position - 1))
        open_calls += [[key, name, line, line, position] for key, name, line in levels[number][depth:]]
    return calls


def _levels(frames: tuple[Frame, ...]) -> list[tuple[int, str, int]]:
    """For each module in a stack: what tells its call from others, its name, and its line."""
    return [
        (hash((frames[:depth], frame.file)), frame.module, frame.line)
        for depth, frame in enumerate(frames)
        if frame.module
    ]


def loop_starts(stacks: Stacks, stack: Ints, born: Ints, phase: Ints, length: int) -> Ints:
    """The positions at which the job's outermost loop begins a turn, if it is still turning when the history ends.

    Loops over layers or parameters are no steps, so a whole forward, backward or optimiser pass counts as one line.
    """
    places: dict[tuple[Frame, ...], int] = {}
    place_of_stack = np.array([places.setdefault(_outside_model(frames), len(places)) for frames in stacks.frames])
    place = np.where(phase >= Phase.BACKWARD, -1 - (phase == Phase.OPTIMIZER), place_of_stack[stack])
    runs = np.flatnonzero(changes(place))
    visits = {each: number for each, number in Counter(place[runs].tolist()).items() if number >= _LEAST_TURNS}
    if not visits:
        return np.zeros(0, np.int64)
    shared = Counter(visits.values())
    turns = visits.get(-2) or max(shared, key=lambda number: (shared[number], -number))  # the optimiser's, if it shows
    first_place = next(each for each, number in visits.items() if number == turns)
    starts = born[runs[place[runs] == first_place]] - 1
    return starts if length - starts[-1] <= 2 * np.diff(starts).max() else np.zeros(0, np.int64)


def _outside_model(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    inside = (
        depth
        for depth, frame in enumerate(frames)
        if frame.name in ("forward", "__init__") or "/pipelining/" in frame.file
    )
    return tuple(frame for frame in frames[: next(inside, len(frames))] if frame.file and is_own_file(frame.file))
