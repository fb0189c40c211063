"""What `rankwise record` takes for a step. Each loop runs on real ranks, under the code that the command injects."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rankwise
from rankwise.capture.boundaries import Boundaries
from rankwise.capture.tracker import tracker
from tests.ranks import run_ranks
from tests.recorded import named, recorded, step_numbers, trace


class Counter:
    steps = 0

    def on_sign(self):
        self.steps = 0

    def on_iteration(self, number, _):
        self.steps = number

    def on_step(self):
        self.steps += 1


def count_steps(_, style):
    Boundaries(counter := Counter()).watch_training()
    model, other = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.Linear(2, 2)
    model(torch.ones(2))
    optimisers = [
        torch.optim.SGD(each.parameters()) for each in (model, other) if style not in ("by hand", "inference")
    ]
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 1) for each in optimisers]
    if style == "compiled":
        model = torch.compile(model, backend="eager", fullgraph=True)
        optimisers[0].step = torch.compile(optimisers[0].step, backend="eager")
    for _ in range(5):
        for _ in range(3 if style == "accumulating" else 1):
            loss = nn.MSELoss()(other(model(torch.ones(2))), torch.ones(2))
            if style == "functional":
                torch.autograd.grad(loss, list(model.parameters()))
            elif style != "inference":
                loss.backward()
        if style == "group by group":  # as ZeRO does
            for parameter in model.parameters():
                optimisers[0].param_groups[0]["params"] = [parameter]
                optimisers[0].step()
        else:
            for each in [*optimisers, *schedulers[1:]]:
                each.step()
    return counter.steps


@pytest.mark.parametrize(
    "style", ["two optimisers", "accumulating", "compiled", "by hand", "inference", "functional", "group by group"]
)
def test_steps_are_found_in_each_style_of_loop(style):
    assert run_ranks(count_steps, 1, style) == [6 if style == "inference" else 5]


def update(model, optimiser):
    model(torch.ones(2)).sum().backward()
    dist.all_reduce(model.weight.grad)
    optimiser.step()
    time.sleep(0.01)


def trained():
    model = nn.Linear(2, 2)
    return model, torch.optim.SGD(model.parameters())


@torch.no_grad()
def run_model(model, times=3):
    for _ in range(times):
        model(torch.ones(2)).cumsum(0)


def gan(rank):
    generator, critic = trained(), trained()
    for _ in range(10):
        for _ in range(5):
            run_model(generator[0], 1)
            update(*critic)
        update(*generator)
        if rank == 0:
            run_model(generator[0])


def rollouts(rank):
    policy = trained()
    for _ in range(10):
        run_model(policy[0], 3 + rank)
        for _ in range(6):
            update(*policy)


def samples_on_one_rank(rank):
    model = trained()
    for step in range(40):
        if rank == 0 and step % 4 == 0:
            run_model(model[0])
        update(*model)


def evaluates_from_the_start(_):
    model = trained()
    for step in range(40):
        if step % 4 == 0:
            run_model(model[0].eval(), 1)
        update(model[0].train(), model[1])


@pytest.mark.parametrize(
    ("loop", "updates"), [(gan, 6), (rollouts, 6), (samples_on_one_rank, 1), (evaluates_from_the_start, 1)]
)
def test_a_step_is_one_whole_iteration_on_every_rank(tmp_path, loop, updates):
    run_ranks(recorded, 2, loop, tmp_path, {"steps": 4})
    for rank in range(2):
        assert step_numbers(trace(tmp_path, rank)) == [5, 6, 7, 8]
        assert len(named(trace(tmp_path, rank), "Optimizer.step")) == 4 * updates
    result = rankwise.analyze(tmp_path)
    assert result.collectives.matched == 4 * updates
    assert rankwise.analyze(tmp_path / "collectives").steps <= (10 if updates > 1 else 40)


def test_an_evaluation_is_a_kind_of_its_own_however_short(tmp_path):
    run_ranks(recorded, 2, evaluates_from_the_start, tmp_path, {})
    kinds = {kind.name: kind.steps for kind in rankwise.analyze(tmp_path).step_kinds}
    assert kinds == {"training": 6, "training and evaluation": 2}


class LanguageModel(nn.Embedding):
    def forward(self, input_ids, use_cache):
        return super().forward(input_ids)


@torch.no_grad()
def generates(_):
    model = LanguageModel(9, 4)
    for length in (2, 1, 1, 1) * 4:  # prompts so short that no amount of work would tell them
        model(input_ids=torch.zeros(1, length, dtype=torch.long), use_cache=True)


def test_prefills_and_decodes_are_marked(tmp_path):
    run_ranks(recorded, 1, generates, tmp_path, {})
    assert {kind.name: kind.steps for kind in rankwise.analyze(tmp_path).step_kinds} == {"decode": 6, "prefill": 2}


def captures_graphs(_):
    """As a server does at start-up, for each batch size. Returns whether a capture was on at each start and stop."""
    profiler, seen = torch.autograd.profiler.profile, []
    for name in ("_prepare_trace", "_start_trace", "__exit__"):
        original = getattr(profiler, name)
        setattr(profiler, name, lambda *args, call=original: (seen.append(tracker.clock.capturing), call(*args))[1])
    model = nn.Linear(2, 2)
    for _ in range(20):
        run_model(model, 1)
        tracker.clock.set_capturing(True)
        run_model(model, 1)
        tracker.clock.set_capturing(False)
    return seen


@pytest.mark.parametrize("skip", [4, 5])
def test_the_profiler_never_starts_or_stops_during_a_capture(tmp_path, skip):
    assert run_ranks(recorded, 1, captures_graphs, tmp_path, {"skip": skip}) == [[False] * 3]


SCRIPT = """
import sys, torch
{imports}

def in_script(count):
    if count:
        in_script(count - 1)
    torch.ones(2).cumsum(0)

step = {step}

if __name__ == "__main__":
    for _ in range(6):
        step(2)
        torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
    assert sys.gettrace() is None
"""
LIBRARY = """
import torch

def function(count):
    for _ in range(count + 1):
        torch.ones(2).cumsum(0)

class Trainer:
    def method(self, count): function(count)
    @staticmethod
    def static(count): function(count)
"""


@pytest.mark.parametrize(
    ("name", "imports", "step"),
    [
        ("train:in_script", "", "in_script"),
        ("train.py:in_script", "", "torch.compile(in_script, backend='eager')"),
        ("my.library:function", "from my.library import function", "function"),
        ("my.library:Trainer.method", "import my.library", "my.library.Trainer().method"),
        ("my.library:Trainer.static", "import my.library", "my.library.Trainer().static"),
    ],
)
def test_a_named_function_is_the_step(cli, tmp_path, job_python, name, imports, step):
    (tmp_path / "my").mkdir()
    (tmp_path / "my/library.py").write_text(LIBRARY)
    (tmp_path / "train.py").write_text(SCRIPT.format(imports=imports, step=step))
    options = ("--step-function", name, "--skip", 2, "--steps", 3)
    result = cli("record", "-o", "out", *options, "--", job_python, "train.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert step_numbers(trace(tmp_path / "out", 0)) == [2, 3, 4]
    assert len(named(trace(tmp_path / "out", 0), "aten::cumsum")) == 9


def test_a_step_function_that_is_not_there_is_named(cli, tmp_path, job_python):
    script = "import torch.distributed as d; d.init_process_group('gloo', 'file://' + __file__ + '.store', rank=0, "
    (tmp_path / "train.py").write_text(script + "world_size=1); d.barrier()")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    command = ("record", "--step-function", "train:setp", job_python, tmp_path / "train.py")
    assert "train has no setp" in " ".join(cli(*command, cwd=tmp_path, env=environment).stdout.split())
    assert "MODULE:NAME" in cli("record", "--step-function", "step", "true", cwd=tmp_path).stderr
