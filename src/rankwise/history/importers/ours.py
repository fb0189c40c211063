"""The JSON of `rankwise analyze` and `rankwise bench`, and the output of nccl-tests."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from rankwise.bench.results import VERSION as BENCH_VERSION
from rankwise.bench.results import Benchmark, Measurement
from rankwise.core.text import numbered, size
from rankwise.history.importers.record import FAILED, BadRecordError, Result, labels, measured

_ANALYSIS_VERSION = 1
# The driver's and the runtime's. A new torch or NCCL usually comes with a commit, and so is that commit's doing.
_MACHINE_VERSIONS = ("nvidia_driver", "cuda_driver", "amd_driver", "rocm")


class _Gpu(msgspec.Struct):
    vendor: str
    name: str | None = None


class _Inventory(msgspec.Struct):
    cpu: str | None = None
    cores: int | None = None
    kernel: str = ""
    gpus: list[_Gpu] = []
    versions: dict[str, str] = {}


def machine_of(inventory: dict[str, Any]) -> dict[str, str]:
    """What of a node's inventory can move a result. It has no host name."""
    own = msgspec.convert(inventory, _Inventory)
    gpu = own.gpus[0] if own.gpus else _Gpu("")
    hardware = {"cpu": own.cpu, "cores": own.cores, "kernel": own.kernel, "gpu": gpu.name, "gpu_vendor": gpu.vendor}
    versions = {name: own.versions.get(name) for name in _MACHINE_VERSIONS}
    return dict(labels((hardware | {"gpus": len(own.gpus) or None} | versions).items()))


def _refuse_later(plain: dict[str, Any], version: int) -> None:
    if type(plain.get("schema")) is int and plain["schema"] > version:
        raise BadRecordError("it was written by a later rankwise. Upgrade to read it")


def bench(plain: Any) -> Iterator[Result]:
    _refuse_later(plain, BENCH_VERSION)
    own = msgspec.convert(plain, Benchmark)
    fields = {
        "suite": "collectives",
        "backend": own.backend,
        "mode": own.runner,
        "device": "cpu" if own.clock == "host" else "",
        "hosts": sorted(set(own.hosts)),
        "machine": machine_of(own.inventory),
    }
    yield from collectives(own.results, own.world_size, **fields)
    for link in own.links:
        params = {"source": str(link.source), "target": str(link.target), "ranks": str(own.world_size)}
        yield measured("bandwidth", [link.gb_per_s], unit="GB/s", model="link", params=params, **fields)


def collectives(measurements: Iterable[Measurement], world_size: int | None, **fields: Any) -> Iterator[Result]:
    for each in measurements:
        group = ",".join(map(str, each.ranks[:8])) if world_size not in (None, len(each.ranks)) else None
        params = {"size_bytes": each.size_bytes, "ranks": len(each.ranks), "hosts": each.hosts, "group": group}
        own = fields | {"model": each.operation, "dtype": each.dtype, "params": dict(labels(params.items()))}
        own |= {"status": FAILED, "text": f"{each.wrong:,} wrong elements"} if each.wrong else {}
        yield measured("latency", [each.p50_us], unit="us", **own)
        # Below this it is the latency again, with two digits.
        if each.size_bytes >= 1 << 20 and each.bus_gb_per_s:
            yield measured("bus_bandwidth", [each.bus_gb_per_s], unit="GB/s", **own)


class _Step(msgspec.Struct):
    number: int
    duration_us: float
    kind: str | None = None


class _Total(msgspec.Struct):
    name: str
    total_us: float


class _Rank(msgspec.Struct):
    device: Any = None
    host: str | None = None
    peak_memory_bytes: int | None = None
    steps: list[_Step] = []
    top_kernels: list[_Total] = []
    top_operators: list[_Total] = []


class _Transfers(msgspec.Struct):
    kind: str
    count: int
    transfer_us: float
    group: int
    size_bytes: int | None = None


class _Group(msgspec.Struct):
    ranks: list[int] | None = None


class _Collectives(msgspec.Struct):
    groups: list[_Group] = []
    bandwidth: list[_Transfers] = []


class _Finding(msgspec.Struct):
    kind: str
    ranks: list[int]
    gain_us: float
    cause: str | None = None
    upper_bound: bool = False


class _Analysis(msgspec.Struct):
    world_size: int
    steps: int
    step_us: float | None
    ranks: list[_Rank]
    collectives: _Collectives
    findings: list[_Finding]
    verdict: str = ""
    step_kind: str | None = None


def analysis(plain: Any) -> Iterator[Result]:
    _refuse_later(plain, _ANALYSIS_VERSION)
    own = msgspec.convert(plain, _Analysis)
    if not (own.step_us and own.steps > 0 and own.ranks):
        raise BadRecordError("the analysis has no steps. Record with rankwise record, or call profiler.step()")
    fields = {
        "suite": "analyze",
        "device": "" if any(rank.device for rank in own.ranks) else "cpu",
        "params": {"ranks": str(own.world_size)},
        "hosts": sorted({rank.host for rank in own.ranks if rank.host}),
    }
    steps: dict[int, list[float]] = defaultdict(list)
    for step in (step for rank in own.ranks for step in rank.steps if own.step_kind in (None, step.kind)):
        steps[step.number].append(step.duration_us)
    samples = [sum(each) / len(each) for each in steps.values()]
    extra = {"verdict": own.verdict}
    yield measured("step_time", samples, own.step_us, unit="us", details=_details(own), extra=extra, **fields)
    if peak := max(rank.peak_memory_bytes or 0 for rank in own.ranks):
        yield measured("peak_memory", [peak], unit="B", **fields)


def _details(own: _Analysis) -> dict[str, dict[str, float]]:
    """Time a step on the average rank."""
    tables: dict[str, Any] = {"kernel": Counter(), "operator": Counter(), "collective": Counter()}
    for rank in own.ranks:
        for table, totals in (("kernel", rank.top_kernels), ("operator", rank.top_operators)):
            for each in totals:
                tables[table][each.name[:300]] += each.total_us / (len(rank.steps) or own.steps) / len(own.ranks)
    sizes = dict(enumerate(len(group.ranks or own.ranks) for group in own.collectives.groups))
    for row in own.collectives.bandwidth:
        name = f"{row.kind} of {size(row.size_bytes)}" if row.size_bytes else row.kind
        share = min(sizes.get(row.group, len(own.ranks)) / len(own.ranks), 1)
        tables["collective"][name] += row.transfer_us * row.count / own.steps * share
    blamed = [each for each in own.findings if each.ranks and not each.upper_bound]
    return {
        "finding": {f"{each.cause or each.kind} on {numbered('rank', each.ranks)}": each.gain_us for each in blamed}
    } | {table: {name: round(us, 1) for name, us in times.most_common(100)} for table, times in tables.items() if times}
