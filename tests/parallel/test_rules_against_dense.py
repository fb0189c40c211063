"""Losses and random programs under the rules, beside the same calls on whole tensors."""

import random

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from rankwise.parallel import sharding_rules
from tests.ranks import run_ranks

LOSSES = [
    "F.mse_loss(x, y)",
    "F.mse_loss(x, y, reduction='sum')",
    "F.mse_loss(x.sum(0), y.sum(0))",
    "F.l1_loss(x, y)",
    "(x - y).norm(torch.inf)",
    "(x - y).sum([])",
    "F.smooth_l1_loss(x, y, beta=0.3)",
    "F.huber_loss(x, y, delta=0.3)",
    "F.soft_margin_loss(x, y.detach())",
    "F.binary_cross_entropy(x, y, y.detach())",
    "F.binary_cross_entropy_with_logits(x, y, pos_weight=y.detach())",
    "F.cross_entropy(x, y)",
    "F.cross_entropy(x, classes)",
    "F.cross_entropy(x, classes, weights, label_smoothing=0.1)",
    "F.nll_loss(x[:, :, None, None], classes[:, None, None])",
]


def losses(_, shape, placements):
    sharding_rules()
    mesh = dist.init_device_mesh("cpu", shape)
    for rows in (2, 4, 5):
        for call in LOSSES:
            if "with_logits" in call and torch.__version__ < "2.12":  # DTensor refuses it
                continue
            torch.manual_seed(0)
            dense = {name: torch.rand(rows, 4, dtype=torch.float64) for name in "xy"}
            spread = {name: distribute_tensor(each, mesh, placements) for name, each in dense.items()}
            dense |= {"classes": torch.tensor([-100, 1, 3, 0, 1][:rows]), "weights": torch.rand(4).double()}
            spread["classes"] = distribute_tensor(dense["classes"], mesh, [Shard(0), Replicate()][: len(shape)])
            spread["weights"] = distribute_tensor(dense["weights"], mesh)
            results = []
            for names in (spread, dense):
                leaves = [names[name].requires_grad_() for name in "xy"]
                loss = eval(call, globals(), names)
                results.append([loss, *filter(torch.is_tensor, torch.autograd.grad(loss, leaves, allow_unused=True))])
            found = [each.full_tensor() for each in results[0]]
            torch.testing.assert_close(found, results[1], msg=lambda text, where=(call, rows): f"{where}: {text}")
    half = distribute_tensor(torch.full((5, 1000), 20.0).half(), mesh, placements)
    assert abs(F.mse_loss(half, half * 0).item() - 400) < 1


def test_mean_losses_and_their_gradients_on_even_uneven_and_empty_shards():
    run_ranks(losses, 3, (3,), [Shard(0)])
    run_ranks(losses, 4, (2, 2), [Shard(0), Shard(1)])


STARTS = "x.sum(0); x.mean(0); x.amax(0); x.amin(0); x.norm(dim=0); x.long().sum(0)"
STEPS = (
    "c = a.clone(); c = a * 2; c = -a; c = a + 1; c = a.double(); c = a + b; c = a.clamp(-3, 3); c = a * 0; "
    "c = torch.stack([a, b]).sum(0); c = torch.cat([a, b])[1:4]; c = a + a.sum(dtype=torch.int64); c = a.detach(); "
    "a.add_(1); a.sub_(20); a.mul_(-2); a.fill_(3); a.relu_(); a.abs_(); a.zero_(); a.clamp_(max=2); a[1] = 7; "
    "a[:2].add_(5); a.copy_(b.clone()); a.mul_(b > 0); a.masked_fill_(b > 0, 2); torch._foreach_add_([a], 1); "
    "torch.add(a * 1, 1, out=a); a.pow_(2).clamp_(max=50)"
)


def outcome(x, starts, program):
    values = [eval(start, {"x": x}) for start in starts]
    for step, one, other in program:
        names = {"a": values[one % len(values)], "b": values[other % len(values)], "torch": torch}
        exec(step, names)
        values += [names["c"]] if "c" in names else []
    return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in values]


def programs(_, count):
    mesh, draw, refused = dist.init_device_mesh("cpu", (2,)), random.Random(0), []
    x = torch.randn(4, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 3
    sharding_rules()
    for _ in range(count):
        starts = draw.choices(STARTS.split("; "), k=2)
        program = [(draw.choice(STEPS.split("; ")), draw.randrange(-1, 2), draw.randrange(9)) for _ in range(4)]
        expected = outcome(x, starts, program)
        try:
            found = outcome(distribute_tensor(x, mesh, [Shard(0)]), starts, program)
            torch.testing.assert_close(found, expected)
        except Exception as error:
            refused.append((starts, program, str(error)[:150]))
    return refused


def test_random_programs_that_write_to_partial_values():
    failures = run_ranks(programs, 2, 300)[0]
    # Parts of a norm cannot hold a negative value, and a tensor with views cannot change its placement.
    assert [failure for failure in failures if "view of a partial norm" not in failure[2]] == []
    assert len(failures) <= 2
