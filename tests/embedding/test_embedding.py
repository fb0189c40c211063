import copy
import os
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from rankwise import checkpoint
from rankwise.embedding import KVEmbedding, KVEmbeddingBag, KVTensor, RowWiseAdagrad, SparseSGD, Table, TableError
from tests.ranks import run_ranks

IDS = [0, 1, -1, 2**63 - 1, -(2**63), *range(1000, 1020)]
ACTIONS = ["put"] * 4 + ["snapshot", "release", "commit", "crash", "clear"]


@settings(max_examples=150)
@given(
    st.sampled_from([0, 100, 1 << 20]),
    st.lists(st.tuples(st.sampled_from(ACTIONS), st.lists(st.sampled_from(IDS))), max_size=30),
)
def test_a_table_and_its_snapshots_behave_like_dicts(cache_bytes, program):
    with tempfile.TemporaryDirectory() as folder:
        table, now, committed, snapshots = Table(folder, 2, cache_bytes=cache_bytes), {}, {}, []
        initial = dict(zip(IDS, table.get(IDS).tolist(), strict=True))
        for turn, (action, ids) in enumerate(program):
            if action == "put":
                table.put(ids, rows := torch.tensor([[turn, at] for at in range(len(ids))]).view(-1, 2))
                now = now | dict(zip(ids, rows.tolist(), strict=True))
            elif action == "snapshot":
                snapshots.append((table.snapshot(), now))
            elif action == "release" and snapshots:
                snapshots.pop(len(ids) % len(snapshots))[0].release()
            elif action == "commit":
                table.commit()
                committed = now
            elif action == "crash":
                table.close(commit=False)
                table, now, snapshots = Table(folder, cache_bytes=cache_bytes), committed, []
            elif action == "clear" and not snapshots:
                table.clear()
                now = {}
            for source, expected in ((table, now), *snapshots):
                assert source.get(IDS).tolist() == [*(initial | expected).values()]
                assert (sorted(source.ids().tolist()), len(source)) == (sorted(expected), len(expected))
        table.close()


def test_space_is_reclaimed_and_a_second_writer_is_refused(tmp_path):
    ids, rows = torch.arange(2000), torch.ones(2000, 4)
    with Table(tmp_path, 4) as table:
        table.put(ids, rows)
        with table.snapshot() as snapshot:
            for value in range(5):
                table.put(ids, rows * value)
                table.commit()
            assert 2 * rows.nbytes <= table.size_bytes <= 3 * rows.nbytes and snapshot.get(ids).eq(1).all()
        table.commit()
        assert table.size_bytes == rows.nbytes and table.get(ids).eq(4).all()
        for action, words in ((lambda: Table(tmp_path), "open already"), (lambda: snapshot.get(ids), "released")):
            with pytest.raises(TableError, match=words):
                action()
    with pytest.raises(TableError, match="dim=4, not 5"):
        Table(tmp_path, 5)


def test_initial_values_depend_on_the_seed_and_the_id_alone(tmp_path):
    one, same, other = (Table(tmp_path / str(at), 64, seed=seed, init_scale=0.5) for at, seed in enumerate((1, 1, 2)))
    rows = one.get(range(2000))
    assert torch.equal(rows[[7, 3]], same.get([7, 3])) and not torch.equal(rows[7], other.get(7))
    assert (rows.abs().max() <= 0.5, abs(rows.mean()) < 0.01, abs(rows.std() - 0.2887) < 0.01) == (True,) * 3
    assert torch.equal(one.get([2**64 - 1]), one.get([-1]))


def test_a_view_acts_like_a_tensor_and_is_saved_as_one(tmp_path):
    view = KVTensor(table := Table(tmp_path / "table", 3), 10)
    dense = view[:].clone()
    for each in (view, dense):
        each[2:4] = torch.ones(2, 3)
        each[torch.tensor([9, 0]), 1:] = 5.0
        each[[5, 5, 6], [0, 2, 1]] = 7.0
    assert (view.shape, view.dtype, view.device) == (dense.shape, dense.dtype, dense.device)
    for read in (lambda x: x[-1], lambda x: x[1:8:2, 0], lambda x: x.narrow(0, 3, 4), lambda x: x.narrow(1, 1, 2)):
        assert torch.equal(read(view), read(dense))
    for index in (([1, 5], [0, 2]), (..., 1), (slice(3), None), (4, 1)):
        assert torch.equal(view[index], dense[index])
    saving = checkpoint.save({"weight": view}, tmp_path / "saved", background=True)
    view.set_range(0, torch.zeros(10, 3))
    saving.result()
    checkpoint.load(stock := nn.Embedding(10, 3), tmp_path / "saved")
    checkpoint.load({"weight": view}, tmp_path / "saved")
    assert torch.equal(stock.weight, dense) and torch.equal(table.get(range(10)), dense)


def test_a_table_is_found_from_the_home_folder_and_after_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("~/one", "two"):
        monkeypatch.chdir(tmp_path)
        with Table(name, np.int64(2), init_scale=np.float32(0.5)) as table:
            table.put([1], torch.ones(1, 2))
            monkeypatch.chdir(tmp_path / "one")
        with Table(tmp_path / Path(name).name) as table:
            assert (1 in table, 2 in table) == (True, False)
    with pytest.raises(TableError, match="cannot be copied"):
        copy.deepcopy(KVEmbedding(table))


def test_a_forked_worker_does_not_keep_a_closed_table_locked(tmp_path):
    with Table(tmp_path, 2):
        if not (child := os.fork()):
            signal.pause()
    try:
        Table(tmp_path).close()
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def test_a_failed_load_is_never_committed_and_can_be_made_again(tmp_path):
    for name, weight in (("good", torch.ones(3, 2)), ("damaged", torch.ones(3, 2)), ("vector", torch.ones(3))):
        checkpoint.save({"weight": weight}, tmp_path / name)
    next((tmp_path / "damaged").glob("*.distcp")).unlink()
    for again, expected in ((False, [9]), (True, [0, 1, 2])):
        with Table(tmp_path / "table", 2) as table:
            table.put([9], torch.ones(1, 2))
            table.commit()
            for name, words in (("vector", "neither a table nor a matrix"), ("damaged", "missing")):
                with pytest.raises(checkpoint.CheckpointError, match=words):
                    checkpoint.load(KVEmbedding(table), tmp_path / name)
            if again:
                checkpoint.load(KVEmbedding(table), tmp_path / "good")
        with Table(tmp_path / "table") as table:
            assert sorted(table.ids().tolist()) == expected


def no_rows_are_dropped_silently(rank, folder):
    with Table(folder / f"own-{rank}", 2) as table:
        table.put([rank], torch.ones(1, 2))
        with pytest.raises(checkpoint.CheckpointError, match="in 2 shards"):
            checkpoint.save(KVEmbedding(table, group=dist.group.WORLD), folder / "own", alone=True)
        with pytest.raises(checkpoint.CheckpointError, match="differs between ranks"):
            checkpoint.save(KVEmbedding(table), folder / "own")
        table.put([0], torch.ones(1, 2))
        with pytest.raises(checkpoint.CheckpointError, match="give its module a group"):
            checkpoint.save(KVEmbedding(table), folder / "own")
        table.put([1], torch.ones(1, 2))  # now they are copies, in another order
        checkpoint.save(KVEmbedding(table), folder / "own")


def batch(step, rank=0):
    return torch.randint(12, (5, 4), generator=torch.Generator().manual_seed(10 * step + rank))


def row_wise_adagrad(weight, sums):
    sums += weight.grad.square().mean(1, keepdim=True)
    weight.data -= 0.1 * weight.grad / (sums.sqrt() + 1e-10)


@pytest.mark.parametrize("adagrad", [False, True])
@pytest.mark.parametrize("mode", [None, "sum", "mean", "max"])
def test_training_matches_pytorchs_modules(tmp_path, mode, adagrad):
    table, sums = Table(tmp_path, 6, state_width=1), torch.zeros(12, 1)
    kind, options = (nn.EmbeddingBag, {"mode": mode}) if mode else (nn.Embedding, {})
    stock = kind.from_pretrained(table.get(range(12)), freeze=False, padding_idx=3, **options)
    stock.weight.data[3] = 0
    ours = (KVEmbeddingBag if mode else KVEmbedding)(table, padding_idx=3, **options)
    optimizer = (RowWiseAdagrad if adagrad else SparseSGD)(ours, 0.1)
    for step in range(15):
        bags = (batch(step, 1).flatten(), torch.tensor([0, 7, 7]), torch.linspace(0, 1, 20) if mode == "sum" else None)
        for module in (stock, ours):
            module.zero_grad()
            for inputs in ((batch(step),), bags[: 3 if mode else 1]):
                (module(*inputs) - 1).square().mean().backward()
        optimizer.step()
        row_wise_adagrad(stock.weight, sums) if adagrad else stock.weight.data.sub_(0.1 * stock.weight.grad)
    torch.testing.assert_close(table.get(range(12)), stock.weight.data)


def sharded(rank, folder, first):
    """A rank after the second has no input, and the loss is scaled so that any number of ranks trains alike."""
    ranks = dist.get_world_size()
    table = Table(Path(folder, f"{first}-{rank}"), 6, state_width=1, seed=first)
    table.put([rank + 600 * first], torch.ones(1, 6)) if first else None
    model = nn.Sequential(KVEmbedding(table, group=dist.group.WORLD))
    state = {"model": model, "optimizer": (optimizer := RowWiseAdagrad(model, 1 if first else 0.1))}
    if first:
        checkpoint.load(state, folder / "saved")
    else:
        no_rows_are_dropped_silently(rank, folder)
    for step in range(first, first + 4):
        ((model(batch(step, rank)[: 5 * (rank < 2)]) - 1).square().sum() * ranks).backward()
        optimizer.step()
    checkpoint.save(state, folder / "saved", background=True).result()
    return table.ids().tolist(), model(torch.arange(14)).tolist()


def test_a_sharded_table_and_its_state_load_onto_another_number_of_ranks(tmp_path):
    stock, sums = (
        nn.Embedding.from_pretrained(Table(tmp_path / "dense", 6).get(range(14)), freeze=False),
        torch.zeros(14, 1),
    )
    for step in range(8):
        stock.zero_grad()
        (stock(torch.cat([batch(step, 0), batch(step, 1)])) - 1).square().sum().backward()
        row_wise_adagrad(stock.weight, sums)
    run_ranks(sharded, 2, tmp_path, 0)
    for rank, (ids, rows) in enumerate(run_ranks(sharded, 3, tmp_path, 4)):
        assert sorted(ids) == list(range(rank, 12, 3))
        torch.testing.assert_close(torch.tensor(rows), stock.weight.data)


def test_rows_that_are_asked_for_ahead_are_the_same_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("rankwise.embedding.cache._FROM_DISK_NS", 0)
    monkeypatch.setattr("rankwise.embedding.cache._MOST_BYTES_AHEAD", 1 << 19)
    rows = torch.randn(1000, 8)
    with Table(tmp_path / "table", 8, cache_bytes=2000) as table:
        table.put(torch.arange(1000), rows)
        ids = torch.randperm(1000, generator=torch.Generator().manual_seed(0))
        assert torch.equal(table.get(ids), rows[ids])
