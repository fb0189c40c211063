"""Reads pickles of plain containers, and runs nothing from them."""

import gc
import io
import pickle
import pickletools
from collections.abc import Iterator
from itertools import chain
from typing import Any, NoReturn

_PLAIN = (
    "PROTO FRAME STOP MARK NONE NEWTRUE NEWFALSE BININT BININT1 BININT2 LONG1 BINFLOAT BINUNICODE SHORT_BINUNICODE "
    "BINBYTES SHORT_BINBYTES BINSTRING SHORT_BINSTRING EMPTY_LIST APPEND APPENDS EMPTY_DICT SETITEM SETITEMS "
    "EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3 BINPUT LONG_BINPUT MEMOIZE BINGET LONG_BINGET"
)
# By opcode: the bytes of its argument, or minus the bytes of that argument's length.
_ARGUMENT = {
    ord(op.code): {pickletools.TAKEN_FROM_ARGUMENT1: -1}.get(op.arg.n, max(op.arg.n, 0) or -4) if op.arg else 0
    for op in pickletools.opcodes
    if op.name in _PLAIN.split()
}
_NAMES = {ord(op.code): op.name for op in pickletools.opcodes}
_STOP, _MEMO = ord("."), ord("r")
_TUPLES = frozenset(b"t\x85\x86\x87")
_CLOSE_A_CONTAINER = frozenset(b"aesu")
# Python hashes a nested tuple by recursion, with no check of its own.
_MOST_NESTED_TUPLES = 20
_MOST_WALKED_BYTES = 2 << 20  # which takes a tenth of a second


class NotPlainError(ValueError):
    """The pickle is damaged, or holds more than data."""


def load_plain(data: bytes) -> Any:
    _check(data)
    try:
        return pickle.loads(data, encoding="latin-1")
    except Exception as error:  # a damaged pickle raises nearly anything
        raise NotPlainError("it is damaged") from error


def load_plain_stream(chunks: Iterator[bytes]) -> Any:
    """For a pickle of any size. A large one's opcodes would take ten times as long to walk as to load.

    So it is loaded by an unpickler that knows no class or function, and can call none. One that was made to do so
    can still exhaust the process's memory or stack, which is a reason to load it in a worker.
    """
    start = bytearray()
    for chunk in chunks:
        start += chunk
        if len(start) > _MOST_WALKED_BYTES:
            break
    else:
        return load_plain(bytes(start))
    was_collecting = gc.isenabled()
    gc.disable()  # it would search the growing heap again and again, which doubles the time
    try:
        return _PlainUnpickler(io.BufferedReader(_Chunks(chain([bytes(start)], chunks)))).load()
    except (NotPlainError, MemoryError, OSError):
        raise
    except Exception as error:
        is_cut = isinstance(error, EOFError) or "truncated" in str(error)
        raise NotPlainError("it ends early" if is_cut else "it is damaged") from error
    finally:
        if was_collecting:
            gc.enable()


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise NotPlainError("it holds more than plain data (a class or function), which is never loaded")


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def _check(data: bytes) -> None:
    """Walks the opcodes first, so that none that names or builds an object is ever carried out."""
    position = tuples = 0
    while position < len(data) and (code := data[position]) != _STOP:
        if (size := _ARGUMENT.get(code)) is None:
            named = f"it holds more than plain data ({_NAMES[code]}), which is never loaded" if code in _NAMES else None
            raise NotPlainError(named or "it is damaged")
        position += 1
        if size < 0:
            position += int.from_bytes(data[position : position - size], "little") - size
            continue
        if code in _TUPLES:
            tuples += 1
        elif code in _CLOSE_A_CONTAINER:
            tuples = 0
        # The unpickler would allocate a table of that many entries.
        if tuples > _MOST_NESTED_TUPLES or (
            code == _MEMO and int.from_bytes(data[position : position + 4], "little") > len(data)
        ):
            raise NotPlainError("it is damaged")
        position += size
    if position >= len(data):
        raise NotPlainError("it ends early")
