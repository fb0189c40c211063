"""Small real jobs, each with one cost that a remedy removes. Each takes whether to apply it, and returns its step."""

import gc
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Shard, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import rankwise
from examples.llama.model import Llama, RMSNorm


def _training(model, loss_of, fixed):
    if fixed:
        rankwise.kernels.patch(model)
    model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step(_):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def llama(fixed, _folder, vocabulary=8192, width=64, layers=4, rows=32):
    tokens = torch.randint(vocabulary, (rows, 65))
    return _training(Llama(vocabulary, width, layers, 2), lambda model: model(tokens), fixed)


def hugging_face(fixed, _folder):
    from transformers import AutoModelForCausalLM, Qwen3Config

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}
    model = AutoModelForCausalLM.from_config(Qwen3Config(vocab_size=16_000, num_hidden_layers=2, head_dim=32, **sizes))
    tokens = torch.randint(16_000, (8, 128))
    return _training(model, lambda model: model(tokens, labels=tokens).loss, fixed)


def norms(fixed, _folder, rows=4096, width=512):
    x = torch.randn(rows, 8)
    layers = [nn.Linear(8, width), RMSNorm(width), nn.ReLU(), nn.RMSNorm(width), nn.Linear(width, 8)]
    return _training(nn.Sequential(*layers), lambda model: model(x).sum(), fixed)


def bias_adds(fixed, _folder):
    """Decoding through 32 row-parallel layers."""
    x, weight, bias = torch.randn(8, 256), torch.randn(512, 256), torch.randn(512)

    def step(_):
        for _ in range(32):
            output = nn.functional.linear(x, weight)
            if fixed:
                rankwise.comms.all_reduce(output, bias)
            else:
                dist.all_reduce(output)
                output += bias

    return step


def moments(fixed, _folder):
    if fixed:
        rankwise.parallel.sharding_rules()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    activations = DTensor.from_local(torch.randn(2048, 1024), mesh, [Shard(0)])
    return lambda _: [activations.std().full_tensor() for _ in range(2)]


def early_reductions(fixed, _folder):
    if fixed:
        rankwise.parallel.sharding_rules()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    scores = DTensor.from_local(torch.randn(1024, 1024), mesh, [Partial()])
    return lambda _: scores.tril().sum().full_tensor()


def garbage(fixed, _folder, records=150_000):
    """Each rank parses its next shard into Python objects at a step of its own, which sets off a full collection."""
    gc.unfreeze()
    weight, shards = torch.randn(512, 512), [[[]]]
    collector = rankwise.parallel.synchronize_gc() if fixed else None

    def step(number):
        if number % 2 == dist.get_rank():
            shards[0] = [[] for _ in range(records)]
        else:
            shards[1:] = [[bytes(8) for _ in range(records)]]
        dist.all_reduce((weight @ weight @ weight).sum(0))
        if collector:
            collector.step()

    return step


def checkpoints(fixed, folder, width=2048):
    state = {f"layer{number}": torch.randn(width, width) for number in range(4)}
    weight = torch.randn(width // 2, width // 2)

    def step(number):
        for _ in range(4):
            dist.all_reduce((weight @ weight).sum(0))
        if number % 4 == 3 and fixed:
            rankwise.checkpoint.save(state, Path(folder, "saved"), background=True)
        elif number % 4 == 3 and dist.get_rank() == 0:
            torch.save(state, Path(folder, "saved.pt"))

    return step


def record(_rank, job, fixed, folder, steps, options):
    torch.manual_seed(0)
    Path(folder).mkdir(exist_ok=True)
    step = job(fixed, folder, **options)
    with rankwise.profile(Path(folder, "traces"), skip=4, steps=steps) as profile:
        for number in range(4 + steps):
            step(number)
            profile.step()
