"""Keeps rank summaries between runs, in the user's cache folder.

An entry is used only if the trace, the options and rankwise's own code are as they were, and its checksum holds.
Anything else is a miss, so no entry ever needs migrating, and a cache that cannot be written is no error.

An entry is one file: a key that digests all that it depends on, a CRC-32 of the rest, and the pickled summary.
"""

import hashlib
import io
import pickle
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from isal.isal_zlib import crc32

from rankwise.analysis.rank.summary import RankSummary
from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic, cache_folder
from rankwise.inputs.sources import Source
from rankwise.traces.nsight import copies

MOST_BYTES = 8 << 30

_MAGIC = b"rankwise summary 1\n"
_SUFFIX = ".summary"
_CHECKSUM_BYTES = 4
_SAMPLE_BYTES = 1 << 14  # from each end of a trace
# The code that makes a summary, and that defines the classes in it.
_SUMMARISING = ("core", "traces", "analysis/rank")
_SUMMARISING_PREFIXES = tuple(f"rankwise.{folder.replace('/', '.')}." for folder in _SUMMARISING)
# What a pickled array refers to. NumPy 2 renamed `core` to `_core`.
_NUMPY_MODULES = {
    "numpy",
    "numpy.core.multiarray",
    "numpy.core.numeric",
    "numpy._core.multiarray",
    "numpy._core.numeric",
}
_NUMPY_NAMES = {"dtype", "ndarray", "_reconstruct", "scalar"}


@cache
def code_version() -> str:
    """Changes with any of the code that makes a summary."""
    package = Path(__file__).parents[1]
    files = sorted(path for folder in _SUMMARISING for path in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


@cache
def _allowed(module: str, name: str) -> Any:
    if (module, name) == ("builtins", "range") or (module in _NUMPY_MODULES and name in _NUMPY_NAMES):
        return getattr(import_module(module), name)
    if module.startswith(_SUMMARISING_PREFIXES):
        found = getattr(import_module(module), name)
        # A name that the module only imports could reach any code.
        defined_there = isinstance(found, type) and found.__module__ == module
        if defined_there and (is_dataclass(found) or issubclass(found, tuple | Enum)):
            return found
    raise pickle.UnpicklingError(f"{module}.{name} has no place in a summary")


class _SummaryUnpickler(pickle.Unpickler):
    """Builds arrays and rankwise's plain records, and calls nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        return _allowed(module, name)


class SummaryCache:
    def __init__(self, step_marker: str | None) -> None:
        self._folder = cache_folder()
        self._step_marker = step_marker
        self._keys: dict[str, bytes] = {}
        self._grew = False

    def get(self, source: Source) -> RankSummary | None:
        """Also notes the file's state, which `put` stores with a summary made after this."""
        if source.stamp is None:
            return None
        try:
            key = self._keys[source.name] = self._key(source)
            entry = self._entry_path(source).read_bytes()
            payload = entry[len(key) + _CHECKSUM_BYTES :]
            if not entry.startswith(key + _checksum(payload)):
                return None
            summary = _SummaryUnpickler(io.BytesIO(payload)).load()
        except Exception:  # a damaged pickle can raise anything
            return None
        return summary if isinstance(summary, RankSummary) else None

    def put(self, source: Source, summary: RankSummary) -> None:
        if source.name in self._keys:
            payload = pickle.dumps(summary, protocol=4)  # an array from protocol 5 takes 300 bytes more
            with suppress(RankwiseError), atomic(self._entry_path(source)) as file:
                file.write(self._keys[source.name] + _checksum(payload) + payload)
                self._grew = True

    def prune(self) -> None:
        """Removes the oldest entries, once there are more than the limit."""
        if not self._grew:
            return
        with suppress(OSError):
            statuses = {path: path.stat() for path in self._folder.iterdir() if path.suffix in (_SUFFIX, copies.SUFFIX)}
            total_bytes = 0
            for path in sorted(statuses, key=lambda path: statuses[path].st_mtime, reverse=True):
                total_bytes += statuses[path].st_size
                if total_bytes > MOST_BYTES:
                    path.unlink()

    def _identity(self, source: Source) -> tuple[object, ...]:
        """Which summary this is. A newer one with the same identity takes its place."""
        url = source.name if source.filesystem else ""  # an address alone does not say which store it is in
        return source.address, url, self._step_marker, source.part

    def _key(self, source: Source) -> bytes:
        """Changes with anything that could change the summary."""
        content = (source.size_bytes, source.stamp, _checksum_of_ends(source))
        return _MAGIC + _digest(*content, *self._identity(source), code_version(), np.__version__)

    def _entry_path(self, source: Source) -> Path:
        return self._folder / (_digest(*self._identity(source)).hex()[:32] + _SUFFIX)


def _checksum(payload: bytes) -> bytes:
    return crc32(payload).to_bytes(_CHECKSUM_BYTES)


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


def _checksum_of_ends(source: Source) -> int:
    """For file systems with coarse or false times. The end of a gzip file holds a checksum of all of it."""
    if source.filesystem is not None:
        return 0
    with source.open() as file:
        head = file.read(_SAMPLE_BYTES)
        file.seek(max(source.size_bytes - _SAMPLE_BYTES, 0))
        return crc32(head + file.read(_SAMPLE_BYTES))
