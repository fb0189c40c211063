"""Real gloo ranks beside one process, over several optimiser steps."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from rankwise.parallel import ParallelError, apply_replicate, clip_grad_norm_
from tests.ranks import run_ranks

UNIT = 4000  # two blocks


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(12), nn.Linear(12, 24), nn.Linear(24, 12)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.last, self.spare = (nn.Linear(12, 12) for _ in range(3))
        self.blocks = nn.ModuleList(Block() for _ in range(6))
        self.last.weight = self.first.weight
        self.blocks[1].up.requires_grad_(False)
        self.register_buffer("shift", torch.randn(12))

    def forward(self, x, route=range(6)):
        x = self.first(x + self.shift.to(x.dtype))
        for at in route:
            x = self.blocks[at](x)
        return self.last(x)


def batch(step, rank):
    return torch.randn(4, 12, generator=torch.Generator().manual_seed(100 * step + rank))


def loss_of(output, _=None):
    return output.float().square().mean()


def train(model, backward, **options):
    optimizer, norms = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.1, foreach=False), []
    for step in range(4):
        optimizer.zero_grad()
        backward(step)
        norms.append(
            (clip_grad_norm_ if options else torch.nn.utils.clip_grad_norm_)(model.parameters(), 0.5, **options)
        )
        optimizer.step()
    whole = {name.replace("_checkpoint_wrapped_module.", ""): each for name, each in model.state_dict().items()}
    return torch.stack(norms), {
        name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in whole.items()
    }


def assert_same(found, expected, tolerance=1e-5):
    assert found[0].min() > 0.5  # so that it was clipped
    torch.testing.assert_close(
        found, (expected[0], {name: expected[1][name] for name in found[1]}), rtol=tolerance, atol=tolerance / 10
    )


def routes(variant, rank, step):
    return ([0, 1, 2, 2, 3], [4, 0], [5, 4, 3, 2], [])[(rank + step) % 4] if variant == "routes" else range(6)


def one_variant(variant, rank, mesh):
    with torch.device("meta" if variant == "meta" else "cpu"):
        model = Model(seed=rank)
    for at, block in enumerate(model.blocks):
        if variant == "checkpoint":
            model.blocks[at] = checkpoint_wrapper(block)
        elif variant == "compile":
            block.compile(backend="aot_eager", fullgraph=True)
        elif variant == "fully_shard" and at in (2, 3):
            block.load_state_dict(Model().blocks[at].state_dict())
            fully_shard(block, mesh=mesh)
        elif variant == "by_hand":
            apply_replicate(block, mesh)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if variant == "bfloat16" else None
    apply_replicate(model, mesh, policy, unit_bytes=UNIT)
    assert isinstance(model.blocks[0], FSDPModule)
    if variant == "meta":
        model.to_empty(device="cpu")
        for name, value in Model(seed=rank).state_dict().items():
            own = model.state_dict()[name]
            (own.to_local() if isinstance(own, DTensor) else own).copy_(value)

    def backward(step):
        for part in range(2):
            model.set_requires_gradient_sync(variant != "no_sync" or part == 1)
            (loss_of(model(batch(step, rank).chunk(2)[part], routes(variant, rank, step))) / 2).backward()

    def alone(step):
        for each in range(2):
            (loss_of(reference(batch(step, each), routes(variant, each, step))) / 2).backward()

    reference = Model()
    assert_same(train(model, backward, pp_mesh=None), train(reference, alone), 3e-2 if policy else 1e-5)
    assert model.spare.weight.grad is None


class Wrapped(nn.Module):
    """Its gradient is sparse, and its output lies where FSDP2 does not look."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 2, sparse=True)

    def forward(self, ids):
        return SimpleNamespace(rows=self.table(ids))


def awkward_uses(rank, mesh):
    for policy in (None, MixedPrecisionPolicy(torch.bfloat16, torch.float32)):
        model = apply_replicate(Wrapped(), mesh, policy)
        weight, ids = model.table.weight, torch.tensor([rank])
        with torch.no_grad():
            model(ids)
        assert model.table.weight is weight  # or an optimiser that is made now would train nothing
        model(ids).rows.sum().backward()
        assert weight.grad.to_local().tolist() == [[0.5, 0.5]] * 2
    with pytest.raises(ParallelError, match="on rank 1 differs"):
        apply_replicate(nn.Linear(2, 2 + rank), mesh)


def variants(rank):
    mesh = init_device_mesh("cpu", (2,))
    for variant in [
        "plain",
        "no_sync",
        "routes",
        "checkpoint",
        "compile",
        "fully_shard",
        "by_hand",
        "meta",
        "bfloat16",
    ]:
        try:
            one_variant(variant, rank, mesh)
        except Exception as error:
            raise AssertionError(variant) from error
    awkward_uses(rank, mesh)


def test_it_matches_one_process_whatever_it_is_combined_with():
    run_ranks(variants, 2)


def with_others(_, shape):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("pp", "dp", "tp"))
    (stages, replicas, _), (stage, replica, _) = shape, mesh.get_coordinate()
    torch.manual_seed(0)
    reference = nn.Sequential(*(Block() for _ in range(6)))
    model = copy.deepcopy(reference)[6 // stages * stage : 6 // stages * (stage + 1)]
    for block in model[:2] if shape[2] > 1 else ():  # and the rest is not tensor-parallel
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if shape == (2, 2, 1):
        fully_shard(model[0], mesh=mesh["dp"])
    apply_replicate(model, mesh["dp"], unit_bytes=UNIT // 2)
    if stages > 1:
        schedule = Schedule1F1B(
            PipelineStage(model, stage, stages, torch.device("cpu"), group=mesh.get_group("pp")), 2, loss_of
        )

    def backward(step):
        if stages == 1:
            loss_of(model(batch(step, replica))).backward()
        else:
            schedule.step(target=torch.zeros(4)) if stage else schedule.step(batch(step, replica))

    def alone(step):
        loss_of(reference(torch.cat([batch(step, each) for each in range(replicas)]))).backward()

    assert_same(train(model, backward, pp_mesh=mesh["pp"]), train(reference, alone))


@pytest.mark.parametrize("shape", [(1, 2, 2), (2, 2, 1), (2, 2, 2)], ids=["tp", "pp", "both"])
def test_it_matches_one_process_with_tensor_and_pipeline_parallelism(shape):
    run_ranks(with_others, shape[0] * shape[1] * shape[2], shape)


def collectives(_):
    counts, both = [], init_device_mesh("cpu", (2, 1), mesh_dim_names=("two", "one"))
    for mesh, unit_bytes in ((both["two"], UNIT), (both["two"], 1 << 20), (both["one"], UNIT)):
        with torch.profiler.profile() as profiler:
            model = apply_replicate(Model(), mesh, unit_bytes=unit_bytes)
            loss_of(model(batch(0, 0))).backward()
            clip_grad_norm_(model.parameters(), 1)
        events = sorted(profiler.events(), key=lambda each: each.time_range.start)
        names = [each.name for each in events if each.name.startswith("c10d::") or each.name == "TanhBackward0"]
        counts.append(
            "".join(
                {"c10d::allreduce_": "R", "TanhBackward0": "b"}.get(each, "." * (mesh.size() == 1)) for each in names
            )
        )
        dist.barrier()
    return counts


def test_blocks_are_grouped_by_bytes_and_a_group_of_one_makes_no_collective():
    assert run_ranks(collectives, 2)[0] == ["bbRbbRbbRR", "bbbbbbR", "bbbbbb"]
