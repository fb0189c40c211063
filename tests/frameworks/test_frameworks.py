"""Other people's training loops, recorded as they are."""

import json
import os
import sys
from pathlib import Path

import pytest

import rankwise
from tests.programs import free_ports
from tests.ranks import LOOPBACK
from tests.recorded import named, step_numbers, trace

HERE = Path(__file__).parent


def recorded(cli, folder, *job):
    window = ("--skip", 2, "--steps", 7)
    result = cli("record", "-o", folder, *window, "--json", sys.executable, *job, cwd=folder, env=os.environ | LOOPBACK)
    assert result.returncode == 0, result.stderr
    printed = json.loads(result.stdout)
    assert (step_numbers(trace(folder, 1)), printed["collectives"]["unmatched"]) == (list(range(2, 9)), 0)
    late = [(each["ranks"], each["cause"]) for each in printed["findings"] if each["kind"] == "straggler"]
    assert late[:1] == [([1], "data_loading")]
    return printed, {each.name for each in rankwise.ops(folder).phases}


def test_hugging_face_trainer(cli, tmp_path):
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", *free_ports(1))
    printed, phases = recorded(cli, tmp_path, *torchrun, HERE / "hugging_face_job.py")
    assert {"forward", "backward", "optimizer"} <= phases
    assert "unfused_cross_entropy" in [each["kind"] for each in printed["findings"]]
    saves = [len(named(trace(tmp_path, 0), name)) for name in ("transformers.save_checkpoint", "safetensors.save")]
    assert saves == [1, 1]


def test_lightning_whose_optimiser_runs_the_whole_step(cli, tmp_path):
    _, phases = recorded(cli, tmp_path, HERE / "lightning_job.py")
    assert {"forward", "backward", "optimizer"} <= phases
    assert all(named(trace(tmp_path, 0), name) for name in ("lightning.save_checkpoint", "DataLoader.__iter__"))


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_whose_optimiser_steps_each_group_by_itself(cli, tmp_path, stage):
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", *free_ports(1))
    recorded(cli, tmp_path, *torchrun, HERE / "deepspeed_job.py", stage)
    names = ("enumerate(DataLoader)", "Optimizer.step")
    assert [len(named(trace(tmp_path, 0), name)) for name in names] == [7 * 2, 7 * 2]  # micro-batches, and groups
