"""Real gloo ranks under the real profiler. The faults are large, so that a busy machine cannot hide them."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import rankwise
from tests import real_faults
from tests.handmade import finding, verdicts
from tests.invariants import check_all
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
    assert result.findings[0].gain_share > (0.1 if expected[0] == "slow_stage" else 0.2)  # its work only moves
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


@pytest.mark.parametrize("name", ["a hot expert", "logging in two steps", "collecting garbage"])
def test_a_fault_that_is_real_work_is_found(tmp_path, name):
    run_ranks(real_faults.train, 2, name, True, tmp_path)
    assert verdicts(check_all(tmp_path))[0] == real_faults.FAULTS[name].answer


def new_lengths_on_rank_1(rank, folder):
    model = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.Linear(64, 64), torch.nn.GELU())
    loss_of = torch.compile(lambda batch: model(batch).sum(), backend="aot_eager", dynamic=False)
    with rankwise.profile(folder, skip=2, steps=8) as profile:
        for step in range(10):
            rows = 64 + step if rank == 1 and step in (4, 7) else 64
            loss_of(torch.randn(rows, 64)).backward()
            torch.distributed.all_reduce(model[1].weight.grad)
            profile.step()


def test_one_ranks_recompiles_are_the_headline(tmp_path):
    run_ranks(new_lengths_on_rank_1, 2, tmp_path)
    result = check_all(tmp_path)
    assert verdicts(result)[0] == ("recompile", (1,), "compile")
    assert result.verdict == result.findings[0].summary
    assert result.findings[0].overall_share > 0.5


def training_then_evaluation(rank, folder):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with rankwise.profile(folder, skip=2, steps=8) as profile:
        for step in range(10):
            if step in (5, 8):
                with torch.no_grad():
                    torch.distributed.all_reduce(sum(model(torch.randn(256, 256)).sum() for _ in range(30)))
            else:
                model(torch.randn(256, 256)).sum().backward()
                optimizer.step()
            profile.step()


def test_evaluation_is_a_kind_of_step(tmp_path):
    run_ranks(training_then_evaluation, 2, tmp_path)
    assert {kind.name: kind.steps for kind in check_all(tmp_path).step_kinds} == {"training": 6, "evaluation": 2}


def late_to_a_barrier(rank, folder, barrier):
    """Under the stock profiler, which stamps no collective. A FileStore polls, so its waits end a little late."""
    store = torch.distributed.FileStore(str(folder / ".store"), 3)
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=6),
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(folder / f"rank{rank}.json")),
        with_stack=True,
    ) as profiler:
        for step in range(7):
            if rank == 2:
                time.sleep(0.2)
            if barrier == "monitored":
                torch.distributed.monitored_barrier()
            else:
                store.set(f"{step} {rank}", "here")
                store.wait([f"{step} {other}" for other in range(3)])
            torch.distributed.all_reduce(torch.ones(64, 64) @ torch.ones(64, 64))
            profiler.step()


@pytest.mark.parametrize("barrier", ["monitored", "store"])
def test_ranks_that_wait_in_a_barrier_are_victims(tmp_path, barrier):
    run_ranks(late_to_a_barrier, 3, tmp_path, barrier)
    result = check_all(tmp_path)
    assert verdicts(result)[0] == ("straggler", (2,), "host")
    assert result.findings[0].gain_us == pytest.approx(200_000, rel=0.15)
