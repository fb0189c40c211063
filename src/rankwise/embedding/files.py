"""A table's folder: its settings, its lock, and the journal that says which slot of `rows` holds each id."""

import fcntl
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64_digest

from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic, sync_folder

VERSION = 1
ENTRY = np.dtype([("id", "<i8"), ("slot", "<i4")])


class TableError(RankwiseError):
    """A table cannot be opened or used in this way."""


class Settings(msgspec.Struct, frozen=True):
    dim: int
    state_width: int = 0
    seed: int = 0
    init_scale: float = 0.0
    version: int = VERSION


class Files:
    def __init__(self, folder: Path, given: dict[str, Any]) -> None:
        """`given` has the settings that the user named. They make a new table, and must match an old one."""
        self.folder, self.entries, self._process = folder, 0, os.getpid()
        if "dim" not in given and not (folder / "table.json").exists():
            raise TableError(f"There is no table in {folder}. Give dim to make one.")
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / "table.json").exists() and any(
            each.stat().st_size for each in folder.iterdir() if each.name[0] != "."
        ):
            raise TableError(f"{folder} holds other files, and no table.json. Choose an empty folder.")
        self.rows = (folder / "rows").open("a+b" if not (folder / "rows").exists() else "r+b", buffering=0)
        try:
            fcntl.flock(self.rows, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.fcntl(self.rows, fcntl.F_SETFL, 0)  # or every write would go to the end
            self.settings = self._settings(given)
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

    def _settings(self, given: dict[str, Any]) -> Settings:
        path = self.folder / "table.json"
        if not path.exists():
            self._replace("journal", b"")
            self._replace(path.name, msgspec.json.encode(Settings(**{"init_scale": given["dim"] ** -0.5} | given)))
        try:
            found = msgspec.json.decode(path.read_bytes(), type=Settings)
        except msgspec.DecodeError as error:
            raise TableError(f"{path} is damaged: {error}. Restore the table from a checkpoint.") from None
        if found.version > VERSION:
            raise TableError(f"The table in {self.folder} was made by a later rankwise. Upgrade to open it.")
        for name, value in given.items():
            if getattr(found, name) != value:
                raise TableError(
                    f"The table in {self.folder} has {name}={getattr(found, name)}, not {value}. Leave it out, or "
                    "use another folder."
                )
        return found

    def adopt(self, seed: int, init_scale: float) -> None:
        self.settings = msgspec.structs.replace(self.settings, seed=seed, init_scale=init_scale)
        self._replace("table.json", msgspec.json.encode(self.settings))

    def _replace(self, name: str, *contents: Any) -> None:
        with atomic(self.folder / name) as file:
            file.writelines(contents)
            file.flush()
            os.fsync(file.fileno())
        sync_folder(self.folder)

    def commits(self) -> Iterator[np.ndarray]:
        """A commit is a count, its checksum, the entries and theirs. One that was cut short is dropped."""
        with (self.folder / "journal").open("rb") as file:
            size, self._end = os.fstat(file.fileno()).st_size, 0
            while len(head := file.read(16)) == 16 and any(head):
                (count,) = struct.unpack("<Q", head[:8])
                sound = xxh3_64_digest(head[:8]) == head[8:]
                if sound and file.tell() + count * ENTRY.itemsize + 8 > size:
                    break
                if not sound or xxh3_64_digest(body := file.read(count * ENTRY.itemsize)) != file.read(8):
                    raise TableError(
                        f"{file.name} is damaged at byte {self._end:,}. Restore the table from a checkpoint."
                    )
                self._end, self.entries = file.tell(), self.entries + count
                yield np.frombuffer(body, ENTRY)

    def commit(self, ids: np.ndarray, slots: np.ndarray, whole: bool) -> None:
        """The rows must have been written."""
        entries = np.empty(len(ids), ENTRY)
        entries["id"], entries["slot"] = ids, slots
        count, body = struct.pack("<Q", len(ids)), entries.view(np.uint8).data
        parts = (count, xxh3_64_digest(count), body, xxh3_64_digest(body))
        os.fsync(self.rows.fileno())
        if whole:
            self._replace("journal", *parts)
            self._end = self.entries = 0
        else:
            with (self.folder / "journal").open("r+b") as file:
                file.truncate(file.seek(self._end))
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
        self._end, self.entries = self._end + sum(map(len, parts)), self.entries + len(ids)
