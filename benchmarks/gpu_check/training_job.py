"""A small DDP job on two ranks, in which rank 1's loader may be slow. Arguments: DEVICE BACKEND DELAY_MS."""

import os
import statistics
import sys
import tempfile
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.gpu_check.running import report

STEPS, TIMED_STEPS = 36, 16  # the timed ones are the last, which no profiler sees


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, shape, delay_s):
        self.batch, self.delay_s = torch.randn(shape), delay_s

    def __iter__(self):
        for _ in range(STEPS):
            time.sleep(self.delay_s)
            yield self.batch


def train(rank, device, backend, delay_ms, rendezvous):
    torch.set_num_threads(1)
    if device == "cuda":
        if torch.cuda.device_count() < 2:  # NCCL refuses two ranks on one GPU, unless they claim different hosts
            os.environ["NCCL_HOSTID"] = f"host{rank}"
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(backend, rendezvous, timedelta(seconds=30), rank=rank, world_size=2)
    rows, width = (2048, 1024) if device == "cuda" else (64, 64)
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.GELU())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device), bucket_cap_mb=4)
    optimiser, ends = torch.optim.SGD(model.parameters(), 1e-3), []
    for batch in torch.utils.data.DataLoader(Batches((rows, width), rank * delay_ms / 1000), batch_size=None):
        loss = model(batch.to(device)).square().mean()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        loss.item()
        ends.append(time.perf_counter())
    if rank == 0:
        report(step_ms=1000 * statistics.median(ends[-at] - ends[-at - 1] for at in range(1, TIMED_STEPS + 1)))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (sys.argv[1], sys.argv[2], float(sys.argv[3]), f"file://{scratch}/rendezvous")
        torch.multiprocessing.start_processes(train, arguments, nprocs=2, start_method="fork")
