"""Writes simulated tasks as the SQLite exports that Nsight Systems would have made, in schema 3.25."""

import json
import sqlite3
import struct
import zlib
from contextlib import closing
from pathlib import Path

from tests.simulator.kineto import EPOCH_NS, Style, rank_traces

_ON_STREAM = "start, end, deviceId, streamId, correlationId, globalPid"
TABLES = {
    "StringIds": "id INTEGER PRIMARY KEY, value",
    "CUPTI_ACTIVITY_KIND_KERNEL": f"{_ON_STREAM}, demangledName, shortName",
    "CUPTI_ACTIVITY_KIND_MEMCPY": f"{_ON_STREAM}, copyKind, srcKind, dstKind",
    "CUPTI_ACTIVITY_KIND_MEMSET": _ON_STREAM,
    "CUPTI_ACTIVITY_KIND_GRAPH_TRACE": f"{_ON_STREAM}, graphId",
    "CUPTI_ACTIVITY_KIND_SYNCHRONIZATION": f"{_ON_STREAM}, syncType",
    "CUPTI_ACTIVITY_KIND_RUNTIME": "start, end, globalTid, correlationId, nameId",
    "NVTX_EVENTS": "start, end, eventType, text, globalTid, textId, domainId, binaryData",
    "NVTX_PAYLOAD_SCHEMA_ENTRIES": "domainId, schemaId, idx, type, name, offset",
    "TARGET_INFO_SESSION_START_TIME": "utcEpochNs",
    "TARGET_INFO_SYSTEM_ENV": "name, value",
    "TARGET_INFO_GPU": "id, name, totalMemory",
    "META_DATA_CAPTURE": "name, value",
}
SECRET = "hf_notForAnyOutput"

_COMMUNICATOR, _SIZE = (18, "NCCL communicator ID", None), (22, "Message size [bytes]", 8)
# By schema: each field's type, name and offset.
_SCHEMAS = {
    0x1000002: [_COMMUNICATOR, (5, "No. of ranks", 8), (5, "Rank", 12)],
    0x1000004: [_COMMUNICATOR, _SIZE],
    0x1000009: [_COMMUNICATOR, _SIZE, (5, "Peer rank", 16)],
}
_NCCL_CALLS = {
    "allreduce": "ncclAllReduce",
    "_allgather_base": "ncclAllGather",
    "_reduce_scatter_base": "ncclReduceScatter",
    "broadcast": "ncclBroadcast",
}


def blob(schema, layout, *values):
    payload = struct.pack(layout, *values)
    return struct.pack("<QQQQ", 1, schema, len(payload), 32) + payload


def collective_blob(communicator, size_bytes):
    return blob(0x1000004, "<QQ", communicator, size_bytes)


def peer_blob(communicator, size_bytes, peer):
    return blob(0x1000009, "<QQi4x", communicator, size_bytes, peer)


def init_blob(communicator, ranks, rank):
    return blob(0x1000002, "<Qii8x", communicator, ranks, rank)


class ExportWriter:
    """Times are nanoseconds. As in a real export, a table is made only when it gets a row."""

    def __init__(self, host="node0", variables=None, arguments=(), epoch_ns=EPOCH_NS):
        self.rows, self.strings, self.epoch_ns = {}, {}, epoch_ns
        self.add("TARGET_INFO_SESSION_START_TIME", epoch_ns)
        self.add("TARGET_INFO_SYSTEM_ENV", "Hostname", host)
        variables = {"HF_TOKEN": SECRET} | (variables or {})
        self.add("TARGET_INFO_SYSTEM_ENV", "DeviceEnvironment", ";".join(f"{k}={v}" for k, v in variables.items()))
        self.string("\0".join(f"{name}={value}" for name, value in variables.items()))
        for name, value in variables.items():
            self.add("META_DATA_CAPTURE", "PROCESS_0:ENVIRONMENT_VARIABLE", f'{name}="{value}"')
        for position, argument in enumerate([*arguments, f"--token={SECRET}"]):
            self.add("META_DATA_CAPTURE", f"PROCESS_0:ARGUMENT_{position}", argument)
        for schema, fields in _SCHEMAS.items():
            for position, field in enumerate(fields):
                self.add("NVTX_PAYLOAD_SCHEMA_ENTRIES", 1, schema, position, *field)

    def add(self, table, *row):
        self.rows.setdefault(table, []).append(row)

    def string(self, text):
        return self.strings.setdefault(text, len(self.strings))

    def on_stream(self, table, pid, start, end, correlation, *details, device=0, stream=7):
        self.add(f"CUPTI_ACTIVITY_KIND_{table}", start, end, device, stream, correlation, _global(pid), *details)

    def kernel(self, pid, name, start, end, correlation, **where):
        self.on_stream("KERNEL", pid, start, end, correlation, self.string(name), self.string(name[:9]), **where)

    def call(self, pid, name, start, end, correlation):
        name_id = self.string(f"{name}_v7000")
        self.add("CUPTI_ACTIVITY_KIND_RUNTIME", start, end, _global(pid) + pid, correlation, name_id)

    def range(self, pid, text, start, end):
        self.add("NVTX_EVENTS", start, end, 59, text, _global(pid) + pid, None, 0, None)

    def nccl(self, pid, name, start, end, payload=None):
        self.add("NVTX_EVENTS", start, end, 59, None, _global(pid) + pid, self.string(name), 1, payload)

    def save(self, path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        tables = self.rows | {"StringIds": [(number, text) for text, number in self.strings.items()]}
        with closing(sqlite3.connect(path)) as database, database:
            for table, rows in tables.items():
                database.execute(f"CREATE TABLE {table} ({TABLES[table]})")
                database.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)
        return Path(path)


def _global(pid):
    return 1 << 48 | pid << 24


def write_exports(job, folder, style=None, *, by_rank=False, payloads=True, whole_graphs=False):
    """A file for each host, or for each rank. `style.metadata` must not be "none", since it gives the payloads."""
    exports = {}
    hosts = sorted({job.host_of(rank) for rank in range(job.world_size)})
    for rank, trace in rank_traces(job, style or Style()):
        host = job.host_of(rank)
        name = f"report.{9000 - rank}" if by_rank else f"node{host}"  # which says nothing of the rank
        if name not in exports:
            variables = {"RANK": rank, "WORLD_SIZE": job.world_size} if by_rank else {}
            on_host = sum(job.host_of(other) == host for other in range(job.world_size))
            torchrun = ("--nnodes", str(len(hosts)), f"--node-rank={host}", f"--nproc-per-node={on_host}")
            arguments = () if by_rank else torchrun
            exports[name] = ExportWriter(f"node{host}", variables, arguments)
        _add_rank(exports[name], trace["traceEvents"], rank, rank % job.ranks_per_host, payloads, whole_graphs)
    for name, export in exports.items():
        export.save(Path(folder, f"{name}.sqlite"))
    return Path(folder)


def _add_rank(export, events, rank, device, payloads, whole_graphs):
    pid = 4000 + rank
    kernels = {event["args"]["correlation"]: event for event in events if event["cat"] == "kernel"}
    graphs = {event["args"]["correlation"]: [] for event in events if event["name"] == "cudaGraphLaunch"}
    for number, event in enumerate(events):
        name, args = event["name"], event["args"]
        start, end = round(event["ts"] * 1000), round((event["ts"] + event["dur"]) * 1000)
        if event["cat"] == "kernel" and whole_graphs and args["correlation"] in graphs:
            graphs[args["correlation"]] += [start, end]
        elif event["cat"] == "kernel":
            export.kernel(pid, name, start, end, args["correlation"], device=device, stream=event["tid"])
        elif event["cat"] == "cuda_runtime":
            export.call(pid, name, start, end, args["correlation"])
            if "Collective name" in (launched := kernels.get(args["correlation"], {}).get("args", {})):
                _add_nccl_calls(export, pid, launched, start, end, payloads)
        elif event["cat"] == "cpu_op" or name.startswith("nccl:"):
            export.range(pid, f"{name}, op_id = {number + 1}", start, end)
        else:
            export.range(pid, name, start, end)
    for correlation, times in graphs.items():
        if times:
            export.on_stream("GRAPH_TRACE", pid, min(times), max(times), correlation, 1, device=device)


def _add_nccl_calls(export, pid, args, start, end, payloads):
    """Around the launch from `start` to `end`."""
    kind, members = args["Collective name"], json.loads(args["Process Group Ranks"])
    communicator = 2**63 + zlib.crc32(args["Process Group Name"].encode())
    in_bytes, out_bytes = 2 * args["In msg nelems"], 2 * args["Out msg nelems"]
    if kind in _NCCL_CALLS:
        payload = collective_blob(communicator, min(in_bytes, out_bytes))
        export.nccl(pid, _NCCL_CALLS[kind], start - 1, end, payload if payloads else None)
        return
    if kind == "all_to_allv":
        sizes = {"ncclSend": in_bytes // len(members), "ncclRecv": out_bytes // len(members)}
        queued = [(name, size, peer) for peer in range(len(members)) for name, size in sizes.items()]
    else:
        peer = members.index(args["Dst Rank" if kind == "send" else "Src Rank"])
        queued = [(f"nccl{kind.title()}", in_bytes, peer)]
    time = start - 2 * len(queued) - 4
    export.nccl(pid, "ncclGroupStart", time, time + 1)
    for position, (name, size, peer) in enumerate(queued, 1):
        payload = peer_blob(communicator, size, peer) if payloads else None
        export.nccl(pid, name, time + 2 * position, time + 2 * position + 1, payload)
    export.nccl(pid, "ncclGroupEnd", start - 1, end)
