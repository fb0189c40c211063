"""The size of rankwise's traces against the stock profiler's JSON, on the same steps of a transformer.

    python -m benchmarks.trace_size

Target: 16 times smaller than the stock JSON.
"""

import gzip
import tempfile
from pathlib import Path

import torch
from torch import nn

import rankwise
from tests.ranks import run_ranks

STOCK_NAMES = {"shapes": ["record_shapes"], "stacks": ["with_stack"], "memory": ["profile_memory", "with_stack"]}


def record(rank, folder, option):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 4)
    model = nn.parallel.DistributedDataParallel(model)
    optimiser = torch.optim.AdamW(model.parameters())
    plan = torch.profiler.schedule(wait=1, warmup=1, active=5, repeat=1)
    stock = torch.profiler.profile(schedule=plan, **dict.fromkeys(STOCK_NAMES.get(option, ()), True))
    for profiler in (stock, rankwise.profile(folder, skip=2, steps=5, **({option: True} if option else {}))):
        with profiler:
            for _ in range(7):
                optimiser.zero_grad()
                model(torch.randn(8, 64, 128)).square().mean().backward()
                optimiser.step()
                profiler.step()
        if profiler is stock:
            stock.export_chrome_trace(str(folder / f"stock{rank}.json"))


def main():
    for option in ("", *STOCK_NAMES):
        with tempfile.TemporaryDirectory() as scratch:
            run_ranks(record, 2, folder := Path(scratch), option)
            stock, ours = (folder / "stock0.json").read_bytes(), next(folder.glob("*/rank0*")).stat().st_size
        zipped = len(stock) / len(gzip.compress(stock))
        print(f"{option or 'default':8} {len(stock) / 1e6:.1f} MB; gzip {zipped:.1f}x; ours {len(stock) / ours:.1f}")


if __name__ == "__main__":
    main()
