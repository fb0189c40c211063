"""Real gloo ranks under the real profiler. The faults are large, so that a busy machine cannot hide them."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rankwise
from tests.handmade import finding, verdicts
from tests.ranks import run_ranks

SCRIPT = Path(__file__).parents[1] / "examples" / "gloo_job.py"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--layout ddp --ranks 3 --fault data_loading --on 2", ("straggler", (2,), "data_loading")),
        ("--layout ddp --ranks 3 --fault rotating_gc", ("rotating_straggler", (0, 1, 2), "gc")),
        ("--layout fsdp --ranks 2 --fault compute --on 0", ("straggler", (0,), "compute")),
        ("--layout ring --ranks 4 --fault compute --on 3", ("straggler", (3,), "compute")),
        ("--layout pipeline --ranks 4 --fault gc --on 3", ("straggler", (3,), "gc")),
        ("--layout pipeline --ranks 4 --fault compute --on 2", ("slow_stage", (2, 3), "compute")),
    ],
)
def test_a_planted_fault_is_found(tmp_path, options, expected):
    command = [sys.executable, SCRIPT, tmp_path, "--delay-ms", "200", "--layer-ms", "20", *options.split()]
    subprocess.run(command, check=True, timeout=300)
    result = rankwise.analyze(tmp_path)
    assert verdicts(result)[0] == expected
    assert (result.steps, result.collectives.unmatched) == (6, 0)
    assert result.findings[0].gain_share > (0.1 if expected[0] == "slow_stage" else 0.25)  # its work only moves
    assert result.replay_error < 0.013


def long_batches_in_turn(rank, folder):
    weight = torch.randn(512, 512)
    with rankwise.profile(folder, skip=1, steps=8) as profile:
        for step in range(9):
            torch.ones(16_384 if step % 2 == rank else 64, 512) @ weight
            torch.distributed.all_reduce(torch.ones(1))
            profile.step()


def test_uneven_compute_on_a_cpu_is_found_but_could_be_other_processes(tmp_path):
    run_ranks(long_batches_in_turn, 2, tmp_path)
    uneven = finding(rankwise.analyze(tmp_path), "rotating_straggler")
    assert (uneven.cause, uneven.confidence, "--shapes" in uneven.advice) == ("compute", "low", True)
