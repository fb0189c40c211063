"""The same random calls on a replicated model and on DDP."""

import random
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from rankwise.parallel import apply_replicate, clip_grad_norm_
from tests.ranks import run_ranks

OPTIMIZERS = [
    lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.5),
    lambda parameters: torch.optim.Adagrad(parameters, 0.02, initial_accumulator_value=0.1),
    lambda parameters: torch.optim.AdamW(parameters, 0.01, eps=1e-2),
]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 6))
        self.head = nn.Linear(6, 1)

    def forward(self, x):
        return checkpoint(lambda hidden: self.head(hidden.tanh()), self.blocks(x), use_reentrant=False)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Loop:
    """Each method is a call that a loop may make. It returns what the loop would see."""

    def __init__(self, mesh, make_optimizer, optimizer_is_made, x):
        self.model, self.make_optimizer, self.loss = Model(), make_optimizer, None
        self.optimizer = make_optimizer(self.model.parameters())
        if optimizer_is_made == "and used before":
            self.model(torch.eye(6)).sum().backward()
            self.optimizer.step()
        self.ddp = None if mesh else DistributedDataParallel(self.model)
        if mesh:
            apply_replicate(self.model, mesh, unit_bytes=100)
        if optimizer_is_made == "after a forward pass":
            self.forward(x)
        if optimizer_is_made.startswith("after"):
            self.new_optimizer(x)

    def forward(self, x, syncs=True):
        if not self.ddp:
            self.model.set_requires_gradient_sync(syncs)
        with self.ddp.no_sync() if self.ddp and not syncs else nullcontext():
            self.loss = (self.ddp or self.model)(x).square().mean()
        return self.loss

    def backward(self, x):
        if self.loss is None:
            self.forward(x)
        self.loss.backward()
        self.loss = None

    def unsynced_backward(self, x):
        self.backward(x) if self.loss is not None else None  # DDP expects the pass that it has prepared for
        self.forward(x, syncs=False)
        self.backward(x)

    def step(self, x):
        """After a synced pass, or the ranks would part."""
        self.backward(x)
        self.optimizer.step()

    def evaluate(self, x):
        self.backward(x) if self.loss is not None else None
        with torch.no_grad():
            output = (self.ddp or self.model).eval()(x)
        (self.ddp or self.model).train()
        return output

    def backward_to_parameters(self, x):
        self.backward(x) if self.loss is not None else None
        self.forward(x).backward(inputs=list(self.model.parameters()))
        self.loss = None

    def penalty_first(self, x):
        self.backward(x) if self.loss is not None else None
        penalty = sum(local(parameter).square().sum() for parameter in self.model.parameters())
        (self.forward(x.clone().requires_grad_()) + penalty * x[0, 0] / 100).backward()
        self.loss = None

    def swap_data(self, x):
        """As for an average of the weights, which are then put back."""
        self.backward(x) if self.loss is not None else None
        kept = [parameter.data for parameter in self.model.parameters()]
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(kept) / 2, self.model.parameters())
        output = self.evaluate(x)
        for parameter, data in zip(self.model.parameters(), kept, strict=True):
            parameter.data = data
        return output

    def new_optimizer(self, _):
        self.optimizer = self.make_optimizer(self.model.parameters())

    def zero_model(self, _):
        self.model.zero_grad()

    def zero_a_part_in_place(self, _):
        self.model.blocks.zero_grad(set_to_none=False)

    def zero_optimizer(self, _):
        self.optimizer.zero_grad()

    def clip(self, _):
        return local(nn.utils.clip_grad_norm_(self.model.parameters(), 0.3))

    def state_dict(self, _):
        return local(self.model.state_dict()["head.weight"])

    def seen(self):
        return [(local(parameter), local(parameter.grad)) for parameter in self.model.parameters()]


CALLS = "forward forward backward unsynced_backward step step evaluate new_optimizer zero_model zero_a_part_in_place"
CALLS = [*CALLS.split(), "zero_optimizer", "clip", "state_dict", "backward_to_parameters", "penalty_first", "swap_data"]
WHEN = ["before", "and used before", "after", "after a forward pass"]


def random_loops(rank):
    mesh, generator = dist.init_device_mesh("cpu", (2,)), torch.Generator().manual_seed(rank)
    for seed in range(12):
        x = torch.randn(8, 6, generator=generator) + rank
        loops = [Loop(each, OPTIMIZERS[seed % 3], WHEN[seed % 4], x) for each in (mesh, None)]
        calls = random.Random(seed).choices(CALLS, k=30)
        for number, name in enumerate(calls):
            x = torch.randn(8, 6, generator=generator) + rank
            found, expected = ((getattr(loop, name)(x), loop.seen()) for loop in loops)
            where = f"seed {seed}, after {calls[: number + 1]}"
            torch.testing.assert_close(
                found, expected, rtol=1e-3, atol=1e-4, msg=lambda text, where=where: where + text
            )


def test_random_orders_of_a_loops_calls_match_ddp():
    run_ranks(random_loops, 2)


def other_uses(rank):
    mesh, x = dist.init_device_mesh("cpu", (2,)), torch.eye(6) + rank

    # The cast copies of a forward pass must not outlive a step.
    model = apply_replicate(nn.Linear(6, 1), mesh, MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    with torch.inference_mode():
        model(x)
    (slope,) = torch.autograd.grad(model(leaf := x.clone().requires_grad_()).square().sum(), leaf, create_graph=True)
    slope.sum().backward()
    model.zero_grad()
    model(x).sum().backward()
    before = model(x)
    torch.optim.SGD(model.parameters(), 1).step()
    assert (model(x) < before - 1).all()

    # After a step, one rank can evaluate by itself with the first rank's statistics.
    for broadcasts in (True, False):
        model = apply_replicate(nn.BatchNorm1d(6, momentum=1), mesh, broadcast_buffers=broadcasts)
        model(x).sum().backward()
        if rank:
            with torch.no_grad():
                model.eval()(x)
            assert model.running_mean[0] == pytest.approx(1 / 6 + (0 if broadcasts else 1))

    # A parameter keeps its attributes and hooks, and a term outside the model is averaged too.
    model = nn.Linear(6, 1)
    model.weight.no_decay = True
    model.weight.register_hook(lambda grad: grad * 0)
    apply_replicate(model, mesh)
    (model(x).sum() + rank * model.bias.to_local().sum()).backward()
    assert model.weight.no_decay
    assert (local(model.weight.grad).any(), local(model.bias.grad)) == (False, 6.5)

    # A list of the parameters from before reaches the new ones, under tensor parallelism too.
    both = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    for model, replicas in (
        (nn.Linear(6, 2), mesh),
        (parallelize_module(nn.Linear(6, 2), both["tp"], ColwiseParallel()), both["dp"]),
    ):
        parameters = list(model.parameters())
        optimizer = torch.optim.Adagrad(parameters, 1)
        apply_replicate(model, replicas)
        parameters[1].requires_grad_(False)
        before = [each.full_tensor().clone() for each in model.parameters()]
        model(torch.ones(6)).sum().backward()
        clip_grad_norm_(parameters, 0.5)
        assert model.weight.grad.full_tensor().norm() == pytest.approx(0.5)
        optimizer.step()
        torch.testing.assert_close([each.data.full_tensor() for each in parameters], [before[0] - 1, before[1]])


def test_casts_buffers_hooks_and_earlier_references():
    run_ranks(other_uses, 2)


def split_backward(_):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    stage, replica = mesh.get_coordinate()

    def layers():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(4)))

    model, reference, x = layers(), layers(), torch.randn(2, 8, 4)
    stages = [
        PipelineStage(apply_replicate(model[at], mesh["dp"]), at, 4, torch.device("cpu"), group=mesh.get_group("pp"))
        for at in (stage, stage + 2)
    ]
    schedule = ScheduleInterleavedZeroBubble(stages, 4, lambda output, _: output.square().mean())
    for _ in range(2):
        model.zero_grad(), reference.zero_grad()
        schedule.step(target=torch.zeros(8)) if stage else schedule.step(x[replica])
        reference(x).square().mean().backward()
        for at in (stage, stage + 2):
            torch.testing.assert_close(local(model[at][0].weight.grad), reference[at][0].weight.grad)


def test_a_pipeline_that_splits_its_backward_passes_finds_the_parameters():
    run_ranks(split_backward, 4)
