"""Small traces written event by event, and edits to simulated ones."""

import gzip
import json


def span(category, name, start, length, thread=1, **args):
    return {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": thread, "ts": start, "dur": length, "args": args}


def kernel(name, start, length, stream=7, category="kernel", **args):
    return span(category, name, start, length, stream, **args) | {"pid": 0}


def launch(start, correlation, name="cudaLaunchKernel", length=2):
    return span("cuda_runtime", name, start, length, correlation=correlation)


def step(number, start, length):
    return span("user_annotation", f"ProfilerStep#{number}", start, length)


def collective(start, length, members, kind="allreduce", floats=1000, group="0", stream=20, **args):
    described = {"Collective name": kind, "dtype": "Float", "In msg nelems": floats, "Out msg nelems": floats}
    described |= {"Group size": len(members), "Process Group Name": group, "Process Group Ranks": str(list(members))}
    return kernel("ncclDevKernel_Generic", start, length, stream, **described, **args)


def trace(events, rank=None, world_size=None, **header):
    info = {"distributedInfo": {"backend": "nccl", "rank": rank, "world_size": world_size}} if world_size else {}
    return {"schemaVersion": 1, **info, **header, "traceEvents": events}


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)
    return path


def save_ranks(folder, events_by_rank, world_size=None):
    for rank, events in enumerate(events_by_rank):
        save(folder / f"rank{rank}.json", trace(events, rank, world_size or len(events_by_rank)))
    return folder


def text_of(folder, rank):
    return gzip.decompress((folder / f"rank{rank}_trace.json.gz").read_bytes())


def load(folder, rank):
    return json.loads(text_of(folder, rank))


def verdicts(result):
    """The findings that blame particular ranks."""
    return [(each.kind, each.ranks, each.cause) for each in result.findings if not each.upper_bound]


def finding(result, kind):
    return next((each for each in result.findings if each.kind == kind), None)
