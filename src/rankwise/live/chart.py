"""Step time and lateness over a whole run, in bins that widen as it goes on."""

from dataclasses import dataclass

import numpy as np

from rankwise.core.arrays import Floats
from rankwise.live.steps import Steps

_MOST_BINS = 512
_MOST_ROWS = 64  # of the map of ranks against time. Where there are more ranks, a row shows the latest of several


@dataclass(frozen=True)
class ChartData:
    """Each list has an item for each bin."""

    step: list[int]  # its first
    start_s: list[float]
    end_s: list[float]
    mean_us: list[int]
    longest_us: list[int]
    ranks_in_a_row: int
    late_us: list[list[int]]  # by row


class Chart:
    def __init__(self) -> None:
        self._width = 1  # in steps
        self._bins: list[_Bin] = []
        self._is_broken = True

    def break_here(self) -> None:
        """The next step does not follow the last."""
        self._is_broken = True

    def add(self, steps: Steps, length_s: Floats, lateness_s: Floats) -> None:
        position = int(self._is_broken and steps.number[0] == 0)  # the first step holds the job's start-up
        while position < len(length_s):
            if self._is_broken or self._bins[-1].count >= self._width:
                if len(self._bins) >= _MOST_BINS:
                    self._widen()
                start_s = float(steps.end_s[position] - length_s[position])
                self._bins.append(_Bin(int(steps.number[position]), start_s, start_s, np.zeros(lateness_s.shape[1])))
                self._is_broken = False
            last = self._bins[-1]
            part = slice(position, position := min(position + self._width - last.count, len(length_s)))
            last.add(_Bin(0, 0, float(steps.end_s[position - 1]), lateness_s[part].sum(0), *_figures(length_s[part])))

    def _widen(self) -> None:
        for kept, merged in zip(self._bins[::2], self._bins[1::2], strict=False):
            kept.add(merged)
        self._bins, self._width = self._bins[::2], 2 * self._width

    def data(self) -> ChartData:
        bins = self._bins
        world_size = max((len(item.late_s) for item in bins), default=1)
        together = -(-world_size // _MOST_ROWS)
        late_us = np.zeros((len(bins), -(-world_size // together) * together), np.float32)
        for row, item in zip(late_us, bins, strict=True):
            row[: len(item.late_s)] = item.late_s * (1e6 / item.count)
        rows = late_us.reshape(len(bins), late_us.shape[1] // together, together).max(2).T
        return ChartData(
            step=[item.step for item in bins],
            start_s=[round(item.start_s, 3) for item in bins],
            end_s=[round(item.end_s, 3) for item in bins],
            mean_us=[round(item.total_s / item.count * 1e6) for item in bins],
            longest_us=[round(item.longest_s * 1e6) for item in bins],
            ranks_in_a_row=together,
            late_us=rows.round().astype(np.int64).tolist(),
        )


@dataclass
class _Bin:
    step: int
    start_s: float
    end_s: float
    late_s: Floats  # by rank, in all
    count: int = 0
    total_s: float = 0.0
    longest_s: float = 0.0

    def add(self, later: "_Bin") -> None:
        """After an elastic restart, the two may have different numbers of ranks."""
        shorter, longer = sorted((self.late_s, later.late_s), key=len)
        self.late_s = longer.copy()
        self.late_s[: len(shorter)] += shorter
        self.end_s, self.count, self.total_s = later.end_s, self.count + later.count, self.total_s + later.total_s
        self.longest_s = max(self.longest_s, later.longest_s)


def _figures(length_s: Floats) -> tuple[int, float, float]:
    return len(length_s), float(length_s.sum()), float(length_s.max())
