"""`table.json`: a table's settings, and how much of its journal is committed. Replacing this file is the commit."""

from pathlib import Path
from typing import Any

import msgspec
from xxhash import xxh3_64_hexdigest

from rankwise.embedding.errors import TableError, damaged

NAME, VERSION = "table.json", 2
_VERSION_1_KEYS = {"dim", "state_width", "seed", "init_scale", "version"}


class Manifest(msgspec.Struct, frozen=True):
    dim: int
    state_width: int = 0
    seed: int = 0
    init_scale: float = 0.0
    version: int = VERSION
    journal_bytes: int = 0
    journal_checksum: str = xxh3_64_hexdigest(b"")

    @property
    def row_bytes(self) -> int:
        return 4 * (self.dim + self.state_width)


def encode(manifest: Manifest) -> bytes:
    fields = msgspec.structs.asdict(manifest)
    return msgspec.json.encode(fields | {"checksum": _checksum(fields)})


def read(path: Path) -> Manifest:
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        if isinstance(fields.get("version"), int) and fields["version"] > VERSION:
            raise TableError(f"The table in {path.parent} was made by a later rankwise. Upgrade to open it.")
        has_no_checksum = fields.get("version") == 1 and fields.keys() == _VERSION_1_KEYS
        if not has_no_checksum and fields.pop("checksum", None) != _checksum(fields):
            raise damaged(path, "its checksum is wrong")
        manifest = msgspec.convert(fields, Manifest)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise damaged(path, str(error)) from None
    if manifest.dim < 1 or manifest.state_width < 0:
        raise damaged(path, "a row has no width")
    return manifest


def _checksum(fields: dict[str, Any]) -> str:
    """Of the values and not of the text, so that a tool which only reformats the file does no harm."""
    return xxh3_64_hexdigest(msgspec.json.encode(fields, order="sorted"))
