"""A small transformer under DDP, FSDP2 or a pipeline, with the faults and the fixes that `rankwise memory` names.

Run it with torchrun. Each rank writes the sizes of its real tensors to `--truth`, for comparison.
"""

import argparse
import json
from collections import deque
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        heads = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self, options, is_first=True, is_last=True):
        super().__init__()
        self.options = options
        self.embedding = nn.Embedding(options.vocabulary, options.width) if is_first else None
        self.blocks = nn.ModuleList(Block(options.width) for _ in range(options.layers))
        self.head = nn.Linear(options.width, options.vocabulary, bias=False) if is_last else None

    def forward(self, x, target=None):
        x = x if self.embedding is None else self.embedding(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.options.checkpoint else block(x)
        if self.head is None:
            return x
        if self.options.fused_loss:
            from rankwise.kernels import linear_cross_entropy

            return linear_cross_entropy(x, self.head.weight, target)
        return self.head(x) if target is None else loss_of(self.head(x), target)


def loss_of(logits, target):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def tokens(options, count=1):
    return torch.randint(options.vocabulary, (options.batch * count, options.length))


def data_parallel(options):
    model = Transformer(options)
    if options.layout == "fsdp":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model)

    def passes():
        for left in reversed(range(options.accumulate)):
            with model.no_sync() if left and options.layout == "ddp" else nullcontext():
                model(tokens(options), tokens(options)).backward()

    return model, passes


def pipeline(options):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, stages, count = dist.get_rank(), dist.get_world_size(), 4
    model = Transformer(options, is_first=rank == 0, is_last=rank == stages - 1)
    schedule = Schedule1F1B(PipelineStage(model, rank, stages, torch.device("cpu")), count, loss_fn=loss_of)

    def passes():
        inputs = [tokens(options, count)] if rank == 0 else []
        schedule.step(*inputs, target=tokens(options, count) if rank == stages - 1 else None)

    return model, passes


def size_of(tensors):
    local = [getattr(tensor, "_local_tensor", tensor) for tensor in tensors if torch.is_tensor(tensor)]
    return sum(tensor.numel() * tensor.element_size() for tensor in local)


def saved_for_backward(model, options):
    """The bytes that autograd keeps for one micro-batch, apart from the parameters."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(tokens(options), tokens(options))
    weights = {parameter.data_ptr() for parameter in model.parameters()}
    return sum(size for address, size in storages.items() if address not in weights)


def train(options):
    model, passes = pipeline(options) if options.layout == "pipeline" else data_parallel(options)
    if options.shard_optimizer:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    else:
        optimizer = torch.optim.AdamW(model.parameters())
    kept, cache = [], deque(maxlen=options.cache_steps)
    for _ in range(options.steps):
        optimizer.zero_grad()
        passes()
        if options.leak_bytes and dist.get_rank() == options.leak_rank:
            kept.append(torch.ones(options.leak_bytes // 4))  # the leak
        if options.cache_steps:
            cache.append(torch.ones(250_000))
        optimizer.step()
    state = getattr(optimizer, "optim", optimizer).state
    return {
        "parameters": size_of(model.parameters()),
        "gradients": size_of(parameter.grad for parameter in model.parameters()),
        "optimizer_state": size_of(value for values in state.values() for value in values.values()),
    }


def parse(arguments=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("layout", choices=("ddp", "fsdp", "pipeline"))
    parser.add_argument("--truth", type=Path)
    numbers = {"width": 96, "layers": 3, "vocabulary": 1000, "length": 56, "batch": 12, "steps": 10, "accumulate": 1}
    for name, default in (numbers | {"leak-bytes": 0, "leak-rank": 1, "cache-steps": 0}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in ("checkpoint", "fused-loss", "shard-optimizer"):
        parser.add_argument(f"--{name}", action="store_true")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    settings = parse()
    sizes = train(settings)
    if settings.truth:
        settings.truth.mkdir(exist_ok=True)
        (settings.truth / f"{dist.get_rank()}.json").write_text(json.dumps(sizes))
    dist.destroy_process_group()
