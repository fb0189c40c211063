"""Results, notes and compaction, with no lock.

A batch is in `results/` under its id, or in a file of `packs/` whose footer lists it. Compaction writes a pack before
it removes anything, and readers take each batch from one file, so a kill at any point leaves every batch there once.
"""

import io
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar, cast

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rankwise.core.errors import RankwiseError
from rankwise.history.storage.files import PREFIX, GoneError, StoreFiles
from rankwise.history.storage.rows import SCHEMA, Batch, digest

DEFAULT = ".rankwise/history"
Location = str | os.PathLike[str] | None
_PACK_BYTES, _GROUP_ROWS, _TRIES = 128 << 20, 120_000, 8
_Answer = TypeVar("_Answer")


class StoreFile(NamedTuple):
    name: str
    size_bytes: int
    batches: frozenset[str]
    repeated: frozenset[str]  # those that an earlier part has too


class Store:
    def __init__(self, location: Location = None) -> None:
        self.shelf = StoreFiles(os.fspath(location or os.environ.get("RANKWISE_STORE") or DEFAULT))
        self.name = self.shelf.name
        self._packed: dict[str, frozenset[str]] = {}

    def retrying(self, work: Callable[[], _Answer]) -> _Answer:
        for _ in range(_TRIES - 1):
            try:
                return work()
            except GoneError:
                continue
        return work()

    def add(self, batch: Batch) -> bool:
        """Whether it is new. Adding it again with results that are private hides the first copy of those."""
        name = f"results/{PREFIX}{batch.id}.parquet"
        if self.shelf.has(name) or self.retrying(lambda: any(batch.id in self._in(each) for each in self._packs())):
            positions = batch.table.filter(batch.table["private"])["position"].to_pylist()
            if len(positions) == len(batch.table):
                self.note("private", batch.id, {})
            elif positions:
                self.note("private-rows", f"{batch.id}-{digest(positions, 12)}", {"positions": positions})
            return False
        pq.write_table(batch.table, content := io.BytesIO(), compression="zstd", write_page_checksum=True)
        self.shelf.put(name, content)
        return True

    def _packs(self) -> dict[str, int]:
        """A listing is no snapshot: it can miss both a new pack and those that it replaces."""
        before, now = None, self.shelf.list("packs")
        while now != before:
            before, now = now, self.shelf.list("packs")
        return now

    def _in(self, name: str) -> frozenset[str]:
        if name.startswith("results/"):
            return frozenset([Path(name).stem.removeprefix(PREFIX)])
        if name not in self._packed:
            with self.shelf.open(name) as file:
                try:
                    self._packed[name] = frozenset(pq.read_metadata(file).metadata[b"batches"].decode().split())
                except (pa.ArrowException, KeyError, TypeError):
                    raise self.damaged(name) from None
        return self._packed[name]

    def damaged(self, name: str) -> RankwiseError:
        return RankwiseError(f"{name} in the store {self.name} is damaged. Restore it, or move it out of the store.")

    def parts(self) -> list[StoreFile]:
        # Before the packs, so that a file that is missed here is in a pack by the time of those.
        loose = self.shelf.list("results")
        seen: set[str] = set()
        parts = []
        for name, size in (*sorted(self._packs().items(), key=lambda each: -each[1]), *loose.items()):
            parts.append(StoreFile(name, size, self._in(name), frozenset(self._in(name) & seen)))
            seen |= parts[-1].batches
        return parts

    def has_private(self, part: StoreFile) -> bool:
        with self.shelf.open(part.name) as file:
            return bool(pc.any(pq.read_table(file, columns=["private"])["private"]).as_py())

    def hidden_rows(self) -> pa.Table:
        """The `batch` and `position` of results that were hidden one by one."""
        rows = [
            {"batch": key.partition("-")[0], "position": position}
            for key, note in self.notes("private-rows").items()
            for position in note["positions"]
        ]
        return pa.Table.from_pylist(rows, pa.schema([SCHEMA.field("batch"), SCHEMA.field("position")]))

    def note(self, kind: str, key: str, content: dict[str, Any]) -> None:
        self.shelf.put(f"{kind}/{PREFIX}{key}.json", io.BytesIO(json.dumps(content).encode()))

    def note_keys(self, kind: str) -> list[str]:
        return [Path(name).stem.removeprefix(PREFIX) for name in self.shelf.list(kind)]

    def notes(self, kind: str) -> dict[str, Any]:
        found = {}
        for name, path in self.shelf.local(self.shelf.list(kind)).items():
            try:
                found[Path(name).stem.removeprefix(PREFIX)] = json.loads(path.read_bytes())
            except (OSError, ValueError):
                raise self.damaged(name) from None
        return found

    def compact(self) -> tuple[int, int]:
        """The number of files before and after."""
        before = len(self.retrying(self.parts))
        self.retrying(self._compact)
        return before, len(self.retrying(self.parts))

    def _compact(self) -> None:
        groups: list[list[StoreFile]] = [[]]
        held = 0
        for part in self.parts():
            if part.size_bytes < _PACK_BYTES / 2:
                if (held := held + part.size_bytes) > _PACK_BYTES:
                    groups, held = [*groups, []], part.size_bytes
                groups[-1].append(part)
        for group in (each for each in groups if len(each) > 1):
            batches = sorted({batch for part in group for batch in part.batches})
            # Named by its content, so that two compactions cannot remove each other's only copy.
            name = f"packs/{PREFIX}{digest(batches, 24)}.parquet"
            if name not in (part.name for part in group):
                with tempfile.TemporaryFile() as file:
                    schema = SCHEMA.with_metadata({"batches": " ".join(batches)})
                    with pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer:
                        for table in self._tables(group):
                            writer.write_table(table)
                    self.shelf.put(name, cast(BinaryIO, file))
            for part in group:
                if part.name != name:
                    self.shelf.remove(part.name)

    def _tables(self, group: list[StoreFile]) -> Iterator[pa.Table]:
        paths = self.shelf.local({part.name: part.size_bytes for part in group})
        seen: set[str] = set()
        held, rows = [], 0
        for part in group:
            repeated = pa.array(sorted(seen & part.batches), pa.string())
            seen |= part.batches
            try:
                with pq.ParquetFile(paths[part.name], page_checksum_verification=True) as file:
                    for chunk in file.iter_batches(_GROUP_ROWS):
                        held.append(chunk.filter(pc.invert(pc.is_in(chunk["batch"], repeated))).cast(SCHEMA))
                        if (rows := rows + len(held[-1])) >= _GROUP_ROWS or len(held) >= 2000:
                            yield pa.Table.from_batches(held, SCHEMA)
                            held, rows = [], 0
            except FileNotFoundError:
                raise GoneError(f"{part.name} vanished from {self.name}. Try again.") from None
            except (pa.ArrowException, OSError, KeyError, ValueError):
                raise self.damaged(part.name) from None
        yield pa.Table.from_batches(held, SCHEMA)
