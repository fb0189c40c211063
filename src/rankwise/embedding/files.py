"""A table's folder: its lock, its manifest, and the journal that gives each id's slot in `rows` and its checksum.

A commit syncs the rows, appends to the journal, and then replaces the manifest, which says how long the journal is.
So whatever lies beyond that length was cut short by a kill, and any other difference is damage. A journal that is
written afresh waits as `journal.new` until the manifest has its checksum.
"""

import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64

from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic, sync_folder
from rankwise.embedding import manifest
from rankwise.embedding.errors import TableError, damaged
from rankwise.embedding.manifest import Manifest

ENTRY = np.dtype([("id", "<i8"), ("slot", "<i4"), ("checksum", "<u4")])
_BLOCK_BYTES = ENTRY.itemsize << 20


class Files:
    def __init__(self, folder: Path, given: dict[str, Any]) -> None:
        """`given` has the settings that the user named. They make a new table, and must match an old one."""
        self.folder, self.journal, self._new_journal = folder, folder / "journal", folder / "journal.new"
        self._process, self._hash = os.getpid(), xxh3_64()
        if not (folder / manifest.NAME).exists():
            _make_room(folder, given)
        try:
            self.rows = (folder / "rows").open("r+b", buffering=0)
        except FileNotFoundError:
            raise damaged(folder, "the file of rows is missing") from None
        try:
            fcntl.flock(self.rows, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.manifest = self._read_or_start(given)
        except BlockingIOError:
            self.rows.close()
            raise TableError(
                f"The table in {folder} is open already. Close it there, or give each rank its own folder."
            ) from None
        except BaseException:
            self.rows.close()
            raise

    def close(self) -> None:
        """A forked child, such as a data loader's worker, shares the lock, and would otherwise keep it."""
        if not self.rows.closed and self._process == os.getpid():
            fcntl.flock(self.rows, fcntl.LOCK_UN)
        self.rows.close()

    @property
    def entry_count(self) -> int:
        return self.manifest.journal_bytes // ENTRY.itemsize

    def _read_or_start(self, given: dict[str, Any]) -> Manifest:
        path = self.folder / manifest.NAME
        if not path.exists():
            self.journal.touch()
            self._publish(Manifest(**{"init_scale": given["dim"] ** -0.5} | given))
        found = manifest.read(path)
        for name, value in given.items():
            if getattr(found, name) != value:
                raise TableError(
                    f"The table in {self.folder} has {name}={getattr(found, name)}, not {value}. Leave it out, or "
                    "use another folder."
                )
        return found

    def entries(self) -> Iterator[np.ndarray]:
        """All that are committed, in blocks. None is given before the whole journal has been checked."""
        if self._is_committed(self._new_journal):
            self._finish_rewrite()
        elif not self._is_committed(self.journal):
            raise damaged(self.journal, f"it is not the journal that {manifest.NAME} describes")
        return (np.frombuffer(block, ENTRY) for block in self._blocks(self.journal))

    def _blocks(self, path: Path) -> Iterator[bytes]:
        with path.open("rb") as file:
            while block := file.read(min(_BLOCK_BYTES, self.manifest.journal_bytes - file.tell())):
                yield block

    def _is_committed(self, path: Path) -> bool:
        if not path.exists():
            return False
        self._hash.reset()
        for block in self._blocks(path):
            self._hash.update(block)
        return self._hash.hexdigest() == self.manifest.journal_checksum

    def append(self, entries: np.ndarray) -> None:
        """Commits the entries, whose rows must have been written."""
        self._commit(self.journal, self.manifest, entries)

    def rewrite(self, entries: np.ndarray, initial: tuple[int, float]) -> None:
        """Commits these entries in place of all earlier ones, with the seed and the scale of unseen rows."""
        seed, init_scale = initial
        self._hash.reset()
        self._new_journal.touch()
        emptied = Manifest(self.manifest.dim, self.manifest.state_width, seed, init_scale)
        self._commit(self._new_journal, emptied, entries)
        self._finish_rewrite()

    def _commit(self, journal: Path, before: Manifest, entries: np.ndarray) -> None:
        os.fsync(self.rows.fileno())
        data = entries.view(np.uint8).data
        with journal.open("r+b") as file:
            file.truncate(file.seek(before.journal_bytes))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if journal == self._new_journal:
            sync_folder(self.folder)
        self._hash.update(data)
        length = before.journal_bytes + len(data)
        self._publish(msgspec.structs.replace(before, journal_bytes=length, journal_checksum=self._hash.hexdigest()))

    def _publish(self, new: Manifest) -> None:
        try:
            with atomic(self.folder / manifest.NAME) as file:
                file.write(manifest.encode(new))
                file.flush()
                os.fsync(file.fileno())
        except RankwiseError as error:
            raise TableError(str(error)) from None
        sync_folder(self.folder)
        self.manifest = new

    def _finish_rewrite(self) -> None:
        self._new_journal.replace(self.journal)
        sync_folder(self.folder)


def _make_room(folder: Path, given: dict[str, Any]) -> None:
    if folder.is_dir() and any(path.stat().st_size for path in folder.iterdir() if not path.name.startswith(".")):
        raise TableError(
            f"{folder} holds other files, and no {manifest.NAME}. Choose an empty folder, or restore that file."
        )
    if "dim" not in given:
        raise TableError(f"There is no table in {folder}. Give dim to make one.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "rows").touch()
