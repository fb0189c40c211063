"""Writes one small example of each stored format, with whichever rankwise is installed.

    python tests/released/make.py tests/released/NAME

Run it with a release that has raised a format's version, and commit the folder. The folders of earlier releases are
never written again. `test_released.py` has the values that they must give.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from rankwise import checkpoint, history
from rankwise.embedding import KVEmbedding, RowWiseAdagrad, Table


def command(*arguments):
    subprocess.run([sys.executable, "-m", "rankwise", *arguments], check=True, capture_output=True)


def launcher(job):
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    return [sys.executable, "-m", "torch.distributed.run", *options, str(Path(__file__).resolve()), job]


def make_table():
    """Three commits, and then rows that reached the file but were never committed."""
    table = Table("table", 4, state_width=1, seed=7, cache_bytes=200)
    table.put(range(40), torch.arange(200.0).view(40, 5))
    table.commit()
    table.put([-1, 2**63 - 1], torch.full((2, 5), 0.5))
    table.commit()
    table.put(range(5), -torch.ones(5, 5))
    table.commit()
    table.put(range(30, 60), torch.zeros(30, 5))
    table.close(commit=False)


def make_history():
    """A pack, loose files, a failure, a private batch, an accepted regression and a token."""
    for number in range(10):
        latency = 10 if number < 5 else 20
        second = "b,8,OOM" if number == 2 else "b,8,3.5"
        Path("results.csv").write_text(f"model,batch_size,latency (ms)\na,8,{latency}\n{second}\n")
        origin = {"commit": f"c{number}", "branch": "main", "time": f"2026-01-{number + 1:02}"}
        history.add("results.csv", "history", **origin)
        if number == 6:
            command("history", "compact", "--store", "history")
    Path("results.csv").write_text("model,latency (ms)\nunreleased,1\n")
    for private in (False, True):
        history.add("results.csv", "history", **origin, private=private)
    history.accept(history.check("history").regressions, "history", reason="meant")
    command("history", "token", "create", "runner", "--store", "history")
    Path("results.csv").unlink()
    rows = history.query("SELECT * FROM results ORDER BY batch, position", "history").to_pylist()
    Path("history.json").write_text(json.dumps(rows, default=str))


def save_checkpoints(rank):
    with Table(f"scratch/{rank}", 2, state_width=1) as table:
        table.put([rank, rank + 2], torch.full((2, 3), rank + 1.0))
        model = nn.Sequential(KVEmbedding(table, group=dist.group.WORLD), nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
        for value, parameter in enumerate(model[1].parameters(), 1):
            parameter.data.fill_(value)
            parameter.grad = torch.full_like(parameter, value)
        optimizer.step()
        state = {
            "model": model,
            "optimizer": optimizer,
            "sparse": RowWiseAdagrad(model, 0.25),
            "uneven": checkpoint.UnevenShard.from_local(torch.arange(10.0).split([7, 3])[rank]),
            "seen": {3: "three", (1, "a"): 2.5},
            "pair": (torch.ones(2).bfloat16(), "text"),
        }
        for step in (10, 20):
            checkpoint.Checkpoints("checkpoints").save(state | {"step": step}, step)


def train(rank):
    """Rank 1 loses 30 ms in each step."""
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(20):
        time.sleep(0.01 + 0.03 * rank)
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()


def main(folder):
    script = launcher("save_checkpoints"), launcher("train")
    Path(folder).mkdir()
    os.chdir(folder)
    os.environ["GIT_CEILING_DIRECTORIES"] = str(Path.cwd().parent)
    make_table()
    make_history()
    subprocess.run(script[0], check=True)
    subprocess.run(["rm", "-r", "scratch"], check=True)
    command("record", "-o", "recording", "--steps", "6", "--", *script[1])


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        {"save_checkpoints": save_checkpoints, "train": train}[sys.argv[1]](dist.get_rank())
        dist.destroy_process_group()
    else:
        main(sys.argv[1])
