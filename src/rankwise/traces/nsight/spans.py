"""Streams one process's rows from each of an export's tables into a `SpanTable`."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from rankwise.core.arrays import NEVER
from rankwise.traces.arithmetic import PRODUCTS
from rankwise.traces.columns import Lane, Role
from rankwise.traces.inputs import InputTable
from rankwise.traces.nsight.database import (
    CALLS,
    COPIES,
    FILLS,
    GRAPHS,
    ID_BITS,
    ID_MASK,
    IS_RANGE,
    KERNELS,
    RANGES,
    SYNCS,
    Export,
    Row,
)
from rankwise.traces.nsight.nccl import GROUP_END, GROUP_START, NcclCall, is_operation
from rankwise.traces.nsight.nvtx import name_and_role, parse_range
from rankwise.traces.nsight.payloads import MODULE_CLASS, PayloadDecoder
from rankwise.traces.spans import SpanTable
from rankwise.traces.stacks import MODULE_PREFIX
from rankwise.traces.vocabulary import kernel_role, runtime_role

WHOLE_GRAPH = "CUDA graph"

# By Nsight's numbers, in the words of PyTorch's profiler.
_DIRECTIONS = {1: "HtoD", 2: "DtoH", 8: "DtoD", 9: "HtoH", 10: "PtoP", 11: "HtoD", 12: "DtoH", 13: "DtoD"}
_MEMORIES = {0: "Pageable", 1: "Pinned", 2: "Device", 3: "Array", 4: "Managed", 5: "Device", 6: "Managed"}
_BLOCKING_SYNCS = {1: "cudaEventSynchronize", 3: "cudaStreamSynchronize", 4: "cudaDeviceSynchronize"}
_VERSION_SUFFIX = re.compile(r"(?:_pt[sd][sz])?(?:_v\d{4,})?$")  # as in cudaLaunchKernel_ptsz_v7000
_NCCL_FUNCTION = re.compile(r"nccl[A-Z]\w*$")
_LONGEST_NS = 10**15  # 11 days
_REMEMBERED_PAYLOADS = 4096


class _Meaning(NamedTuple):
    name: str
    role: Role
    lane: Lane


class ProcessSpans:
    def __init__(self, export: Export, process: int, *, every_input: bool) -> None:
        self._export = export
        self._process = process
        self._every_input = every_input
        self._string = cache(export.string)
        self._payload_fields = lru_cache(_REMEMBERED_PAYLOADS)(PayloadDecoder(export).fields)
        self._kinds: dict[_Meaning, int] = {}
        self._roles: list[Role] = []  # by kind
        self.table = SpanTable()
        self.input_table = InputTable()
        self.nccl_calls: dict[int, list[NcclCall]] = defaultdict(list)  # by thread
        self.row_counts: Counter[str] = Counter()  # by table
        self.has_shapes = False

    def read(self) -> None:
        self._add_ranges()
        self._add_calls()
        self._add_syncs()
        self._add_device_work(KERNELS, ("demangledName", "shortName"), self._kernel)
        self._add_device_work(COPIES, ("copyKind", "srcKind", "dstKind"), _copy)
        self._add_device_work(FILLS, (), lambda: ("Memset (Device)", Role.MEMORY))
        self._add_device_work(GRAPHS, ("graphId",), lambda graph: (f"{WHOLE_GRAPH} {graph}", Role.COMPUTE))

    def _kernel(self, long_name: int, short_name: int) -> tuple[str, Role]:
        name = (self._string(long_name) or self._string(short_name)).replace("<unnamed>", "(anonymous namespace)")
        return name, kernel_role(name)

    def _add_device_work(self, table: str, details: tuple[str, ...], describe: Callable[..., tuple[str, Role]]) -> None:
        def meaning(device: int, stream: int, *values: int) -> _Meaning:
            return _Meaning(*describe(*values), lane=(f"GPU {device}", stream))

        self._add_table(table, "globalPid", ("deviceId", "streamId", *details), meaning)

    def _add_calls(self) -> None:
        def meaning(thread: int, name_id: int) -> _Meaning:
            name = _VERSION_SUFFIX.sub("", self._string(name_id), count=1)
            return _Meaning(name, runtime_role(name), self._host_lane(thread))

        self._add_table(CALLS, "globalTid", ("globalTid", "nameId"), meaning)

    def _add_syncs(self) -> None:
        """A sync is normally among the calls too. Its own table names no thread, so the busiest one is taken."""
        export = self._export
        if not export.has(SYNCS, "syncType", "correlationId") or not export.has(CALLS, "correlationId"):
            return
        own_calls = f"FROM {CALLS} WHERE globalTid >> {ID_BITS} = {self._process}"
        thread = export.first(f"SELECT CAST(globalTid AS INTEGER) {own_calls} GROUP BY 1 ORDER BY count(*) DESC")
        blocks = f"syncType IN ({', '.join(map(str, _BLOCKING_SYNCS))})"
        # Written so that SQLite keeps the few syncs' ids in memory, and not every call's.
        sync_ids = f"SELECT correlationId FROM {SYNCS} WHERE {blocks}"
        has_no_call = f"correlationId NOT IN (SELECT correlationId {own_calls} AND correlationId IN ({sync_ids}))"

        def meaning(sync_type: int) -> _Meaning:
            return _Meaning(_BLOCKING_SYNCS[sync_type], Role.SYNC, self._host_lane(thread))

        if thread is not None:
            self._add_table(SYNCS, "globalPid", ("syncType",), meaning, f"{blocks} AND {has_no_call}")

    def _add_table(
        self, table: str, owner: str, details: tuple[str, ...], meaning: Callable[..., _Meaning], condition: str = "1"
    ) -> None:
        """`meaning` takes the values of the columns in `details`, and is called once for each distinct set of them."""
        export = self._export
        if not export.require(table, "start", "end", owner):
            return
        kind_of = cache(lambda values: self._kind(meaning(*values)))
        columns = ", ".join(export.number(table, name) for name in ("start", "end", "correlationId", *details))
        query = f"SELECT {columns} FROM {table} WHERE {owner} >> {ID_BITS} = ? AND {condition}"
        for rows in export.batches(query, self._process):
            self.row_counts[table] += len(rows)
            self._append([(*row[:3], kind_of(row[3:])) for row in rows])

    def _add_ranges(self) -> None:
        export = self._export
        if not export.require(RANGES, "start", "end", "globalTid", "eventType"):
            return
        numbers = ", ".join(export.number(RANGES, name) for name in ("start", "end", "globalTid", "textId"))
        query = (
            f"SELECT {numbers}, CAST({export.column(RANGES, 'text')} AS TEXT), {export.column(RANGES, 'binaryData')} "
            f"FROM {RANGES} WHERE globalTid >> {ID_BITS} = ? AND {IS_RANGE}"
        )
        kind_of = cache(self._range_kind)
        for rows in export.batches(query, self._process):
            self.row_counts[RANGES] += len(rows)
            spans: list[Row] = []
            with_inputs: list[tuple[int, int, int]] = []  # each span's position, inputs and sequence number
            for start, end, thread, text_id, text, blob in rows:
                name, sequence, shapes = parse_range(text or self._string(text_id))
                fields = self._payload_fields(blob) if blob else {}
                if name.startswith("nccl") and _NCCL_FUNCTION.match(name):
                    if is_operation(name) or name in (GROUP_START, GROUP_END):
                        self.nccl_calls[thread & ID_MASK].append(NcclCall(start, end, name, fields))
                    continue
                if shapes:
                    self.has_shapes = True
                if (self._every_input and (shapes or sequence >= 0)) or (shapes and name in PRODUCTS):
                    inputs = self.input_table.position(shapes.encode() or b"[]")
                    with_inputs.append((self.table.span_count + len(spans), inputs, sequence))
                spans.append((start, end, -1, kind_of(name, thread, sequence >= 0, fields.get(MODULE_CLASS, -1))))
            if with_inputs:
                positions, input_ids, sequences = zip(*with_inputs, strict=True)
                self.table.add_inputs(np.array(positions), list(input_ids), list(sequences))
            self._append(spans)

    def _range_kind(self, text: str, thread: int, is_differentiated: bool, module_class_id: int) -> int:
        if module_class := self._string(module_class_id):
            name, role = MODULE_PREFIX + module_class, Role.PYTHON
        else:
            name, role = name_and_role(text, is_differentiated=is_differentiated)
        return self._kind(_Meaning(name, role, self._host_lane(thread)))

    def _host_lane(self, thread: int) -> Lane:
        return self._process & ID_MASK, thread & ID_MASK

    def _kind(self, meaning: _Meaning) -> int:
        if meaning not in self._kinds:
            self._kinds[meaning] = self.table.add_kind(self.table.add_name(meaning.name, meaning.role), meaning.lane)
            self._roles.append(meaning.role)
        return self._kinds[meaning]

    def _append(self, spans: list[Any]) -> None:
        """Each span has its start, end, correlation id and kind."""
        start, end, correlation, kind = np.array(spans, np.int64).reshape(-1, 4).T
        is_possible = (start != -1) & (start <= end) & (end - _LONGEST_NS < start)
        self.table.append(
            start=np.where(is_possible, start, NEVER),
            length=np.where(is_possible, end - start, 0),
            kind=kind,
            role=np.array(self._roles, np.int8)[kind],
            correlation=correlation,
        )


def _copy(direction: int, source: int, target: int) -> tuple[str, Role]:
    memories = " -> ".join(_MEMORIES.get(kind, "Unknown") for kind in (source, target))
    return f"Memcpy {_DIRECTIONS.get(direction, 'Unknown')} ({memories})", Role.MEMORY
