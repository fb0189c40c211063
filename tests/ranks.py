"""Runs a function on real gloo ranks. They are forked from a server that has imported torch, so they start quickly."""

import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from datetime import timedelta

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "numba", "s3fs", "pytest", "hypothesis"]
)


def _rank(function, rank, world_size, rendezvous, timeout_s, pipe, arguments):
    import torch
    import torch.distributed as dist

    gc.freeze()  # a full collection would copy every page of the server's
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=world_size)
    dist.barrier()
    dist.group.WORLD._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=timeout_s))
    try:
        pipe.send((True, function(rank, *arguments)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))


@contextmanager
def started(function, world_size, *arguments, timeout_s=60):
    """The processes and their pipes. They are killed at the end of the block."""
    with tempfile.TemporaryDirectory() as scratch:
        pipes = [_context.Pipe(duplex=False) for _ in range(world_size)]
        shared = (world_size, f"file://{scratch}/rendezvous", timeout_s)
        processes = [
            _context.Process(target=_rank, args=(function, rank, *shared, pipes[rank][1], arguments))
            for rank in range(world_size)
        ]
        try:
            for process, (_, theirs) in zip(processes, pipes, strict=True):
                process.start()
                theirs.close()
            yield processes, [ours for ours, _ in pipes]
        finally:
            for process in processes:
                process.kill()
                process.join()


def run_ranks(function, world_size, *arguments, timeout_s=60):
    """Each rank's result of `function(rank, *arguments)`."""
    with started(function, world_size, *arguments, timeout_s=timeout_s) as (_, pipes):
        deadline, outcomes = time.monotonic() + 150, []
        for pipe in pipes:
            assert pipe.poll(max(deadline - time.monotonic(), 0)), f"a rank hung after {outcomes}"
            outcomes.append(pipe.recv())
    assert all(fine for fine, _ in outcomes), "\n".join(text for fine, text in outcomes if not fine)
    return [result for _, result in outcomes]
