import json
import os
import pickle
import random
import resource
import signal
import sys
import warnings
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from typer.testing import CliRunner

from rankwise import checkpoint
from rankwise.checkpoint import CheckpointError, Checkpoints, CorruptCheckpointError, UnevenShard, writing
from rankwise.checkpoint.boxes import Box, flaw
from rankwise.checkpoint.folder import Folder
from rankwise.cli.checkpoint import app
from tests.ranks import run_ranks, started

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
DENSE = torch.arange(60.0).view(10, 6)


def sample(value):
    tensors = {
        "big": torch.full((300, 100), value + 0.5).T,
        "half": torch.full((3,), value).bfloat16(),
        "empty": torch.ones(0, 2),
    }
    return tensors | {"nested": [{"flag": torch.tensor(value > 0)}, value], "step": value, "name": ("run", value)}


def assert_same(found, expected):
    assert found.pop("name") == expected.pop("name")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_we_and_pytorch_read_each_other(tmp_path):
    checkpoint.save(sample(1), tmp_path / "ours")
    dcp.save(sample(1), checkpoint_id=tmp_path / "stock")
    states = [sample(0) for _ in range(3)]
    assert checkpoint.load(states[0], tmp_path / "ours").verified
    dcp.load(states[1], checkpoint_id=tmp_path / "ours")
    with pytest.warns(checkpoint.UnverifiedWarning):
        assert not checkpoint.load(states[2], tmp_path / "stock").verified
    for each in states:
        assert_same(each, sample(1))


def partition(box, draw, parts):
    if parts == 1:
        return [box]
    dim, left = draw.randrange(len(box.sizes)), draw.randrange(1, parts)
    cut, (offsets, sizes) = draw.randint(0, box.sizes[dim]), map(list, box)
    first = Box(box.offsets, (*sizes[:dim], cut, *sizes[dim + 1 :]))
    offsets[dim], sizes[dim] = offsets[dim] + cut, sizes[dim] - cut
    return partition(first, draw, left) + partition(Box(tuple(offsets), tuple(sizes)), draw, parts - left)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(1, 6), st.randoms(use_true_random=False))
def test_a_flaw_is_found_exactly_where_a_cell_is_not_covered_once(shape, parts, draw):
    whole = Box.whole(shape)
    boxes = (partition(whole, draw, parts) + partition(whole, draw, 3)[: draw.randrange(2)])[draw.randrange(2) :]
    counts = torch.zeros(shape)
    for box in boxes:
        counts[box.within(whole)] += 1
    found = flaw(boxes, shape)
    assert (
        counts.eq(1).all()
        if found is None
        else counts[found[0].within(whole)].eq(len(found[1])).all() and len(found[1]) != 1
    )


def random_partitions(rank, folder):
    draw, writing.CHUNK_BYTES = random.Random(0), 200_000
    for trial in range(25):
        shape = [draw.randint(1, 60 if trial % 3 == 0 else 6) for _ in range(draw.randint(1, 3))]
        dense, whole = torch.arange(np.prod(shape)).view(shape), Box.whole(shape)
        saved, wanted = (partition(whole, draw, 3)[rank] for _ in range(2))
        checkpoint.save({"x": UnevenShard(dense[saved.within(whole)], saved.offsets, shape)}, folder)
        checkpoint.load({"x": UnevenShard(local := torch.zeros(wanted.sizes), wanted.offsets, shape)}, folder)
        assert torch.equal(local, dense[wanted.within(whole)].float())
    checkpoint.save({"x": UnevenShard.from_local(DENSE.split([7, 0, 3])[rank])}, folder)
    for offsets, words in (
        ([0, 4, 7], r"no rank has x\[3:4, 0:6\]"),
        ([0, 2, 7], r"ranks 0 and 1 each have x\[2:3, 0:6\]"),
    ):
        with pytest.raises(CheckpointError, match=words):
            checkpoint.save({"x": UnevenShard(DENSE[:3], (offsets[rank], 0), (10, 6))}, folder)
    with pytest.raises(CheckpointError, match="wrap each in UnevenShard"):
        checkpoint.save({"x": DENSE[:rank]}, folder)
    with pytest.raises(CheckpointError, match="with different values"):
        checkpoint.save({"x": UnevenShard(DENSE + rank, (0, 0), (10, 6))}, folder)
    with pytest.raises(CheckpointError, match="Give every rank the same path"):
        checkpoint.save({"x": DENSE}, folder / str(rank))
    if (first := dist.new_group([0])) == dist.GroupMember.NON_GROUP_MEMBER:
        with pytest.raises(CheckpointError, match="not in the given group"):
            checkpoint.save({"x": DENSE}, folder, group=first)


def onto_two(rank, folder):
    columns = distribute_tensor(torch.zeros(10, 6), dist.init_device_mesh("cpu", (2,)), [Shard(1)])
    checkpoint.load({"x": columns}, folder)
    checkpoint.save({"x": columns, "large": torch.ones(2000, 1000)}, folder)
    rows, read = UnevenShard.from_local(torch.zeros((1, 9)[rank], 6)), []
    for state in ({"x": rows}, {"large": UnevenShard.from_local(torch.zeros(1000, 1000))}):
        before = int(Path("/proc/self/io").read_text().split()[1])
        checkpoint.load(state, folder)
        read.append(int(Path("/proc/self/io").read_text().split()[1]) - before)
    assert torch.equal(rows.local, DENSE.split([1, 9])[rank]) and read[1] < 4.5e6
    factored_state(columns.device_mesh, folder / "factored")
    with warnings.catch_warnings(action="error"):  # each stage leaves out only what the other takes
        checkpoint.save(stage := {"model": nn.ModuleDict({f"layer{rank}": nn.Linear(2, 2)})}, folder / "stages")
        checkpoint.load(stage, folder / "stages")


def factored_state(mesh, folder):
    weights = []
    for action in (checkpoint.save, checkpoint.load):
        weight = nn.Parameter(distribute_tensor(DENSE.clone(), mesh))
        weight.grad, optimizer = weight.detach() + 1, torch.optim.Adafactor([weight])
        if action is checkpoint.save:
            optimizer.step()
        action({"weight": weight, "optimizer": optimizer}, folder)
        optimizer.step()
        weights.append(weight.to_local())
    assert torch.equal(*weights)


def test_any_layout_loads_into_any_other_and_a_rank_reads_only_its_part(tmp_path):
    run_ranks(random_partitions, 3, tmp_path)
    dcp.load(state := {"x": torch.zeros(10, 6)}, checkpoint_id=tmp_path)
    assert torch.equal(state["x"], DENSE)
    run_ranks(onto_two, 2, tmp_path)


def training(_, folder, resumes):
    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    state = {"model": model, "optimizer": optimizer, "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)}
    checkpoints = Checkpoints(folder, keep=2)
    first = checkpoints.load_latest(state) if resumes else 0
    for step in range(first + 1, 7):
        loss = model(torch.full((2, 5), step / 5)).square().sum()
        (loss if torch.__version__ >= "2.9" else loss / dist.get_world_size()).backward()  # on gloo, 2.8 only sums
        optimizer.step(), optimizer.zero_grad(), state["schedule"].step()
        if step <= 4 and not resumes:
            checkpoints.save(state, step, background=True)
    checkpoint.verify(folder / "step-3")
    return first, checkpoints.steps(), [each.full_tensor().tolist() for each in model.parameters()]


def test_training_resumes_on_other_ranks_from_the_latest_that_verifies(tmp_path):
    _, steps, expected = run_ranks(training, 2, tmp_path, False)[0]
    next((tmp_path / "step-4").glob("*.distcp")).unlink()
    first, _, found = run_ranks(training, 3, tmp_path, True)[0]
    assert (steps, first) == ([3, 4], 3)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_every_flipped_bit_and_every_cut_is_found(tmp_path):
    checkpoint.save(sample(1), tmp_path)
    draw = random.Random(0)
    for path in tmp_path.iterdir():
        data = path.read_bytes()
        places = [
            *draw.sample(range(len(data)), 40),
            *range(0, len(data[:2000]), 97),
            *range(len(data) - 40, len(data)),
        ]
        flips = [data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :] for at in places]
        for damaged in (*flips, data[:-1], data[:-20], b""):
            path.write_bytes(damaged)
            for action in (checkpoint.verify, lambda own: checkpoint.load(sample(0), own)):
                with pytest.raises(
                    CorruptCheckpointError, match=f"{path.name} is damaged{' at ' * (path.suffix != '')}"
                ):
                    action(tmp_path)
        path.write_bytes(data)


def killed(rank, folder, victim, stage, value):
    """The victim dies as it comes to that call."""
    owner, name = {
        "write": (writing, "write_tensor"),
        "commit": (Folder, "replace"),
        "rename": (Path, "replace"),
        "clean": (Folder, "remove"),
    }[stage]
    calls, original = iter(range(stage == "write")), getattr(owner, name)
    if rank == victim:
        setattr(
            owner,
            name,
            lambda *own: original(*own) if next(calls, None) is not None else os.kill(os.getpid(), signal.SIGKILL),
        )
    checkpoint.save({name: UnevenShard.from_local(torch.full((3,), value)) for name in "ab"}, folder)


def on_s3(rank, settings, *rest):
    os.environ.update(settings)
    sys.modules["fsspec"].AbstractFileSystem.clear_instance_cache()
    return killed(rank, *rest) if rest[1:] else values_in(*rest)


def values_in(folder):
    checkpoint.load(state := {name: torch.zeros(6) for name in "ab"}, folder, alone=True)
    return {*torch.cat([*state.values()]).tolist()}, Folder(folder).names()


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_a_kill_at_any_stage_leaves_the_old_checkpoint_or_the_new(tmp_path, request, kind):
    settings, folder = (request.getfixturevalue("s3")[1], "s3://traces/checkpoint") if kind == "s3" else ({}, tmp_path)
    stages = [(None, "write", 1), (1, "write", 1), (0, "commit", 1), (0, "clean", 4), (None, "write", 5)]
    for value, (victim, stage, expected) in enumerate(
        stages + [(0, "write", 5), (0, "rename", 5), (None, "write", 8)] * (kind != "s3"), 1
    ):
        with started(on_s3, 2, settings, folder, victim, stage, float(value)) as (processes, pipes):
            for process in processes:
                process.join(60)
            statuses = [process.exitcode for process in processes]
            assert statuses == [-signal.SIGKILL if rank == victim else 0 for rank in range(2)]
            if victim is None:
                assert [pipe.recv() for pipe in pipes] == [(True, None)] * 2
        found, files = run_ranks(on_s3, 1, settings, folder)[0] if settings else values_in(folder)
        assert found == {expected}
        if victim is None:
            assert len(files) == 3, files


def disk_fills(rank, folder):
    checkpoint.save({name: UnevenShard.from_local(torch.ones(3)) for name in "ab"}, folder)
    if rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    with pytest.raises(CheckpointError, match=r"Rank 1: Cannot write to .*too large"):
        checkpoint.save({"a": UnevenShard.from_local(torch.zeros(9000))}, folder)


def test_a_full_disk_on_one_rank_raises_on_all_and_leaves_the_old(tmp_path):
    run_ranks(disk_fills, 2, tmp_path)
    found, files = values_in(tmp_path)
    assert found == {1}
    assert len(files) == 3, files


def test_objects_are_refused_by_name_and_nothing_is_run(tmp_path):
    with pytest.raises(CheckpointError, match=r"fractions\.Fraction"):
        checkpoint.save({"x": Fraction(1, 3)}, tmp_path)
    dcp.save({"x": Fraction(1, 3)}, checkpoint_id=tmp_path)
    with pytest.raises(CheckpointError, match=r"fractions\.Fraction"), pytest.warns(checkpoint.UnverifiedWarning):
        checkpoint.load({"x": None}, tmp_path)
    action = type("Action", (), {"__reduce__": lambda _: (os.mkdir, (str(tmp_path / "ran"),))})()
    (tmp_path / ".metadata").write_bytes(pickle.dumps(action))
    with pytest.raises(CheckpointError, match=r"posix\.mkdir"):
        checkpoint.verify(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_wrong_name_or_shape_changes_nothing_and_plain_values_come_back(tmp_path):
    checkpoint.save(
        {"weight": DENSE, "random": np.random.RandomState(0).get_state(), "losses": [torch.ones(())]}, tmp_path
    )
    for wrong, words in (
        ({"wieght": DENSE}, "It has weight"),
        ({"weight": DENSE.T}, r"shape \(10, 6\)"),
        ({"weight": DENSE.char()}, "int8 cannot hold"),
        ({"weight": nn.UninitializedParameter()}, "lazy module"),
    ):
        with pytest.raises(CheckpointError, match=words):
            checkpoint.load(state := {"random": None} | wrong, tmp_path)
        assert state["random"] is None
    assert checkpoint.load(state := {"random": None, "losses": []}, tmp_path).unused == ("weight",)
    assert (state["random"][1][1], state["losses"]) == (1, [1])


def test_keys_that_are_not_strings_and_values_in_tuples_come_back(tmp_path):
    saved = {"seen": Counter({3: 1, "4": 2, (1, "a"): 3}), "deep": {np.int64(7): {None: 1}}}
    checkpoint.save(saved | {"pair": (nn.Identity(), 5)}, tmp_path)
    checkpoint.load(state := {"seen": Counter(), "deep": None, "pair": (nn.Identity(), 0)}, tmp_path)
    assert (state.pop("pair")[1], state) == (5, saved)
    dcp.load(state := {"seen": {"3": 0}}, checkpoint_id=tmp_path)
    assert state == {"seen": {"3": 1}}


def test_commands(cli, tmp_path):
    from safetensors.torch import load_file

    def run(*arguments):
        """In this process, which has imported torch already."""
        return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).stdout

    dcp.save({"model": {"w": DENSE, "b": DENSE[0].bfloat16()}, "step": 3}, checkpoint_id=tmp_path)
    assert "unverified" in run("reshard", tmp_path, tmp_path, "--ranks", 4, "--dim", 1)
    listed = json.loads(run("inspect", tmp_path, "--json"))
    assert (listed["checksums"], [each["chunks"] for each in listed["entries"]]) == (True, [3, 1, 1])
    run("export", tmp_path, "-o", tmp_path / "m.safetensors", "--prefix", "model")
    torch.testing.assert_close(load_file(tmp_path / "m.safetensors"), {"w": DENSE, "b": DENSE[0].bfloat16()})
    (tmp_path / listed["files"][1]).write_bytes(b"")
    done = cli("checkpoint", "verify", tmp_path)
    assert (done.returncode, "model.w" in done.stdout) == (1, True)
