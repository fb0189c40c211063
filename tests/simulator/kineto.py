"""Writes simulated tasks as the files that PyTorch's profiler would have written."""

import gzip
import json
import random
from dataclasses import dataclass
from pathlib import Path

from tests.simulator.ranks import PAUSES, TOKEN_BYTES
from tests.simulator.runs import simulate

EPOCH_NS = 1_735_632_360_000_000_000
_SPELLINGS = {  # the c10d operator, the annotation and the kernel
    "allreduce": ("allreduce_", "all_reduce", "AllReduce_Sum_bf16_RING_LL"),
    "_allgather_base": ("_allgather_base_", "_all_gather_base", "AllGather_RING_LL"),
    "_reduce_scatter_base": ("_reduce_scatter_base_", "_reduce_scatter_base", "ReduceScatter_Sum_bf16_RING_LL"),
    "all_to_allv": ("alltoall_base_", "all_to_all", "SendRecv"),
    "broadcast": ("broadcast_", "broadcast", "Broadcast_RING_LL"),
    "send": ("send", "send", "SendRecv"),
    "recv": ("recv_", "recv", "SendRecv"),
}


@dataclass(frozen=True)
class Style:
    metadata: str = "seq"  # "seq" as from PyTorch 2.12; "groups" as from 2.3; "none" as before that
    host_names: bool = True
    device_only: bool = False
    marks_steps: bool = True
    clock_skew_us: float = 0  # the most that a host's clock is off
    dropped: int = 0  # how many kernels the job loses, half of them collectives
    missing: tuple[int, ...] = ()  # ranks whose traces are not written
    truncated: tuple[int, ...] = ()  # ranks whose files end early
    dependent_launches: bool = False  # a kernel starts with the collective before it on its stream, and blocks
    first_step: int = 10
    origin_us: float = 5e9


def clock_us(job, style, rank):
    return random.Random(f"{job.seed} clock {job.host_of(rank)}").uniform(-1, 1) * style.clock_skew_us


def write_traces(job, folder, style=None):
    style, folder = style or Style(), Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for rank, trace in rank_traces(job, style):
        text = json.dumps(trace).encode()
        kept = len(text) // 3 if rank in style.truncated else len(text)
        (folder / f"rank{rank}_trace.json.gz").write_bytes(gzip.compress(text[:kept], 1))
    return folder


def rank_traces(job, style):
    ranks = [[task for task in tasks if task.step and not _is_hidden(task)] for tasks in simulate(job)]
    draw, dropped = random.Random(f"{job.seed} dropped"), set()
    for index in range(style.dropped):
        wanted = "kernel" if index % 2 else "comm"
        dropped.add(draw.choice([task for task in draw.choice(ranks) if task.what == wanted]))
    groups = sorted({(task.comm["purpose"], task.comm["members"]) for tasks in ranks for task in tasks if task.comm})
    names = {group: str(index + 1) for index, group in enumerate(groups)}
    for rank, tasks in enumerate(ranks):
        if rank not in style.missing:
            events = _Writer(job, style, rank, names).run(tasks, dropped)
            yield rank, _header(job, style, rank, names) | {"traceEvents": events}


def _is_hidden(task):
    return task.comm is not None and task.comm["purpose"] == "hidden"


def _header(job, style, rank, names):
    info = {"backend": "nccl", "rank": rank, "world_size": job.world_size}
    if style.metadata != "none":
        own = [("0", range(job.world_size)), *((name, group[1]) for group, name in names.items() if rank in group[1])]
        info["pg_config"] = [{"pg_name": name, "pg_size": len(ranks), "ranks": list(ranks)} for name, ranks in own]
    header = {"schemaVersion": 1, "distributedInfo": info, "baseTimeNanoseconds": EPOCH_NS}
    return header | ({"host_name": f"node{job.host_of(rank)}"} if style.host_names else {})


class _Writer:
    def __init__(self, job, style, rank, names):
        self.style, self.rank, self.names = style, rank, names
        self.shift = style.origin_us + clock_us(job, style, rank)
        self.host, self.device = [], []
        self.serves, self.links, self.previous = job.serves, {}, {}

    def span(self, category, name, start, end, args=None, stream=None):
        pid, tid = (4000 + self.rank,) * 2 if stream is None else (self.rank % 8, stream)
        start, end = round(start + self.shift, 3), round(end + self.shift, 3)
        event = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "ts": start}
        (self.host if stream is None else self.device).append(
            event | {"dur": round(end - start, 3), "args": args or {}}
        )

    def run(self, tasks, dropped):
        for correlation, task in enumerate(tasks, 1):
            if task.stream is not None:
                self.launch(task, correlation, task in dropped)
            elif task.what == "gradient":
                shapes = {"Input Dims": [[task.name // 2]], "Input type": ["c10::BFloat16"]}
                self.span("cpu_op", "torch::autograd::AccumulateGrad", task.start, task.end, shapes)
            elif task.name == PAUSES["allocator"] and not self.style.device_only:
                self.span("cuda_runtime", task.name, task.start, task.end, {"correlation": correlation})
            elif task.what == "host" and task.name and not self.style.device_only:
                self.span(
                    "python_function" if "GC" in task.name else "user_annotation", task.name, task.start, task.end
                )
            elif task.what == "sync" and not self.style.device_only:
                self.span("cpu_op", "aten::item", task.start, task.end)
                self.span("cuda_runtime", task.name, task.start + 1, task.end - 1, {"correlation": correlation})
        marks = [task for task in tasks if task.what == "mark" and task.name] * self.style.marks_steps
        for index, (begin, end) in enumerate(zip(marks[::2], marks[1::2], strict=True)):
            name = begin.name if self.serves else f"ProfilerStep#{self.style.first_step + index}"
            self.span("user_annotation", name, begin.start, end.end)
        return [event for events in (self.host, self.device) for event in sorted(events, key=lambda event: event["ts"])]

    def launch(self, task, correlation, dropped):
        call, is_first = task.launch, task.launch not in self.links
        link = self.links.setdefault(call, {"correlation": correlation})
        inset = call.duration / 10
        name, args, layers = task.name, {}, [("cpu_op", call.name, {})]
        if task.comm:
            name, args, layers = self.describe(task.comm)
        layers.append(("cuda_runtime", "cudaLaunchKernel", link))
        if call.name == "cudaGraphLaunch":
            layers = [("cuda_runtime", call.name, link)]
        if is_first and not self.style.device_only:
            for depth, layer in enumerate(layers):
                self.span(*layer[:2], call.start + depth * inset, call.end - depth * inset / 4, layer[2])
        start, previous = task.start, self.previous.get(task.stream)
        if self.style.dependent_launches and previous and previous.comm and not task.comm:
            start = min(max(previous.start + 2, call.end + 6), start)
        self.previous[task.stream] = task
        if not dropped:
            self.span("kernel", name, start, task.end, link | args | {"stream": task.stream}, task.stream)

    def describe(self, comm):
        kind, members, count = comm["kind"], comm["members"], comm["bytes"] // 2
        if self.serves:
            return "cross_device_reduce_1stage", {}, [("cpu_op", "sglang::outplace_all_reduce", {})]
        operator, note, kernel = _SPELLINGS[kind]
        if "peer" in comm:
            note += f" {members.index(self.rank)}{'->' if kind == 'send' else '<-'}{members.index(comm['peer'])}"
        layers = [("cpu_op", f"c10d::{operator}", {}), ("user_annotation", f"nccl:{note}", {})]
        if self.style.metadata == "none":
            return f"ncclKernel_{kernel}(ncclWorkElem)", {}, layers
        args = {
            "Collective name": kind,
            "dtype": "BFloat16",
            "In msg nelems": count // len(members) if kind == "_allgather_base" else count,
            "Out msg nelems": count // len(members) if kind == "_reduce_scatter_base" else count,
            "Group size": len(members),
            "Process Group Name": self.names[comm["purpose"], members],
            "Process Group Ranks": str(list(members)),
        }
        if "rows" in comm:
            for side, rows in zip(("In", "Out"), comm["rows"], strict=True):
                splits = [rows // len(members) + (index < rows % len(members)) for index in range(len(members))]
                args |= {f"{side} msg nelems": rows * TOKEN_BYTES // 2, f"{side} split size": str(splits)}
        if "peer" in comm:
            args["Dst Rank" if kind == "send" else "Src Rank"] = comm["peer"]
        if self.style.metadata == "seq":
            args["Seq"] = comm["seq"]
        layers.insert(1, ("cpu_op", "record_param_comms", args))
        return f"ncclDevKernel_{kernel}(ncclDevKernelArgsStorage<4096ul>)", args, layers
