"""Collective records of simulated long runs, in the first version of the format. It imports nothing from rankwise."""

import gzip
import itertools
import json
import random
from dataclasses import dataclass

MS = 10**6


@dataclass(frozen=True)
class Run:
    layout: str = "ddp"  # ddp: three buckets in the background; tp: pairs that block, then the replicas
    ranks: int = 4
    steps: int = 300
    late: tuple[int, ...] = ()
    delay_ms: float = 10.0
    during: range = range(10**9)
    jitter: float = 0.03
    hosts: bool = False  # each rank on its own, with a clock that is off and drifts
    marks_steps: bool = True
    seed: int = 0


def write(run, folder):
    """Returns the length of each step in nanoseconds."""
    rng, everyone = random.Random(run.seed), list(range(run.ranks))
    now, calls, groups, counts, ends = [0.0] * run.ranks, [[] for _ in everyone], {}, {}, [0.0]

    def work(ms):
        for rank in everyone:
            now[rank] += ms * MS * rng.lognormvariate(0, run.jitter) + 20 * MS * (rng.random() < run.jitter / 20)

    def all_reduce(members, step, is_async, after=0.0):
        name = groups.setdefault(tuple(members), str(len(groups)))
        counts[name] = counts.get(name, 0) + 1
        end = max(after, *(now[rank] for rank in members)) + MS
        for rank in members:
            line = {"type": "call", "kind": "all_reduce", "group": name, "size_bytes": 10**7, "is_async": is_async}
            line |= {"seq": counts[name], "step": step * run.marks_steps}
            calls[rank].append((line, now[rank], end + rng.uniform(0, 20_000)))
            now[rank] = now[rank] if is_async else end + 20_000
        return end

    for step in range(run.steps):
        for rank in run.late:
            now[rank] += run.delay_ms * MS * (step in run.during)
        end = 0.0
        for _ in range(3):
            work(12)
            if run.layout == "ddp":
                end = all_reduce(everyone, step, True, end)
            else:
                for first in everyone[::2]:
                    all_reduce([first, first + 1], step, False)
        if run.layout == "ddp":
            now = [end + 20_000] * run.ranks
        else:
            for first in (0, 1):
                all_reduce(everyone[first::2], step, False)
        ends.append(max(now))

    (folder / "collectives").mkdir(parents=True)
    for rank in everyone:
        origin, rate = 18 * 10**17 + run.hosts * rng.randrange(10**9), 1 + run.hosts * rng.uniform(-5e-5, 5e-5)
        header = {"type": "header", "format": "rankwise collectives", "version": 1, "rank": rank}
        lines = [header | {"world_size": run.ranks, "host": f"node{rank * run.hosts}", "started_ns": origin}]
        lines += [{"type": "group", "name": name, "ranks": list(own)} for own, name in groups.items() if rank in own]
        lines += [
            line | {"start_ns": origin + int(start * rate), "end_ns": origin + int(end * rate)}
            for line, start, end in calls[rank]
        ]
        text = "".join(json.dumps(line) + "\n" for line in lines)
        (folder / "collectives" / f"rank{rank}_collectives.jsonl.gz").write_bytes(gzip.compress(text.encode(), 1))
    return [later - earlier for earlier, later in itertools.pairwise(ends)]
