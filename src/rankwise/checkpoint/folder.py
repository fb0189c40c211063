"""A checkpoint's files, in a folder or at an fsspec URL."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from rankwise.checkpoint.errors import CheckpointError
from rankwise.core.errors import RankwiseError
from rankwise.core.files import reason_of, sync_folder
from rankwise.core.urls import put_whole, without_secrets

_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE
Location = str | os.PathLike[str]
# Fills a buffer from an offset, and says whether the file reached that far.
Fill = Callable[[int, memoryview], bool]


class Folder:
    def __init__(self, location: Location) -> None:
        self._root: str
        self.url = os.fspath(location)
        self.name = without_secrets(self.url).rstrip("/") or self.url
        with self.explained("use"):
            local = "://" not in self.url
            self._files, self._root = (
                (LocalFileSystem(), str(Path(self.url).expanduser().absolute()))
                if local
                else fsspec.core.url_to_fs(self.url)
            )
        self._local = isinstance(self._files, LocalFileSystem)

    def inside(self, name: str) -> "Folder":
        return Folder(self._address(name) if self._local else f"{self.url.rstrip('/')}/{name}")

    @contextmanager
    def explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except RankwiseError:
            raise
        except Exception as error:  # each store has errors of its own
            raise CheckpointError(f"Cannot {verb} {self.name}: {reason_of(error)}.") from error

    def _address(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"

    def names(self) -> list[str]:
        with self.explained("list"):
            self._files.invalidate_cache()
            with suppress(FileNotFoundError, NotADirectoryError):
                found = os.listdir(self._root) if self._local else self._files.ls(self._root, detail=False)  # noqa: PTH208
                return [each.rstrip("/").rpartition("/")[2] for each in found]
        return []

    def size(self, name: str) -> int | None:
        """None if it is not there."""
        with self.explained("read"), suppress(FileNotFoundError, NotADirectoryError):
            self._files.invalidate_cache()
            return Path(self._address(name)).stat().st_size if self._local else self._files.size(self._address(name))
        return None

    def modified_s(self, name: str) -> float:
        with self.explained("read"):
            self._files.invalidate_cache()
            return self._files.modified(self._address(name)).timestamp()

    @contextmanager
    def reading(self, name: str) -> Iterator[Fill]:
        def remote(offset: int, into: memoryview) -> bool:
            with self.explained("read"):
                data = (
                    self._files.cat_file(self._address(name), start=offset, end=offset + len(into))
                    if len(into)
                    else b""
                )
            into[: len(data)] = data
            return len(data) == len(into)

        def local(offset: int, into: memoryview) -> bool:
            with self.explained("read"):
                file.seek(offset)
                while len(into) and (count := file.readinto(into)):
                    into = into[count:]
            return not len(into)

        if not self._local:
            yield remote
            return
        with self.explained("read"):
            file = Path(self._address(name)).open("rb", buffering=0)  # noqa: SIM115
        with file:
            yield local

    @contextmanager
    def creating(self, name: str) -> Iterator[BinaryIO]:
        """It is on stable storage when the block ends."""
        with self.explained("write to"):
            self._make()
            address = self._address(name)
            with Path(address).open("xb") if self._local else self._files.open(address, "wb") as file:
                yield file
                if self._local:
                    file.flush()
                    os.fsync(file.fileno())

    def _make(self) -> None:
        if not hasattr(self._files, "split_path"):  # on an object store that would make a bucket
            self._files.makedirs(self._root, exist_ok=True)

    def touch(self, name: str) -> None:
        """An empty file, with the time of now."""
        with self.explained("write to"):
            self._make()
            self._files.pipe_file(self._address(name), b"")

    def hurry(self, file: BinaryIO) -> None:
        """Has the disk start on what is written so far, so that the final sync has little left to wait for."""
        if self._local and sys.platform == "linux":
            whole = ctypes.c_int64(0)
            ctypes.CDLL(None).sync_file_range(file.fileno(), whole, whole, _START_WRITING)

    def replace(self, name: str, content: bytes) -> None:
        """At once."""
        with self.explained("write to"):
            if not self._local:
                return put_whole(self._files, self._address(name), content)
            with self.creating(partial := f"{name}.{os.urandom(4).hex()}.partial") as file:
                file.write(content)
            sync_folder(Path(self._root))  # the data files' names, before anything points to them
            Path(self._address(partial)).replace(self._address(name))
            sync_folder(Path(self._root))
        return None

    def remove(self, name: str) -> None:
        with self.explained("clean"), suppress(FileNotFoundError):
            self._files.rm_file(self._address(name))

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            if self._local:
                Path(self._root).rmdir()
