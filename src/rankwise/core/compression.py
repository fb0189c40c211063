"""A file's text as a stream of UTF-8 chunks, however it was compressed or encoded."""

import codecs
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import chain
from typing import BinaryIO, cast

from isal import igzip_lib

from rankwise.core.errors import RankwiseError
from rankwise.core.files import reason_of

# Small enough that a chunk and the objects decoded from it stay in the processor's cache.
CHUNK_BYTES = 1 << 18
# Real traces expand 8 to 40 times.
MOST_EXPANSION = 500

Opener = Callable[[], AbstractContextManager[BinaryIO]]

_GZIP, _ZSTD, _ZSTD_SKIPPABLE = b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\x2a\x4d\x18"


class BrokenStreamError(Exception):
    """The compressed data is corrupt, or past the limit, from here on. The chunks before it were delivered."""


class _Input:
    """A file that is read straight through, as a web server may allow nothing else."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.magic = self._unread = file.read(4)
        self.count = len(self.magic)

    def read(self, size: int) -> bytes:
        data = self._file.read(max(size - len(self._unread), 0))
        self.count += len(data)
        data, self._unread = self._unread + data, b""
        return data


def text_chunks(raw: BinaryIO, most_expansion: int = MOST_EXPANSION) -> Iterator[bytes]:
    return _transcoded(byte_chunks(raw, most_expansion))


def byte_chunks(raw: BinaryIO, most_expansion: int = MOST_EXPANSION) -> Iterator[bytes]:
    file = _Input(raw)
    if file.magic.startswith(_GZIP):
        return _bounded(_gunzip(file), file, most_expansion)
    if file.magic == _ZSTD or file.magic[1:] == _ZSTD_SKIPPABLE:
        return _bounded(_unzstd(file), file, most_expansion)
    return iter(lambda: file.read(CHUNK_BYTES), b"")


def whole_text(opener: Opener, name: str, most_bytes: int) -> bytes:
    """Stops as soon as it passes the limit."""
    text = bytearray()
    try:
        with opener() as file:
            for chunk in text_chunks(file):
                text += chunk
                if len(text) > most_bytes:
                    raise RankwiseError(f"{name} is over the limit of {most_bytes / 2**20:g} MiB. Split it.")
    except (OSError, BrokenStreamError) as error:
        raise RankwiseError(f"{name} cannot be read: {reason_of(error)}.") from None
    return bytes(text)


def as_utf8(text: bytes, name: str) -> str:
    """For a file in which a wrong character would change a name or a pattern."""
    try:
        return text.decode()
    except UnicodeDecodeError as error:
        line = text.count(b"\n", 0, error.start) + 1
        raise RankwiseError(f"{name}, line {line}: it is not UTF-8 text. Save it as UTF-8.") from None


def whole_lines(chunks: Iterator[bytes], size: int, longest_line: int) -> Iterator[bytes]:
    """Blocks of about `size` bytes that end where a line does. Only a line longer than the longest is cut."""
    parts: list[bytes] = []
    held = 0
    try:
        for chunk in chunks:
            parts.append(chunk)
            held += len(chunk)
            cut = chunk.rfind(b"\n") + 1 if held < size + longest_line else len(chunk)
            if held >= size and cut:
                parts[-1], rest = chunk[:cut], chunk[cut:]
                yield b"".join(parts)
                parts, held = [rest], len(rest)
    except BrokenStreamError:
        yield b"".join(parts)
        raise
    yield b"".join(parts)


def _bounded(chunks: Iterator[bytes], file: _Input, most_expansion: int) -> Iterator[bytes]:
    total = 0
    for chunk in chunks:
        if (total := total + len(chunk)) > most_expansion * file.count:
            raise BrokenStreamError(f"it expands past the limit of {most_expansion} times its size")
        yield chunk


def _gunzip(file: _Input) -> Iterator[bytes]:
    pending = file.read(CHUNK_BYTES)
    while pending.startswith(_GZIP):  # pigz and `cat` write several members
        member = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
        while not member.eof:
            if member.needs_input and not pending:
                pending = file.read(CHUNK_BYTES)
            try:
                text = member.decompress(pending, CHUNK_BYTES)
            except igzip_lib.IsalError as error:  # type: ignore[misc]
                raise BrokenStreamError("its gzip data is corrupt") from error
            if not text and not pending and member.needs_input:
                return
            pending = b""
            yield text
        pending = member.unused_data + file.read(2)


def _unzstd(file: _Input) -> Iterator[bytes]:
    import zstandard

    reader = zstandard.ZstdDecompressor(max_window_size=1 << 31).stream_reader(
        cast(BinaryIO, file), read_across_frames=True
    )
    try:
        while text := reader.read(CHUNK_BYTES):
            yield text
    except zstandard.ZstdError as error:
        raise BrokenStreamError("its zstd data is corrupt") from error


def _transcoded(chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = b""
    for chunk in chunks:
        first += chunk
        if len(first) >= 4:
            break
    encoding = json.detect_encoding(first)  # PowerShell's `>` and Notepad's "Unicode" write UTF-16
    # With no byte-order mark its answer holds only for JSON. A log may start with zero bytes for other reasons.
    is_unfounded = encoding.endswith(("-le", "-be")) and first[:2].strip(b"\0") not in (b"{", b"[")
    if encoding.startswith("utf-8") or is_unfounded:
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from chunks
    else:
        yield from (text.encode() for text in codecs.iterdecode(chain([first], chunks), encoding, "replace"))
