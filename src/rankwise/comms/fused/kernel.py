"""The shared-memory all-reduce. All add in the order of the ranks and then the bias, so all get the same bits."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit

from rankwise.comms.fused import intrinsics, layout
from rankwise.comms.fused.intrinsics import (
    load_acquire,
    narrow,
    pointer,
    sched_yield,
    store_release,
    usleep,
    widen,
)
from rankwise.comms.fused.layout import (
    BASE,
    BFLOAT16,
    BIAS_BYTES,
    BLOCK,
    CHUNK_BYTES,
    CHUNKS,
    DONE,
    FLOAT32,
    LINE_BYTES,
    LINES,
    MISMATCH,
    OFFSET,
    PEER,
    RANK,
    RANKS,
    SCRATCH,
    SIGNATURE,
    SPINS,
    STAGE,
    WAITING,
    WINDOW,
)

_YIELDS, _NAPS, _NAP_US = 3000, 400, 50  # and then back to Python, about every 50 ms
# From here on, with three ranks or more, each sums one part and they exchange the parts.
_TWO_SHOT_BYTES = 1 << 15
_POST, _REDUCE, _GATHER = range(3)

_ASKING = -1
_BUILT_FROM = zlib.crc32(b"".join(Path(each.__file__ or "").read_bytes() for each in (layout, intrinsics)))

_compiled = njit(nogil=True, error_model="numpy")
_header_bytes, _side_bytes = _compiled(layout.header_bytes), _compiled(layout.side_bytes)


@_compiled
def _all_reached(state: Any, flag: int) -> bool:
    tries = 0
    for peer in range(state[RANKS]):
        while load_acquire(state[BASE] + LINES + peer * LINE_BYTES) < flag:
            tries += 1
            if tries > state[SPINS] + _YIELDS + _NAPS:
                state[PEER] = peer
                return False
            if tries > state[SPINS] + _YIELDS:
                usleep(np.uint32(_NAP_US))
            elif tries > state[SPINS]:
                sched_yield()
    return True


@_compiled
def _copy(target: int, source: int, count: int, like: Any) -> None:
    """Into lines that a peer has just read, plain vector stores were quicker than memcpy."""
    out, values = pointer(target, like), pointer(source, like)
    for index in range(count):
        out[index] = values[index]


@_compiled
def _post_bias(target: int, bias: int, period: int, offset: int, count: int, like: Any, width: int) -> int:
    """Writes the bias as this chunk meets it, in float32, and returns after how many elements that repeats."""
    window = min((BLOCK + period - 1) // period * period, count)
    done = 0
    while done < window:
        at = (offset + done) % period
        run = min(period - at, window - done)
        source, out = pointer(bias + at * width, like), pointer(target + done * 4, np.float32(0))
        for index in range(run):
            out[index] = widen(source[index])
        done += run
    return window


@_compiled
def _reduce(state: Any, side: int, data: int, first: int, last: int, window: int, like: Any, width: int) -> None:
    """Sums elements `first` to `last` of a chunk into `data`, in blocks that stay in the first-level cache."""
    total, ranks, slots = pointer(state[SCRATCH], np.float32(0)), state[RANKS], side + BIAS_BYTES
    while first < last:
        in_bias = first % window if window else 0
        run = min(BLOCK, last - first, window - in_bias if window else BLOCK)
        one, two = pointer(slots + first * width, like), pointer(slots + CHUNK_BYTES + first * width, like)
        out, bias = pointer(data + first * width, like), pointer(side + in_bias * 4, np.float32(0))
        first += run
        if ranks == 2:  # the order of two terms does not matter, and the peer is pulling this rank's slot away
            theirs = one if state[RANK] else two
            if window:
                for index in range(run):
                    out[index] = narrow(widen(out[index]) + widen(theirs[index]) + bias[index], like)
            else:
                for index in range(run):
                    out[index] = narrow(widen(out[index]) + widen(theirs[index]), like)
            continue
        for index in range(run):
            total[index] = widen(one[index]) + widen(two[index])
        for rank in range(2, ranks):
            more = pointer(slots + rank * CHUNK_BYTES + (first - run) * width, like)
            for index in range(run):
                total[index] += widen(more[index])
        if window:
            for index in range(run):
                total[index] += bias[index]
        for index in range(run):
            out[index] = narrow(total[index], like)


@_compiled
def _run(
    state: Any, data: int, count: int, signature: int, bias: int, period: int, wide_bias: bool, like: Any, width: int
) -> int:
    rank, ranks, lines = state[RANK], state[RANKS], state[BASE] + LINES
    line = lines + rank * LINE_BYTES
    while True:
        offset, parity, flag = state[OFFSET], state[CHUNKS] & 1, 2 * state[CHUNKS] + 1
        length, chunk = min(count - offset, CHUNK_BYTES // width), data + offset * width
        side = state[BASE] + _header_bytes(ranks) + parity * _side_bytes(ranks)
        slot = side + BIAS_BYTES + rank * CHUNK_BYTES
        part = ((length + ranks - 1) // ranks + 63) // 64 * 64
        if state[STAGE] == _POST:
            _copy(slot, chunk, length, like)
            window = min(period, 0)
            if period > 0 and length and wide_bias:
                window = _post_bias(side, bias, period, offset, length, np.float32(0), 4)
            elif period > 0 and length:
                window = _post_bias(side, bias, period, offset, length, like, width)
            words = pointer(line, np.int64(0))
            words[SIGNATURE + parity], words[WINDOW + parity] = signature, window
            store_release(line, flag)
            state[STAGE] = _REDUCE
        if state[STAGE] == _REDUCE:
            if not _all_reached(state, flag):
                return WAITING
            window = pointer(lines, np.int64(0))[WINDOW + parity]
            for peer in range(ranks):
                words = pointer(lines + peer * LINE_BYTES, np.int64(0))
                if words[SIGNATURE + parity] != signature or (words[WINDOW + parity] and not window):
                    state[CHUNKS], state[OFFSET], state[STAGE] = state[CHUNKS] + 1, 0, _POST
                    return MISMATCH
            if ranks == 2 or length * width < _TWO_SHOT_BYTES:
                _reduce(state, side, chunk, 0, length, window, like, width)
            else:  # no peer reads a rank's own part of its slot before the second flag
                _reduce(state, side, slot, rank * part, min((rank + 1) * part, length), window, like, width)
                store_release(line, flag + 1)
                state[STAGE] = _GATHER
        if state[STAGE] == _GATHER:
            if not _all_reached(state, flag + 1):
                return WAITING
            for peer in range(ranks):
                start, theirs = peer * part * width, side + BIAS_BYTES + peer * CHUNK_BYTES
                _copy(chunk + start, theirs + start, min(part, length - peer * part), like)
        state[CHUNKS], state[OFFSET], state[STAGE] = state[CHUNKS] + 1, offset + length, _POST
        if offset + length >= count:
            state[OFFSET] = 0
            return DONE


@njit("int64(int64, int64, int64, int64, int64, int64, int64, boolean)", nogil=True, cache=True)
def all_reduce(
    state_at: int, data: int, count: int, dtype: int, signature: int, bias: int, period: int, wide_bias: bool
) -> int:
    """On WAITING, call it again with the same arguments, and it goes on where it was."""
    if dtype == _ASKING:
        return _BUILT_FROM
    state = pointer(state_at, np.int64(0))
    if dtype == FLOAT32:
        return _run(state, data, count, signature, bias, period, wide_bias, np.float32(0), np.int64(4))
    if dtype == BFLOAT16:
        return _run(state, data, count, signature, bias, period, wide_bias, np.uint16(0), np.int64(2))
    return _run(state, data, count, signature, bias, period, wide_bias, np.int16(0), np.int64(2))


# Numba's cache watches this file alone, and a kernel built for another layout would write out of bounds.
if all_reduce(0, 0, 0, _ASKING, 0, 0, 0, False) != _BUILT_FROM:
    all_reduce.recompile()
