"""Decodes the binary payloads of NVTX ranges.

A range's blob is little-endian. It begins with the number of its payloads, and then has the schema, the size and the
offset of each, all as 64-bit integers. The export's table of schemas gives each field's name, type and offset.
"""

import struct
from collections import defaultdict

from rankwise.traces.nsight.database import PAYLOAD_FIELDS, Export

# As NCCL names them.
COMMUNICATOR = "NCCL communicator ID"
SIZE = "Message size [bytes]"
PEER = "Peer rank"
RANK = "Rank"
RANK_COUNT = "No. of ranks"
# As Nsight's own annotations of PyTorch name it. Its value is the id of a string.
MODULE_CLASS = "ModuleClassName"
_WANTED = (COMMUNICATOR, SIZE, PEER, RANK, RANK_COUNT, MODULE_CLASS)

_INT32, _UINT64 = struct.Struct("<i"), struct.Struct("<Q")
# By NVTX's number for a type: int and int32_t, and then uint64_t, size_t and a string's handle.
_LAYOUTS = {5: _INT32, 15: _INT32, 18: _UINT64, 22: _UINT64, 80: _UINT64}
_ENTRY = struct.Struct("<QQQ")


class PayloadDecoder:
    def __init__(self, export: Export) -> None:
        self._fields: dict[int, dict[str, tuple[struct.Struct, int]]] = defaultdict(dict)  # by schema, and by name
        if not export.has(PAYLOAD_FIELDS, "schemaId", "name", "type", "offset"):
            return
        query = f'SELECT schemaId, name, type, coalesce(CAST("offset" AS INTEGER), 0) FROM {PAYLOAD_FIELDS}'
        for schema, name, type_number, offset in export.rows(query):
            if name in _WANTED and type_number in _LAYOUTS and offset >= 0:
                self._fields[schema][name] = (_LAYOUTS[type_number], offset)

    def fields(self, blob: object) -> dict[str, int]:
        """The wanted fields of the range's first payload. Empty for a blob that is missing or damaged."""
        if not isinstance(blob, bytes) or len(blob) < _UINT64.size + _ENTRY.size:
            return {}
        schema, size, start = _ENTRY.unpack_from(blob, _UINT64.size)
        payload = blob[start : start + size]
        return {
            name: layout.unpack_from(payload, offset)[0]
            for name, (layout, offset) in self._fields.get(schema, {}).items()
            if offset + layout.size <= len(payload)
        }
