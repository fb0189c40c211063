"""Jobs that do something unusual, and must run under `rankwise record` as they do without it."""

import pickle
import subprocess
import sys
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from rankwise.capture.asking import request_window
from rankwise.capture.boundaries import Boundaries
from rankwise.records.plan import WindowRequest
from tests.capture.test_steps import Counter
from tests.programs import free_ports, wait_until
from tests.ranks import run_ranks, started
from tests.recorded import log_lines, recorded, step_numbers, trace


class ListsParameters(nn.Linear):
    def parameters(self):
        return [self.weight]


class HasSettings(nn.Module):
    def __init__(self):
        super().__init__()
        self.parameters = self.named_parameters = {"scale": 2}

    def forward(self, values):
        return values * 2


def calls_odd_models(_):
    traced = torch.jit.trace(nn.Linear(2, 3), torch.ones(2))
    return [len(model(torch.ones(2))) for model in (traced, ListsParameters(2, 4), HasSettings())]


def alone(_, loop, folder):
    from rankwise.capture.injected import Injected
    from rankwise.records.plan import RecordingPlan

    Injected(RecordingPlan(str(folder)))
    return loop(0)


def test_a_first_model_that_is_traced_or_has_its_own_parameters(tmp_path):
    assert run_ranks(alone, 1, calls_odd_models, tmp_path) == [[3, 4, 2]]


def own_optimiser():
    class Halving(torch.optim.Optimizer):  # local, so that it is pickled whole, as a script's classes are
        @torch.no_grad()
        def step(self):
            self.param_groups[0]["params"][0].mul_(0.5)

    return Halving([nn.Parameter(torch.ones(1))], {})


def compiles_its_optimiser(_):
    optimiser = own_optimiser()
    step = torch.compile(lambda: optimiser.step(), fullgraph=True, backend="eager")
    for _ in range(3):
        step()
    return optimiser.param_groups[0]["params"][0].item()


def test_an_optimiser_compiles_with_no_graph_break(tmp_path):
    assert run_ranks(alone, 1, compiles_its_optimiser, tmp_path) == [0.125]


def pickles_its_optimiser(_):
    import cloudpickle

    Boundaries(counter := Counter()).watch_training()
    optimiser = own_optimiser()
    pickle.loads(pickled := cloudpickle.dumps(optimiser))
    optimiser.step()
    return pickled, counter.steps


def test_a_pickled_optimiser_holds_nothing_of_ours():
    pytest.importorskip("cloudpickle")
    ((pickled, steps),) = run_ranks(pickles_its_optimiser, 1)
    assert steps == 1
    program = "import pickle, sys; pickle.load(sys.stdin.buffer).step(); assert 'rankwise' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], input=pickled, check=True)


def train(steps, until=lambda: False):
    optimiser, done = torch.optim.SGD(nn.Linear(2, 2).parameters()), torch.zeros(1)
    for _ in range(steps):
        time.sleep(0.02)
        dist.all_reduce(done.fill_(until()))
        optimiser.step()
        if done:
            break


def tries_an_update_first(rank):
    if rank == 0:
        torch.optim.SGD(nn.Linear(2, 2).parameters()).step()
    train(6)


def test_a_trial_update_on_one_rank_does_not_shift_its_steps(tmp_path):
    run_ranks(recorded, 2, tries_an_update_first, tmp_path, {"skip": 2, "steps": 2})
    steps = [[call["step"] for call in log_lines(tmp_path, rank)] for rank in range(2)]
    assert steps[0][1:] == steps[1][1:] == [1, 2, 3, 4, 5]


def makes_a_second_world(rank, folder, ports):
    for port in ports:
        dist.destroy_process_group()
        dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        if port == ports[0]:
            train(20)
            time.sleep(1.5 * rank)  # the host of the store has gone meanwhile
    (folder / "second").touch()
    train(3000, (folder / "enough").exists)


def test_a_rank_that_outlives_its_store_takes_requests_in_the_next_world(tmp_path):
    loop = partial(makes_a_second_world, folder=tmp_path, ports=free_ports(2))
    with started(recorded, 2, loop, tmp_path, {"on_request": True}) as (_, pipes):
        wait_until((tmp_path / "second").exists)
        window = request_window(tmp_path, WindowRequest(2), 60)
        wait_until(lambda: len(list(tmp_path.glob("*/rank*_trace.json.gz"))) == 2)
        (tmp_path / "enough").touch()
        assert [pipe.poll(60) and pipe.recv() for pipe in pipes] == [(True, None)] * 2
    assert step_numbers(trace(tmp_path, 1)) == list(window)
