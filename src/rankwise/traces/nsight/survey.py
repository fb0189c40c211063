"""A first look at one export: which of its processes are ranks, and what tells their numbers."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from rankwise.core.collectives import MOST_RANKS
from rankwise.traces.errors import DamagedTraceError
from rankwise.traces.nsight.database import CALLS, GRAPHS, ID_BITS, IS_RANGE, KERNELS, RANGES, SESSION_START, Export
from rankwise.traces.nsight.payloads import COMMUNICATOR, PEER, RANK, RANK_COUNT, PayloadDecoder
from rankwise.traces.nsight.place import Place, read_place
from rankwise.traces.values import whole_number

# A process with less than this share of another's work on the same device is a helper, such as a server's front end.
_HELPER_SHARE = 0.01
# `nsys export --ts-normalize` counts from the epoch. No recording lasts this long.
_SINCE_EPOCH_NS = 10**18
_LATEST_BASE_NS = 2**62


@dataclass
class CommunicatorUse:
    """What one process's NCCL calls say of a communicator. Only calls that make or end one give its size and rank."""

    size: int | None = None
    rank: int | None = None
    highest_peer: int = 0


@dataclass
class Process:
    id: int  # its global id, without the bits of a thread
    device: int
    communicators: dict[int, CommunicatorUse] = field(default_factory=dict)


@dataclass(frozen=True)
class Survey:
    place: Place
    base_ns: int  # added to its times, gives the time since the epoch
    start_ns: int  # since the epoch
    end_ns: int
    processes: list[Process]  # by device


def survey(export: Export) -> Survey:
    activity = _device_activity(export) or _host_activity(export)
    if not activity:
        raise DamagedTraceError(
            "it has no CUDA activity and no NVTX ranges. Record with nsys profile --trace=cuda,nvtx"
        )
    first_ns, last_ns = min(row.first_ns for row in activity), max(row.last_ns for row in activity)
    base_ns = 0
    if first_ns < _SINCE_EPOCH_NS and export.has(SESSION_START, "utcEpochNs"):
        base_ns = whole_number(export.first(f"SELECT utcEpochNs FROM {SESSION_START}"), _LATEST_BASE_NS) or 0
    processes = _ranks(activity)
    _add_communicators(export, {process.id: process for process in processes})
    return Survey(
        place=read_place(export),
        base_ns=base_ns,
        start_ns=base_ns + first_ns,
        end_ns=base_ns + last_ns,
        processes=processes,
    )


@dataclass(frozen=True)
class _Activity:
    """One process's events on one device, which is -1 for the host."""

    process: int
    device: int
    count: int
    first_ns: int
    last_ns: int


def _activity(export: Export, table: str, owner: str, condition: str = "1") -> list[_Activity]:
    if not export.require(table, "start", "end", owner):
        return []
    start, end = export.number(table, "start"), export.number(table, "end")
    query = (
        f"SELECT {export.number(table, owner)} >> {ID_BITS}, {export.number(table, 'deviceId')}, "
        f"count(*), min({start}), max({end}) FROM {table} WHERE {condition} GROUP BY 1, 2"
    )
    return [_Activity(*row) for row in export.rows(query)]


def _device_activity(export: Export) -> list[_Activity]:
    return _activity(export, KERNELS, "globalPid") + _activity(export, GRAPHS, "globalPid")


def _host_activity(export: Export) -> list[_Activity]:
    ranges = _activity(export, RANGES, "globalTid", IS_RANGE) if export.require(RANGES, "eventType") else []
    return _activity(export, CALLS, "globalTid") or ranges


def _ranks(activity: list[_Activity]) -> list[Process]:
    counts: dict[int, Counter[int]] = defaultdict(Counter)  # by process, and by device
    for row in activity:
        counts[row.process][row.device] += row.count
    most_on_device: Counter[int] = Counter()
    for by_device in counts.values():
        most_on_device |= by_device
    processes = []
    for process, by_device in counts.items():
        ((device, count),) = by_device.most_common(1)
        if count >= _HELPER_SHARE * most_on_device[device]:
            processes.append(Process(id=process, device=device))
    return sorted(processes, key=lambda process: (process.device, process.id))


def _add_communicators(export: Export, processes: dict[int, Process]) -> None:
    if not export.has(RANGES, "globalTid", "binaryData"):
        return
    decoder = PayloadDecoder(export)
    owner = f"{export.number(RANGES, 'globalTid')} >> {ID_BITS}"
    for process, blob in export.rows(f"SELECT DISTINCT {owner}, binaryData FROM {RANGES} WHERE binaryData IS NOT NULL"):
        fields = decoder.fields(blob)
        if process not in processes or not fields.get(COMMUNICATOR):
            continue
        use = processes[process].communicators.setdefault(fields[COMMUNICATOR], CommunicatorUse())
        use.highest_peer = max(use.highest_peer, fields.get(PEER, 0))
        if 0 <= fields.get(RANK, -1) < fields.get(RANK_COUNT, 0) <= MOST_RANKS:
            use.size, use.rank = fields[RANK_COUNT], fields[RANK]
