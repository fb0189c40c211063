"""A table in a training loop, beside nn.Embedding in the same loop."""

import math
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from rankwise import checkpoint
from rankwise.embedding import KVEmbedding, SparseSGD, Table, TableError
from tests.ranks import run_ranks

IDS = torch.arange(12)


class Trainer:
    """Each method is a call that a loop may make."""

    def __init__(self, embedding, wrap=lambda model: model):
        torch.manual_seed(0)
        self.model = nn.Sequential(embedding, nn.Linear(4, 1))
        self.call, self.scaler = wrap(self.model), torch.amp.GradScaler("cpu", growth_interval=2)
        if isinstance(embedding, KVEmbedding):
            self.dense, self.sparse = torch.optim.SGD(self.model.parameters(), 0.1), SparseSGD(self.model, 0.1)
        else:
            self.dense, self.sparse = (torch.optim.SGD(part.parameters(), 0.1) for part in (self.model[1], embedding))

    def loss(self, ids):
        return (self.call(ids) - 3).square().mean()

    def backward(self, ids):
        self.loss(ids).backward()

    def step(self, _):
        for optimizer in (self.dense, self.sparse):
            optimizer.step()
            optimizer.zero_grad()

    def scaled_step(self, ids, factor=1.0, clips=False):
        self.model.zero_grad()
        self.scaler.scale(self.loss(ids) * factor).backward()
        if clips:
            self.scaler.unscale_(self.dense), self.scaler.unscale_(self.sparse)
            self.clip(ids)
        self.scaler.step(self.dense), self.scaler.step(self.sparse)
        self.scaler.update()
        self.model.zero_grad()
        return self.scaler.get_scale()

    def overflowing_step(self, ids):
        return self.scaled_step(ids, factor=math.inf)

    def clipped_scaled_step(self, ids):
        return self.scaled_step(ids, clips=True)

    def clip(self, _):
        return nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)

    def clip_largest(self, _):
        return nn.utils.clip_grad_norm_(self.model.parameters(), 0.1, math.inf, foreach=True)

    def clip_values_and_step(self, ids):
        self.backward(ids)
        nn.utils.clip_grad_value_(self.model.parameters(), 0.05)
        self.step(ids)

    def zero_model(self, _):
        self.model.zero_grad()

    def zero_in_place(self, _):
        self.model.zero_grad(set_to_none=False)

    def zero_dense(self, _):
        self.dense.zero_grad()

    def convert(self, _):
        self.model.to(torch.float32)

    def frozen_backward(self, ids):
        self.model.requires_grad_(False)
        self.model[1].requires_grad_(True)
        self.backward(ids)
        self.model.requires_grad_(True)

    def outputs(self):
        with torch.no_grad():
            return self.model[0](IDS), self.model[1].weight.clone()


CALLS = "step scaled_step overflowing_step clipped_scaled_step clip clip_largest clip_values_and_step zero_model"
CALLS = [*CALLS.split(), "zero_in_place", "zero_dense", "convert", "step", *["backward"] * 6]


def stock_embedding(table):
    return nn.Embedding.from_pretrained(table.get(IDS), freeze=False)


def assert_alike(ours, stock, calls, rank=0, stock_takes_all=False):
    draw, generator = random.Random(0), torch.Generator().manual_seed(0)
    for name in draw.choices(calls, k=150):
        ids = torch.randint(12, (2, 5), generator=generator)
        found, expected = getattr(ours, name)(ids[rank]), getattr(stock, name)(ids if stock_takes_all else ids[rank])
        torch.testing.assert_close((found, ours.outputs()), (expected, stock.outputs()), atol=1e-4, rtol=1e-4, msg=name)


def test_random_loops_train_as_nn_embedding_does(tmp_path):
    table = Table(tmp_path, 4)
    assert_alike(Trainer(KVEmbedding(table)), Trainer(stock_embedding(table)), [*CALLS, "frozen_backward"])


def on_two_ranks(rank, folder):
    def table(name, **settings):
        return Table(folder / f"{name}{rank}", 4, **settings)

    for name, group in (("copies", None), ("shards", dist.group.WORLD)):
        stock = Trainer(stock_embedding(own := table(name)))
        ours = Trainer(KVEmbedding(own, group=group), DistributedDataParallel)
        assert_alike(ours, stock, CALLS, rank, stock_takes_all=True)
        # It refuses copies, of the table or the dense layer, that differ by a single bit.
        checkpoint.save({"model": ours.model, "dense": ours.dense}, folder / name)

    unlike = Trainer(KVEmbedding(table("seeds", seed=rank)), DistributedDataParallel)
    with pytest.raises(TableError, match="one seed and the same rows"):
        unlike.backward(IDS)
    with pytest.raises(TableError, match="nothing to keep it in step"):
        Trainer(KVEmbedding(table("outside"))).backward(IDS)
    Trainer(KVEmbedding(table("alone"), alone=True)).backward(IDS[: 1 + rank])


def beside_fsdp(rank, folder):
    from rankwise.parallel import apply_replicate, clip_grad_norm_

    mesh = dist.init_device_mesh("cpu", (2,))
    for name, wrap in (
        ("sharded", lambda model: fully_shard(model, mesh=mesh)),
        ("replicated", lambda model: apply_replicate(model, mesh)),
    ):
        stock = Trainer(stock_embedding(own := Table(folder / f"{name}{rank}", 4)))
        ours = Trainer(KVEmbedding(own, group=dist.group.WORLD), wrap)
        ours.backward(IDS.chunk(2)[rank]), stock.backward(IDS)
        torch.testing.assert_close(clip_grad_norm_(ours.model.parameters(), 0.5), stock.clip(IDS))
        ours.step(IDS), stock.step(IDS)
        torch.testing.assert_close(ours.model[0](IDS), stock.model[0](IDS))


def test_copies_and_shards_train_as_one_table(tmp_path):
    run_ranks(on_two_ranks, 2, tmp_path)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="needs rankwise.parallel")
def test_a_table_trains_beside_sharded_and_replicated_layers(tmp_path):
    run_ranks(beside_fsdp, 2, tmp_path)


def test_the_weight_can_be_set_and_frozen_and_autograd_grad_leaves_nothing(tmp_path):
    trainer = Trainer(embedding := KVEmbedding(Table(tmp_path, 4)))
    embedding.weight.data = torch.ones(12, 4)
    torch.autograd.grad(trainer.loss(IDS), list(trainer.model.parameters()), allow_unused=True)
    embedding.weight.requires_grad = False
    trainer.backward(IDS)
    trainer.step(IDS)
    assert embedding(IDS).eq(1).all()
    embedding.weight.requires_grad_()
    trainer.backward(IDS)
    gradient = embedding.handle.grad
    before = gradient.norm()
    gradient.data /= 4
    assert gradient.norm() == pytest.approx(before / 4)
    with pytest.raises(TableError, match="cannot be replaced"):
        gradient.data = gradient.data / 4


def test_loops_that_would_train_wrongly_are_refused(tmp_path):
    trainer = Trainer(KVEmbedding(table := Table(tmp_path / "scaled", 4)))
    trainer.scaler.scale(trainer.loss(IDS)).backward()
    with pytest.raises(TableError, match=r"scaler\.step"):
        trainer.sparse.step()
    assert len(table) == 0
    model = nn.Sequential(KVEmbedding(Table(tmp_path / "untrained", 4)), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.named_parameters())
    assert optimizer.param_groups[0]["param_names"] == ["1.weight", "1.bias"]
    model(IDS).sum().backward()
    with pytest.raises(TableError, match="cannot train a table"):
        optimizer.step()
