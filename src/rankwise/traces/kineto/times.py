"""Kineto's microseconds as exact integer nanoseconds.

Times are converted as doubles, a batch at once. A time since the epoch with decimals has more digits than a double
holds, so a batch that has such times is decoded again and converted from its text.
"""

import re
import struct
from decimal import Decimal

import numpy as np

from rankwise.core.arrays import NEVER, Floats, Ints
from rankwise.traces.kineto.events import SpanText, decode_times

# Below this many microseconds a double still tells nanoseconds apart. Relative timestamps stay under 7.9e12.
_EXACT_US = 2.0**43
_LATEST_US = 4e15  # the year 2096
_LONGEST_US = 1e12  # 11 days
_DECIMAL_TS = re.compile(rb'"ts"\s*:\s*"?\d+\.')
_SAMPLED_BYTES = 2048  # of a batch, in the search for a decimal point
_LEAST_TO_JUDGE_PADDING = 50  # timestamps
_PLAIN = re.compile(rb'"?(\d+)(?:\.(\d{1,3}))?"?')


class TimeReader:
    """Converts batch after batch, remembering how this file writes its times."""

    def __init__(self) -> None:
        self.unpadded: bool | None = None

    def read(self, starts_us: list[float], lengths_us: list[float], text: bytes) -> tuple[Ints, Ints]:
        """The starts and durations of the spans in this text. The start is NEVER where either is impossible."""
        ts, dur = _doubles(starts_us), _doubles(lengths_us)
        sane = (np.abs(ts) < _LATEST_US) & (dur >= 0) & (dur < _LONGEST_US)
        if not sane.all():
            ts, dur = np.where(sane, ts, 0), np.where(sane, dur, 0)
        whole = np.floor(ts)
        start = whole.astype(np.int64) * 1000 + np.rint((ts - whole) * 1000).astype(np.int64)
        length = np.rint(dur * 1000).astype(np.int64)
        # The doubles may have lost every fraction to rounding, so the text is searched as well.
        if ts.max() >= _EXACT_US and ((ts != whole).any() or _DECIMAL_TS.search(text, 0, _SAMPLED_BYTES)):
            written = [event for event in decode_times(text) if type(event) is SpanText]
            rows = np.flatnonzero(sane).tolist()
            starts = [bytes(written[row].ts) for row in rows]
            self._detect_padding(starts)
            start[rows] = [self._nanoseconds(number) for number in starts]
            length[rows] = [self._nanoseconds(bytes(written[row].dur)) for row in rows]
        start[~sane] = NEVER
        return start, length

    def _detect_padding(self, numbers: list[bytes]) -> None:
        """For two weeks of 2024 Kineto wrote 5 ns as `.5`: mostly three digits, some fewer, and never a leading 0."""
        if self.unpadded is not None or len(numbers) < _LEAST_TO_JUDGE_PADDING:
            return
        fractions = [found[2] for found in map(_PLAIN.fullmatch, numbers) if found and found[2]]
        with_three_digits = sum(len(fraction) == 3 for fraction in fractions)
        mostly_three = with_three_digits > len(numbers) / 2
        some_fewer = with_three_digits < len(fractions)
        leading_zero = any(len(fraction) > 1 and fraction.startswith(b"0") for fraction in fractions)
        self.unpadded = mostly_three and some_fewer and not leading_zero

    def _nanoseconds(self, number: bytes) -> int:
        if plain := _PLAIN.fullmatch(number):
            fraction = plain[2] or b"0"
            return int(plain[1]) * 1000 + int(fraction if self.unpadded else fraction.ljust(3, b"0"))
        return int(Decimal(number.strip(b'"').decode()) * 1000)


def _doubles(values: list[float]) -> Floats:
    return np.frombuffer(struct.pack(f"{len(values)}d", *values))  # twice as fast as np.array
