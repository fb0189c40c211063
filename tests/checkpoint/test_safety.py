"""Ways in which a save or a load could lose state without a word."""

import enum
import os
import random
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rankwise import checkpoint
from rankwise.checkpoint import CheckpointError, Checkpoints, PerRank
from rankwise.checkpoint.folder import Folder
from tests.ranks import run_ranks


class Loader:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = state


def differing_state(rank, folder):
    one_value = torch.zeros(3000, 1000)
    one_value[2999, 777] = rank
    differing = [one_value, np.arange(3) + rank, {rank}, (None, 1j * rank), [torch.float16, torch.float32][rank]]
    for value in differing:
        with pytest.raises(CheckpointError, match=r"^x differs between ranks 0 and 1, so nothing was saved"):
            checkpoint.save({"x": value, "same": ({"a", "b", "c"}, np.ones(2), float("nan"))}, folder / "refused")
    assert not (folder / "refused").exists()
    checkpoint.save({"log": {"loss": rank}, "x": one_value}, folder / "first", from_first_rank=["log.*", "x"])
    checkpoint.load(state := {"log": {}, "x": one_value}, folder / "first")
    assert (state["log"], one_value.sum()) == ({"loss": 0}, 0)

    model = DistributedDataParallel(nn.BatchNorm1d(2))
    model(torch.eye(2) + rank).sum().backward()
    checkpoint.save({"model": model}, folder / "ddp")
    with pytest.raises(CheckpointError, match="running_mean differs"):
        checkpoint.save({"model": model.module}, folder / "ddp")

    def own_state(seed):
        generators = [torch.Generator().manual_seed(seed), np.random.default_rng(seed), random.Random(seed)]
        values = {"loader": Loader(at=seed), "count": seed, "rows": torch.full((1 + rank,), seed)}
        return {"random": [*map(PerRank, generators)]} | {name: PerRank(value) for name, value in values.items()}

    def seen(state):
        first, second, third = (each.value for each in state["random"])
        numbers = torch.rand((), generator=first).item(), second.random(), third.random()
        return numbers, state["loader"].value.state, state["count"].value, state["rows"].value.tolist()

    checkpoint.save(saved := own_state(rank), folder / "own")
    checkpoint.load(loaded := own_state(9), folder / "own")
    assert seen(loaded) == seen(saved)
    with pytest.raises(CheckpointError, match=r"each of 2 ranks .* loaded on 1"):
        checkpoint.load(own_state(9), folder / "own", alone=True)


def test_state_that_differs_between_ranks_is_refused_or_kept_for_each(tmp_path):
    run_ranks(differing_state, 2, tmp_path)


@pytest.mark.filterwarnings("ignore:The background save")
def test_a_failed_background_save_is_raised_once_by_the_next_call(tmp_path, monkeypatch):
    checkpoints, state = Checkpoints(tmp_path), {"w": torch.ones(2)}
    checkpoints.save(state, 1)

    def failing():
        with monkeypatch.context() as patched:
            patched.setattr("rankwise.checkpoint.writing.write_tensor", lambda *_: os.write(-1, b""))
            done = threading.Event()
            (future := checkpoints.save(state, 2, background=True)).add_done_callback(lambda _: done.set())
            assert done.wait(30)
        return future

    first = tmp_path / "step-1"
    for call in (
        lambda: checkpoints.save(state, 1),
        lambda: checkpoints.load_latest(state),
        lambda: checkpoint.load(state, first),
        lambda: checkpoint.verify(first),
    ):
        failing()
        with pytest.raises(CheckpointError, match=r"background save to .*step-2 failed"):
            call()
        call()
    with pytest.raises(CheckpointError, match="bad file descriptor"):
        failing().result()
    assert checkpoints.load_latest(state) == 1


LAST_SAVE_FAILS = """
import multiprocessing, resource, sys, torch
from rankwise import checkpoint

def save():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000,) * 2)
    checkpoint.save({"w": torch.ones(200_000)}, sys.argv[1], background=True)

process = multiprocessing.get_context("fork").Process(target=save)
process.start()
process.join()
unclosed = open(sys.argv[1] + "/log", "w")
unclosed.write(f"the child's status is {process.exitcode}")
save()
"""


def test_a_failed_last_save_fails_the_process_after_its_other_clean_up(tmp_path):
    done = subprocess.run([sys.executable, "-c", LAST_SAVE_FAILS, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("rankwise: The background save")) == (1, 2)
    assert (tmp_path / "log").read_text() == "the child's status is 1"


def race(_, settings, path):
    """One saver stops before each of its calls to the store in turn, while the other saves from start to end."""
    os.environ.update(settings)
    sys.modules["fsspec"].AbstractFileSystem.clear_instance_cache()
    calls_left, main = [-1], threading.current_thread()

    def save(value):
        checkpoint.save({"w": torch.full((3,), value)}, path, alone=True)

    def interrupted(method):
        def call(*arguments):
            if threading.current_thread() is main:
                calls_left[0] -= 1
                if calls_left[0] == -1:
                    with ThreadPoolExecutor(1) as pool:
                        pool.submit(save, 2).result()
            return method(*arguments)

        return call

    for name in ("names", "size", "creating", "touch", "replace", "remove"):
        setattr(Folder, name, interrupted(getattr(Folder, name)))
    survivors = []
    for stop in range(100):
        calls_left[0] = -1
        save(0)
        calls_left[0] = stop
        save(1)
        was_stopped, calls_left[0] = calls_left[0] < 0, -1
        checkpoint.load(state := {"w": torch.zeros(3)}, path, alone=True)
        if not was_stopped:
            break
        survivors.append(int(state["w"][0]))
    return survivors, len(Folder(path).names())


@pytest.mark.parametrize("kind", ["folder", "memory", "s3"])
def test_of_two_savers_to_one_path_the_last_to_commit_survives(tmp_path, request, kind):
    settings = request.getfixturevalue("s3")[1] if kind == "s3" else {}
    path = {"folder": tmp_path, "memory": "memory://race", "s3": "s3://traces/race"}[kind]
    survivors, files = run_ranks(race, 1, settings, path)[0]
    assert survivors == sorted(survivors)
    assert ({*survivors}, files) == ({1, 2}, 2)


def test_what_a_save_on_another_machine_left_is_removed_only_when_it_is_old(tmp_path):
    left = [tmp_path / f"{'a' * 16}.{'b' * 16}-1.saving", tmp_path / f"{'a' * 16}_0.distcp"]
    for is_old in (False, True):
        for path in left:
            path.touch()
            os.utime(path, (0, 0) if is_old else None)
        checkpoint.save({"x": 1}, tmp_path)
        assert [path.exists() for path in left] == [not is_old] * 2


def test_after_a_rollback_the_abandoned_steps_are_never_resumed_and_go_first(tmp_path):
    def save(*steps):
        for step in steps:
            Checkpoints(tmp_path, keep=3).save({"step": step}, np.int64(step))
        assert Checkpoints(tmp_path).load_latest(state := {"step": None}) == state["step"] == steps[-1]
        return Checkpoints(tmp_path).steps(), sorted(int(path.name[5:]) for path in tmp_path.iterdir())

    save(100, 200, 300)
    assert save(150) == ([100, 150], [100, 150, 300])
    assert save(300) == ([100, 150, 300], [100, 150, 300])
    assert save(160, 170) == ([150, 160, 170], [150, 160, 170])
    assert save(5) == ([5], [5, 160, 170])
    (tmp_path / "step-5/.metadata").unlink()
    with pytest.raises(CheckpointError, match="was abandoned"):
        Checkpoints(tmp_path).load_latest({"step": None})


@pytest.mark.parametrize(
    ("fits", "too_large", "dtype"),
    [
        (2**31 - 1, 3_000_000_000, torch.int32),
        (255, -1, torch.uint8),
        (2**24, 2**24 + 1, torch.float32),
        (2048, 100_000, torch.float16),
        (float("inf"), -1e5, torch.float16),
        (0.1, 500.0, torch.float8_e4m3fn),
    ],
)
def test_a_conversion_may_round_but_not_wrap_or_overflow(tmp_path, fits, too_large, dtype):
    for wrap in (lambda tensor: tensor, lambda tensor: (tensor,)):
        target = torch.zeros(2, dtype=dtype)
        checkpoint.save({"step": 1, "x": wrap(torch.tensor([fits, too_large]))}, tmp_path)
        with pytest.raises(CheckpointError, match=f"has the value {too_large}"):
            checkpoint.load(state := {"step": 0, "x": wrap(target)}, tmp_path)
        assert (state["step"], target.float().any()) == (0, False)
        checkpoint.save({"x": wrap(torch.tensor([fits, fits]))}, tmp_path)
        checkpoint.load({"x": wrap(target)}, tmp_path)
        assert target.double().tolist() == pytest.approx([fits] * 2, rel=0.02)


def test_tensors_in_tuples_are_filled_in_place(tmp_path):
    def state(tensors, number):
        return {"pair": (tensors[0], number), "deep": [(number, ({"key": tensors[1]},))]}

    checkpoint.save(state(torch.ones(2, 3), 7), tmp_path)
    checkpoint.load(loaded := state(tensors := torch.zeros(2, 3), 0), tmp_path)
    assert (tensors.all(), loaded["pair"][1], loaded["deep"][0][0]) == (True, 7, 7)
    with pytest.raises(CheckpointError, match=r"pair\.0 has the shape \(3,\)"):
        checkpoint.load(state(torch.zeros(2, 4), 0), tmp_path)


def test_dicts_and_lists_get_all_that_was_saved_and_a_module_that_cannot_is_refused(tmp_path):
    seen = {"a": 5, "b": {}, b"c": {(1, (2,)): 3}}
    saved = {"seen": seen, "losses": [torch.ones(()), torch.ones(())], "loader": Loader(epoch=2, at=3), "other": 1}
    checkpoint.save(saved | {"model": nn.Linear(2, 2)}, tmp_path)
    state = {"seen": Counter(a=0), "losses": [torch.zeros(())], "loader": Loader(epoch=0)}
    for model in (nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False).state_dict(), nn.Identity()):
        with pytest.raises(CheckpointError, match=r"also holds .*model\.bias, which no rank has a place for"):
            checkpoint.load(state | {"model": model}, tmp_path)
    assert state["seen"] == {"a": 0}
    assert "seen.b" in checkpoint.load(state | {"model": model}, tmp_path, partial=True).unused
    assert state["seen"] == {"a": 5}
    assert checkpoint.load(state, tmp_path).unused == ("model.bias", "model.weight", "other")
    assert (dict(state["seen"]), state["losses"], state["loader"].state) == (seen, [1, 1], {"epoch": 2, "at": 3})


def test_a_key_that_cannot_be_made_again_does_not_come_back_as_text(tmp_path):
    phase = enum.Enum("Phase", "TRAIN").TRAIN
    checkpoint.save({"steps": {phase: 4}}, tmp_path)
    with pytest.raises(CheckpointError, match="was a Phase"):
        checkpoint.load({"steps": {}}, tmp_path)
    checkpoint.load(state := {"steps": {phase: 0}}, tmp_path)
    assert state == {"steps": {phase: 4}}
