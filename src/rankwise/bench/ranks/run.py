"""One rank's part in a benchmark."""

import os
import socket
from collections.abc import Callable
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from rankwise.bench.plan import DTYPES, BenchPlan, Case
from rankwise.bench.ranks import figures, pairwise
from rankwise.bench.ranks.operations import Trials
from rankwise.bench.ranks.runners import CallRunner, Eager, GraphRunner, Stopwatch, Timings, measure
from rankwise.bench.results import FORMAT, VERSION, Benchmark, Measurement
from rankwise.comms.fused.agreement import from_all
from rankwise.comms.fused.api import all_reduce
from rankwise.core.errors import RankwiseError
from rankwise.core.text import count, duration, listing, percent, size
from rankwise.node import inventory

_DEVICES = {"gloo": "cpu", "nccl": "cuda", "xccl": "xpu"}


def choose_backend(plan: BenchPlan) -> str:
    """It touches no device, so that a launcher may call it."""
    backend = {"rccl": "nccl"}.get(name := (plan.backend or "").lower(), name) or default_backend()
    if backend not in _DEVICES:
        raise RankwiseError(f"--backend takes gloo, nccl, rccl or xccl, not {plan.backend!r}.")
    if not dist.is_backend_available(backend) or not device_count(backend):
        raise RankwiseError(
            f"{plan.backend} needs a GPU and a build of torch for it, and this is torch {torch.__version__}. Try "
            "--backend gloo."
        )
    if plan.graph and (
        backend != "nccl" or plan.pairwise_bytes or any(case.operation == "barrier" for case in plan.cases)
    ):
        raise RankwiseError(
            "--graph replays CUDA graphs: it needs NCCL or RCCL, and takes neither barrier nor --pairwise."
        )
    return backend


def default_backend() -> str:
    return next((name for name in ("nccl", "xccl") if dist.is_backend_available(name) and device_count(name)), "gloo")


def device_count(backend: str) -> int:
    return getattr(torch, _DEVICES[backend]).device_count()


def run_rank(plan: BenchPlan, rank: int, local_rank: int, rendezvous: str) -> Benchmark | None:
    """The result is on rank 0."""
    backend = choose_backend(plan)
    device = (
        torch.device("cpu")
        if backend == "gloo"
        else torch.device(_DEVICES[backend], local_rank % device_count(backend))
    )
    if backend != "gloo":
        torch.accelerator.set_device_index(device)
    elif "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)
    timeout = timedelta(seconds=plan.timeout_s)
    dist.init_process_group(backend, rendezvous, timeout, plan.world_size, rank)
    hosts = from_all(socket.gethostname(), dist.group.WORLD)
    everyone = tuple(range(plan.world_size))
    wanted = dict.fromkeys(members for case in plan.cases for members in case.groups)
    groups = {
        members: dist.group.WORLD if members == everyone else dist.new_group(list(members), timeout)
        for members in wanted
    }
    runner: CallRunner = GraphRunner() if plan.graph else Eager()
    clock = Stopwatch(device)
    results, warnings = [], []
    for case in plan.cases:
        members = next((each for each in case.groups if rank in each), None)
        own = None if members is None else _run_case(case, groups[members], device, runner, plan)
        timings: list[Any] = [None] * plan.world_size
        dist.gather_object(own, timings if rank == 0 else None)
        dist.barrier()
        for each in case.groups if rank == 0 else ():
            results.append(figures.measurement(case, each, [timings[member] for member in each], hosts))
    links, wrong = pairwise.measure_links(plan, device, hosts) if plan.pairwise_bytes else ([], 0)
    dist.barrier()
    dist.destroy_process_group()
    if rank:
        return None
    results = list(
        {(each.operation, each.dtype, each.ranks, each.size_bytes, each.job_count): each for each in results}.values()
    )
    slow_ranks, verdict = pairwise.blame(links, hosts) if links else ([], _verdict(results))
    if wrong := wrong + sum(each.wrong or 0 for each in results):
        names = listing(list(dict.fromkeys(each.operation for each in results if each.wrong))) or "send"
        verdict = f"Wrong results: {count(wrong, 'element')} in {names}. Suspect the hardware or the library. {verdict}"
    node = inventory()
    if device.type == "cpu" and hosts.count(hosts[0]) > (node.cores or 1):
        warnings.append(
            f"{hosts.count(hosts[0])} ranks share {count(node.cores or 1, 'core')}, so the times hold waits for a core."
        )
    return Benchmark(
        format=FORMAT,
        schema=VERSION,
        verdict=verdict,
        backend="rccl" if backend == "nccl" and torch.version.hip else backend,
        world_size=plan.world_size,
        clock=clock.name,
        runner=runner.name,
        results=tuple(results),
        wrong=wrong,
        fits=tuple(figures.fits([each for each in results if each.job_count is None])),
        links=tuple(links),
        slow_ranks=tuple(slow_ranks),
        hosts=tuple(hosts),
        inventory=asdict(node),
        warnings=(*figures.unlike_ranks(results), *warnings),
    )


def _run_case(case: Case, group: Any, device: torch.device, runner: CallRunner, plan: BenchPlan) -> Timings:
    trials = Trials(group, getattr(torch, DTYPES[case.dtype]), device, case.size_bytes)
    token = torch.zeros(1, device=device)
    # On a device, a barrier would also stop the host. Gloo's lets the ranks go further apart than the fused call lasts.
    line_up: Callable[[], Any] = partial(dist.barrier, group)
    if case.operation == "fused_all_reduce":
        line_up = partial(all_reduce, token, group=group)
    elif device.type != "cpu":
        line_up = partial(dist.all_reduce, token, group=group)
    return measure(getattr(trials, case.operation)(), runner, Stopwatch(device), line_up, plan.warmup, plan.iterations)


def _verdict(results: list[Measurement]) -> str:
    if replayed := [each for each in results if each.job_count]:
        job_us = sum((each.job_transfer_us or 0) * (each.job_count or 0) for each in replayed)
        here_us = sum(each.p50_us * (each.job_count or 0) for each in replayed)
        collectives = count(sum(each.job_count or 0 for each in replayed), "collective")
        return (
            f"The job's {collectives} would take {duration(here_us)} here, alone: "
            f"{percent(here_us / max(job_us, 1))} of their transfers' {duration(job_us)} in the job."
        )
    own = [each for each in results if each.operation == results[0].operation]
    best, quickest = max(own, key=lambda each: each.bus_gb_per_s), min(own, key=lambda each: each.p50_us)
    if not best.size_bytes:
        return f"A barrier takes {duration(quickest.p50_us)}."
    return (
        f"{best.operation} on {count(len(best.ranks), 'rank')} reaches {best.bus_gb_per_s:.3g} GB/s on the bus, at "
        f"{size(best.size_bytes)}. Its quickest call takes {duration(quickest.p50_us)}."
    )
