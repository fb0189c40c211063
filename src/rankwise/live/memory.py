"""Finds memory that keeps growing, on a host or on a device.

A rank's memory goes up and down within a step, and jumps now and then, as when a profile is taken. So the steps are put
into blocks, each with its lowest reading. Memory grows if most of the last blocks are above the one before, by amounts
that do not fade away as those of a filling cache do. Longer blocks find slower growth.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rankwise.core.arrays import Floats, Mask
from rankwise.live.steps import Steps

PLACES = ("host", "device")
_BLOCKS = 10  # in which growth is judged
# The shortest blocks, which hold a new reading each, and how much longer each further size is.
_LEAST_BLOCK_STEPS, _LEAST_BLOCK_S, _LONGER = 4, 1.2, 4
_SIZES = 8
_LEAST_RISING = 8  # of the nine rises
# Over those blocks, by the median rise.
_LEAST_GROWTH_BYTES, _LEAST_GROWTH_SHARE = 32e6, 0.03
_LEAST_LATE_PACE = 0.6  # the last rises, against the first
# Growth has ended when it is below this share of what it was.
_ENDED_PACE = 0.2


class _Block(NamedTuple):
    step: int
    start_s: float
    lowest: Floats  # by rank and place


@dataclass
class Growth:
    place: int
    size: int  # of the blocks that showed it
    step: int
    start_s: float
    detected_step: int
    rows: Mask  # by rank
    bytes_per_step: float = 0.0
    bytes_per_s: float = 0.0
    from_bytes: float = 0.0
    to_bytes: float = 0.0
    end: tuple[int, float] | None = None  # its step and time


@dataclass
class _Size:
    blocks: deque[_Block] = field(default_factory=lambda: deque(maxlen=_BLOCKS))
    count: int = 0


class Memory:
    def __init__(self) -> None:
        self.growths: list[Growth] = []
        self._sizes = [_Size() for _ in range(_SIZES)]
        self._block: _Block | None = None  # the one that is being filled

    def add(self, steps: Steps) -> None:
        if steps.memory is None:
            return
        position = 0
        while position < len(steps.number):
            first = _Block(int(steps.number[position]), float(steps.end_s[position]), steps.memory[position])
            block = self._block or first
            stop = max(
                int(np.searchsorted(steps.number, block.step + _LEAST_BLOCK_STEPS)),
                int(np.searchsorted(steps.end_s, block.start_s + _LEAST_BLOCK_S)),
                position,
            )
            if stop > position:
                block = block._replace(lowest=np.fmin(block.lowest, np.fmin.reduce(steps.memory[position:stop])))
            self._block, position = block, stop
            if stop < len(steps.number):
                self._add_block(block, 0, int(steps.number[stop]))
                self._block = None

    def _add_block(self, block: _Block, size: int, now: int) -> None:
        row = self._sizes[size]
        row.blocks.append(block)
        row.count += 1
        if len(row.blocks) == _BLOCKS:
            self._judge(list(row.blocks), size, now)
        if row.count % _LONGER == 0 and size + 1 < _SIZES:
            parts = list(row.blocks)[-_LONGER:]
            self._add_block(parts[0]._replace(lowest=np.fmin.reduce([part.lowest for part in parts])), size + 1, now)

    def _judge(self, blocks: list[_Block], size: int, now: int) -> None:
        lowest = np.nan_to_num(np.stack([block.lowest for block in blocks]))
        is_open = any(growth.end is None for growth in self.growths)
        if not is_open and (lowest[-1] - lowest[0]).max() < _LEAST_GROWTH_BYTES:
            return
        rises = np.diff(lowest, axis=0)
        rise, third = np.median(rises, 0), len(rises) // 3
        growing = (
            ((rises > 0).sum(0) >= _LEAST_RISING)
            & (rise * len(rises) >= np.maximum(_LEAST_GROWTH_BYTES, _LEAST_GROWTH_SHARE * lowest[0]))
            & (np.median(rises[-third:], 0) >= _LEAST_LATE_PACE * np.median(rises[:third], 0))
        )
        block_s = (blocks[-1].start_s - blocks[0].start_s) / len(rises)
        block_steps = (blocks[-1].step - blocks[0].step) / len(rises)
        for place in range(len(PLACES)):
            growth = next((growth for growth in reversed(self.growths) if growth.place == place), None)
            rows = growing[:, place]
            # Longer blocks still show growth that shorter ones have seen end.
            if rows.any() and (growth is None or (growth.end and growth.end[0] <= blocks[0].step)):
                first = blocks[int((rises[:, rows, place].max(1) > rise[rows, place].max() / 2).argmax())]
                growth = Growth(place, size, first.step, first.start_s, now, rows)
                growth.from_bytes = float(first.lowest[rows, place].max())
                self.growths.append(growth)
            if growth is None or growth.end or growth.size != size:
                continue
            growth.rows = growth.rows | rows
            fastest = float(rise[growth.rows, place].max())
            growth.to_bytes = max(growth.to_bytes, float(lowest[-1, growth.rows, place].max()))
            if fastest < _ENDED_PACE * growth.bytes_per_s * block_s:
                middle = blocks[len(blocks) // 2]
                growth.end = (middle.step, middle.start_s)
            elif rows.any():
                growth.bytes_per_s, growth.bytes_per_step = fastest / block_s, fastest / block_steps
