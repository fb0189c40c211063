"""What the collective recorder costs, against the same calls without it, in turns.

    python -m benchmarks.recorder

Targets: at most 25 us for a collective and 1% of a DDP step, and memory that stays flat.
"""

import tempfile
import time
from contextlib import nullcontext
from statistics import median

import psutil
import torch
import torch.distributed as dist
from torch import nn

import rankwise
from tests.ranks import started


def run(function, world_size):
    with started(function, world_size) as (_, pipes):
        fine, result = next(pipe.recv() for pipe in pipes)
    assert fine, result
    return result


def in_turns(work, rounds, clock):
    """Each round's time without the recorder and with it. The recorder's last flush is inside the time."""
    times = {False: [], True: []}
    with tempfile.TemporaryDirectory() as folder:
        for number in range(2 * rounds):
            on = number % 4 in (1, 2)
            with rankwise.record_collectives(folder) if on else nullcontext() as recorder:
                work(0.1)
                on and recorder.statistics()
                begin = clock()
                work(1)
                on and recorder.statistics()
                times[on].append(clock() - begin)
    return times[False], times[True]


def per_collective(_):
    """One rank, so that gloo's own time is small. The fake backend does nothing. CPU time counts the flushing too."""
    import torch.testing._internal.distributed.fake_pg

    values, calls, found, fake = torch.ones(4), 1000, {}, dist.new_group(backend="fake")
    ways = {
        "fake backend": lambda: dist.all_reduce(values, group=fake),
        "gloo, blocking": lambda: dist.all_reduce(values),
        "gloo, async": lambda: dist.all_reduce(values, async_op=True).wait(),
    }
    for name, call in ways.items():
        off, on = in_turns(lambda share, call=call: [call() for _ in range(int(calls * share))], 60, time.process_time)
        found[name] = [
            each / calls * 1e6 for each in (median(off), median(map(float.__sub__, on, off)), min(on) - min(off))
        ]
    return found


def per_step(_):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 4)
    model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2)
    optimiser, batch = torch.optim.AdamW(model.parameters()), torch.randn(4, 64, 256)

    def steps(share):
        for _ in range(max(int(2 * share), 1)):
            optimiser.zero_grad()
            model(batch).square().mean().backward()
            optimiser.step()

    steps(2)
    with rankwise.record_collectives() as recorder:
        steps(0)
    off, on = in_turns(steps, 200, time.perf_counter)
    ratios = sorted(map(float.__truediv__, on, off))
    return median(off) / 2, sum(each.count for each in recorder.statistics()), median(ratios), ratios[85], ratios[114]


def memory(_):
    values, sizes = torch.ones(4), []
    with tempfile.TemporaryDirectory() as folder, rankwise.record_collectives(folder) as recorder:
        for _ in range(10):
            for _ in range(100_000):
                dist.all_reduce(values)
            sizes.append(psutil.Process().memory_info().rss / 1e6)
    return sizes[0], sizes[-1], recorder.dropped


def main():
    for name, (plain, usual, best) in run(per_collective, 1).items():
        print(f"{name}: {plain:.1f} us plain; the recorder adds {usual:.1f} us at the median, {best:.1f} best to best")
    step, count, ratio, low, high = run(per_step, 2)
    interval = f"95%: {low - 1:+.2%} to {high - 1:+.2%}"
    print(f"A step of {step * 1e3:.0f} ms with {count} collectives: {ratio - 1:+.2%} ({interval})")
    print("Memory: {:.1f} MB after 100,000 collectives, {:.1f} MB after a million; {} dropped".format(*run(memory, 1)))


if __name__ == "__main__":
    main()
