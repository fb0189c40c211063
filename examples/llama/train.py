"""Trains a small Llama on made-up text, with DDP, on CPUs or GPUs. docs/tutorial.md makes it faster.

torchrun --standalone --nproc-per-node 2 train.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from model import Llama
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

LOG_EVERY = 1


def made_up_text(sequences, length, vocabulary):
    """Each token is a little above the one before it, which a model can learn."""
    strides = torch.randint(1, 4, (sequences, length + 1))
    return (torch.randint(vocabulary, (sequences, 1)) + strides.cumsum(1)) % vocabulary


def log_gradients(step, model, loss):
    sizes = torch.cat([each.grad.abs().flatten() for each in model.parameters()]).sort().values
    median, largest = sizes[len(sizes) // 2], sizes[-1]
    print(f"step {step}: loss {loss.item():.3f}, median gradient {median:.1e}, largest {largest:.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"steps": 14, "batch": 32, "length": 64, "vocabulary": 8192, "width": 64, "layers": 2, "heads": 2}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    torch.manual_seed(0)

    model = Llama(options.vocabulary, options.width, options.layers, options.heads).to(device)
    model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    text = made_up_text(options.steps * options.batch * dist.get_world_size(), options.length, options.vocabulary)

    for step, tokens in enumerate(DataLoader(text, options.batch, sampler=DistributedSampler(text))):
        loss = model(tokens.to(device))
        loss.backward()
        if dist.get_rank() == 0 and step % LOG_EVERY == 0:
            log_gradients(step, model, loss)
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
