import shutil

import pytest

from rankwise import history
from tests.manual import ROOT, shell

TRAIN = """
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
weight = torch.nn.Parameter(torch.ones(8))
optimizer = torch.optim.SGD([weight])
for _ in range(14):
    weight.sum().backward()
    dist.all_reduce(weight.grad)
    optimizer.step()
dist.destroy_process_group()
"""
OUT_OF_MEMORY = "[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"


@pytest.fixture(scope="session")
def _project(tmp_path_factory, slow_loader, healthy):
    folder = tmp_path_factory.mktemp("project")
    for name, traces in {"traces": slow_loader, "before": slow_loader, "after": healthy}.items():
        shutil.copytree(traces, folder / name)
    shutil.copytree(ROOT / "examples", folder / "examples")
    (folder / "train.py").write_text(TRAIN)
    (folder / "slurm-1234.out").write_text("step\n" * 80_411 + OUT_OF_MEMORY)
    (folder / "results.json").write_text(shell("rankwise analyze traces --json", folder))
    shell("git init -qb main", folder)
    for number in range(8):
        commit = f"git commit -q --allow-empty -m {number} && git rev-parse HEAD"
        commit = shell(commit, folder, GIT_COMMITTER_DATE=f"2026-01-0{number + 1}T00:00Z").strip()
        (folder / "new.csv").write_text(f"model,dtype,latency_ms\nm,float32,{10 + number / 100}\nm,int8,5\n")
        where = {"commit": commit, "branch": "main", "store": folder / ".rankwise/history"}
        history.add(folder / "new.csv", **where)
    shell("git update-ref refs/remotes/origin/main HEAD~", folder)
    return folder


@pytest.fixture
def project(_project, tmp_path):
    """A reader's folder, with the files that the examples name."""
    return shutil.copytree(_project, tmp_path / "project")
