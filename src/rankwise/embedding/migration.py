"""Brings a table of version 1 to version 2, which has checksums.

The file of rows stays as it is. The migration reads it, and commits a new journal as any rewrite does, so a kill
leaves a whole table of one version or the other. Version 1 could not always tell damage from a kill. Where its files
leave that open, the table is refused, since checksums of a wrong reading would make it permanent.
"""

import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_digest

from rankwise.embedding import manifest
from rankwise.embedding.compiled import checksums
from rankwise.embedding.errors import TableError, damaged
from rankwise.embedding.files import ENTRY, Files
from rankwise.embedding.slots import Slots

_OLD_ENTRY = np.dtype([("id", "<i8"), ("slot", "<i4")])
_HEAD_BYTES, _DIGEST_BYTES = 16, 8
_BLOCK_BYTES = 8 << 20


def migrate(files: Files) -> None:
    if not files.journal.exists():
        raise damaged(files.folder, "the journal is missing")
    slots = Slots()
    for commit in _commits(files.journal):
        slots.place(commit["id"].copy(), commit["slot"].astype(np.int64), np.zeros(len(commit), np.uint32))
    slots.reclaim([slots.epoch])
    _check_size(files, slots.used)
    alive = slots.alive(slots.epoch)
    entries = np.empty(len(alive), ENTRY)
    entries["id"], entries["slot"] = slots.of["id"][alive], alive
    entries["checksum"] = _checksums(files, slots.used)[alive]
    files.rewrite(entries, (files.manifest.seed, files.manifest.init_scale))


def _commits(journal: Path) -> Iterator[np.ndarray]:
    """A commit of version 1 is a count, its checksum, the entries and theirs."""
    with journal.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        while len(head := file.read(_HEAD_BYTES)) == _HEAD_BYTES:
            start = file.tell() - _HEAD_BYTES
            if xxh3_64_digest(head[:8]) != head[8:]:
                # A power cut can leave zeros where a commit was to go.
                if any(head) or any(any(block) for block in iter(lambda: file.read(_BLOCK_BYTES), b"")):
                    raise damaged(journal, f"no commit starts at byte {start:,}")
                raise _ends_early(journal, start)
            body_bytes = struct.unpack("<Q", head[:8])[0] * _OLD_ENTRY.itemsize
            if file.tell() + body_bytes + _DIGEST_BYTES > size:
                raise _ends_early(journal, start)
            if xxh3_64_digest(body := file.read(body_bytes)) != file.read(_DIGEST_BYTES):
                raise damaged(journal, f"the commit at byte {start:,} has a wrong checksum")
            yield np.frombuffer(body, _OLD_ENTRY)


def _ends_early(journal: Path, whole_bytes: int) -> TableError:
    return TableError(
        f"{journal} ends inside a commit. Nothing was changed. If the file was damaged, restore it from a copy. If its "
        f"job was killed during that commit, go back to the one before with: truncate -s {whole_bytes} {journal}"
    )


def _check_size(files: Files, used: int) -> None:
    """The file may be longer than its committed rows after a kill, or because something else is wrong."""
    settings, size = files.manifest, os.fstat(files.rows.fileno()).st_size
    if size < used * settings.row_bytes:
        raise damaged(files.folder, f"the file of rows is shorter than {manifest.NAME} and the journal say")
    if size and not used:
        raise TableError(
            f"The journal in {files.folder} is empty, but the table has rows. Nothing was changed. Restore the journal "
            "from a copy, or remove the folder if its job was killed before its first commit."
        )
    if size == used * settings.row_bytes or size % (4 * used):
        return
    # The file fits the journal exactly at another width. The default scale tells which dim the table was made with.
    other_dim = size // (4 * used) - settings.state_width
    if size % settings.row_bytes or math.isclose(settings.init_scale, other_dim**-0.5):
        raise damaged(files.folder / manifest.NAME, f"the rows are {size // (4 * used)} wide, and it says otherwise")


def _checksums(files: Files, used: int) -> np.ndarray:
    row_bytes, found = files.manifest.row_bytes, np.empty(used, np.uint32)
    step = max(_BLOCK_BYTES // row_bytes, 1)
    for start in range(0, used, step):
        count = min(step, used - start)
        data = os.pread(files.rows.fileno(), count * row_bytes, start * row_bytes)
        found[start : start + count] = checksums(np.frombuffer(data, np.float32).reshape(count, -1).copy())
    return found
