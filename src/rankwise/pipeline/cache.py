"""Keeps rank summaries between runs, in the user's cache folder.

An entry is used only if the trace, the options and rankwise's own code are as they were, and its checksum holds.
Anything else is a miss, so no entry ever needs migrating, and a cache that cannot be written is no error.
"""

import hashlib
import io
import pickle
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from isal.isal_zlib import crc32

from rankwise.analysis.rank.summary import RankSummary
from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic, cache_folder
from rankwise.inputs.sources import Source

MOST_BYTES = 8 << 30

_MAGIC = b"rankwise summary 1\n"
_SUFFIX = ".summary"
_SAMPLE_BYTES = 1 << 14
_SUMMARISING = ("core", "traces", "analysis/rank")
_NUMPY = {"dtype", "ndarray", "_reconstruct", "_frombuffer", "scalar"}


@cache
def code_version() -> str:
    """Changes with any of the code that makes a summary."""
    package = Path(__file__).parents[1]
    files = sorted(path for folder in _SUMMARISING for path in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


class _SummaryUnpickler(pickle.Unpickler):
    """Builds arrays and rankwise's plain records, and calls nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "range") or (
            name in _NUMPY and module.partition(".")[0] == "numpy" and _is_core(module)
        ):
            return super().find_class(module, name)
        if (
            module.startswith(tuple(f"rankwise.{folder.replace('/', '.')}." for folder in _SUMMARISING))
            and "." not in name
        ):
            found = super().find_class(module, name)
            own = isinstance(found, type) and found.__module__ == module
            if own and (is_dataclass(found) or issubclass(found, tuple | Enum)):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} has no place in a summary")


def _is_core(module: str) -> bool:
    return module.replace("._core", ".core") in ("numpy", "numpy.core.multiarray", "numpy.core.numeric")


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
            self._keys[source.name] = key = _MAGIC + _digest(
                source.size_bytes, source.stamp, _ends(source), *self._identity(source)
            )
            entry = self._entry(source).read_bytes()
            payload = entry[len(key) + 4 :]
            if not entry.startswith(key + crc32(payload).to_bytes(4)):
                return None
            summary = _SummaryUnpickler(io.BytesIO(payload)).load()
        except Exception:  # a damaged pickle can raise anything
            return None
        return summary if isinstance(summary, RankSummary) else None

    def put(self, source: Source, summary: RankSummary) -> None:
        if source.name in self._keys:
            payload = pickle.dumps(summary, 5)
            with suppress(RankwiseError), atomic(self._entry(source)) as file:
                file.write(self._keys[source.name] + crc32(payload).to_bytes(4) + payload)
                self._grew = True

    def prune(self) -> None:
        """Removes the oldest entries, once there are more than the limit."""
        with suppress(OSError):
            entries = [(path.stat(), path) for path in self._folder.glob(f"*{_SUFFIX}")] if self._grew else []
            total = 0
            for status, path in sorted(entries, key=lambda each: -each[0].st_mtime):
                if (total := total + status.st_size) > MOST_BYTES:
                    path.unlink()

    def _identity(self, source: Source) -> tuple[object, ...]:
        return source.address, source.name * bool(source.filesystem), self._step_marker, code_version(), np.__version__

    def _entry(self, source: Source) -> Path:
        return self._folder / (_digest(*self._identity(source)[:3]).hex()[:32] + _SUFFIX)


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


def _ends(source: Source) -> int:
    """For file systems with coarse or false times. The end of a gzip file holds a checksum of all of it."""
    if source.filesystem is not None:
        return 0
    with source.open() as file:
        head = file.read(_SAMPLE_BYTES)
        file.seek(max(source.size_bytes - _SAMPLE_BYTES, 0))
        return crc32(head + file.read(_SAMPLE_BYTES))
