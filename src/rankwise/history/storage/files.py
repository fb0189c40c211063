"""The files of a store, in a folder or at an fsspec URL. Each appears whole or not at all, and never changes."""

import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic, cache_folder, reason_of, sync_folder
from rankwise.core.urls import put_whole, without_secrets
from rankwise.history.storage.rows import digest

VERSION = 1
PREFIX = f"v{VERSION}-"
_NAME = re.compile(r"v(\d+)-[0-9a-z-]+\.(?:parquet|json)")


class GoneError(RankwiseError):
    """A file vanished after it was listed, as happens during a compaction."""


class StoreFiles:
    """Files are named `FOLDER/NAME`."""

    def __init__(self, url: str) -> None:
        self.name = without_secrets(url)
        with self._explained():
            if "://" in url:
                self._files, self._root = fsspec.core.url_to_fs(url)
            else:
                self._files, self._root = LocalFileSystem(), os.path.abspath(os.path.expanduser(url))  # noqa: PTH100, PTH111
        self._local = isinstance(self._files, LocalFileSystem)
        self._copies = Path(self._root) if self._local else cache_folder() / "history" / digest(url, 16)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RankwiseError:
            raise
        except ImportError as error:
            raise RankwiseError(
                f"Cannot use {self.name}: {error}. For S3, run: pip install 'rankwise[remote]'"
            ) from None
        except Exception as error:  # each store has errors of its own
            # s3fs has an error of its own for a file that was removed or written again while it was open.
            gone = isinstance(error, FileNotFoundError) or type(error).__name__ == "FileExpired"
            message = f"Cannot use the store {self.name}: {reason_of(error)}. Check the address and your access."
            raise (GoneError if gone else RankwiseError)(message) from None

    def _address(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"

    def list(self, folder: str) -> dict[str, int]:
        """Sizes by name."""
        with self._explained():
            self._files.invalidate_cache()
            try:
                if self._local:  # fsspec's listing fails as a whole if a file vanishes during it
                    found = dict(_sizes(self._address(folder)))
                else:
                    entries = self._files.ls(self._address(folder), detail=True)
                    found = {each["name"].rpartition("/")[2]: each["size"] for each in entries}
            except FileNotFoundError:
                return {}
        versions = {name: int(own[1]) for name in found if (own := _NAME.fullmatch(name))}
        if max(versions.values(), default=0) > VERSION:
            raise RankwiseError(f"A later rankwise has written to {self.name}. Upgrade to use it.")
        return {f"{folder}/{name}": found[name] for name in sorted(versions)}

    def has(self, name: str) -> bool:
        with self._explained():
            self._files.invalidate_cache()
            return bool(self._files.exists(self._address(name)))

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        with self._explained(), self._files.open(self._address(name), "rb") as file:
            yield file

    def put(self, name: str, content: BinaryIO) -> None:
        content.seek(0)
        with self._explained():
            if self._local:
                with atomic(self._address(name)) as file:
                    shutil.copyfileobj(content, file)
                    file.flush()
                    os.fsync(file.fileno())
                sync_folder(Path(self._address(name)).parent)
            else:
                put_whole(self._files, self._address(name), content.read())

    def remove(self, name: str) -> None:
        with self._explained(), suppress(FileNotFoundError):
            self._files.rm_file(self._address(name))

    def local(self, sizes: dict[str, int]) -> dict[str, Path]:
        """Paths on this machine. Remote files are fetched into the cache, once."""
        paths = {name: self._copies / name for name in sizes}

        def fetch(name: str) -> None:
            if not paths[name].exists() or paths[name].stat().st_size != sizes[name]:
                with self._explained():
                    content = self._files.cat_file(self._address(name))
                with atomic(paths[name]) as file:
                    file.write(content)

        if not self._local:
            with ThreadPoolExecutor(16) as pool:
                [*pool.map(fetch, sizes)]
        return paths

    def forget_all_but(self, names: dict[str, int]) -> None:
        """Drops the cached copies of tables that the store no longer has."""
        for path in () if self._local else self._copies.glob("*/*.parquet"):
            if f"{path.parent.name}/{path.name}" not in names:
                path.unlink(missing_ok=True)


def _sizes(folder: str) -> Iterator[tuple[str, int]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                yield entry.name, entry.stat().st_size
