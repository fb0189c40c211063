import gzip
import os
import resource
import signal
import time
import tracemalloc

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from torch import nn

import rankwise
from rankwise.capture.latency import LatencyHistogram
from tests.programs import wait_until
from tests.ranks import run_ranks, started
from tests.recorded import log_lines


def train(rank):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    models = [nn.parallel.DistributedDataParallel(nn.Linear(32, 32))]
    if torch.__version__ >= "2.7":  # before that, it cannot run on a CPU
        models.append(fully_shard(nn.Linear(32, 32)))
    torch.manual_seed(rank)
    results = []
    for model in models:
        optimiser = torch.optim.Adam(model.parameters())
        for _ in range(4):
            optimiser.zero_grad()
            (loss := model(torch.randn(8, 32)).square().mean()).backward()
            optimiser.step()
        tensors = [loss, *model.parameters(), *(each.grad for each in model.parameters())]
        results += [getattr(each, "_local_tensor", each).detach().numpy().tobytes() for each in tensors]
    return results


def with_and_without(rank, folder):
    original_wait, plain = dist.Work.wait, train(rank)
    with rankwise.record_collectives(folder) as recorder:
        recorded = train(rank)
    counted = sum(each.count for each in recorder.statistics())
    dist.all_reduce(torch.ones(1))
    return (
        plain == recorded,
        counted == len(log_lines(folder, rank)) > (10 if torch.__version__ >= "2.7" else 4),
        dist.Work.wait == original_wait,
    )


def test_results_and_gradients_are_bit_identical_and_the_hooks_go_afterwards(tmp_path):
    assert run_ranks(with_and_without, 3, tmp_path) == [(True, True, True)] * 3


def timed(rank, folder):
    with rankwise.record_collectives(prometheus=folder) as recorder:
        for step in range(20):
            time.sleep(0.3 * (rank == 1 and step == 7))
            dist.all_reduce(torch.ones(1000))
        work = dist.all_reduce(torch.ones(5), async_op=True)
        time.sleep(1)
        work.wait()
        return recorder.statistics()


def test_live_statistics_and_their_prometheus_file(tmp_path):
    background, blocking = run_ranks(timed, 2, tmp_path)[0]
    assert (blocking.kind, blocking.size_bytes, blocking.count, blocking.clock) == ("all_reduce", 4000, 20, "host")
    assert blocking.p50_us < 100_000 < 250_000 < blocking.p99_us <= blocking.max_us
    assert blocking.bus_gb_per_s == pytest.approx(4000 / blocking.p50_us / 1000)
    assert background.max_us < 800_000  # it ends when the transfer does, and not at the wait
    families = {
        each.name: each for each in text_string_to_metric_families((tmp_path / "rankwise_rank0.prom").read_text())
    }
    samples = families["rankwise_collective_latency_seconds"].samples
    values = {(each.name.rpartition("_")[2], each.labels.get("quantile")): each.value for each in samples[4:]}
    assert values["count", None] == 20
    assert values["seconds", "0.99"] == pytest.approx(blocking.p99_us / 1e6)


@given(st.lists(st.integers(0, 10**12), min_size=1, max_size=300), st.sampled_from([0.5, 0.99]))
def test_a_percentile_is_within_a_hundredth(latencies, share):
    series = LatencyHistogram()
    series.add(latencies)
    exact = next(each for index, each in enumerate(sorted(latencies), 1) if index >= share * len(latencies))
    assert series.percentile_ns(share) == pytest.approx(exact, rel=0.01)


def killed(_, folder):
    rankwise.record_collectives(folder).start()
    for _ in range(50):
        dist.all_reduce(torch.ones(1))
    wait_until(lambda: len(log_lines(folder, 0)) == 50)
    os.kill(os.getpid(), signal.SIGKILL)


def test_records_survive_a_kill(tmp_path):
    with started(killed, 1, tmp_path) as ((process,), _):
        process.join(60)
    assert process.exitcode == -signal.SIGKILL
    assert [call["seq"] for call in log_lines(tmp_path, 0)] == list(range(1, 51))


def many_sizes(_, folder):
    values, held = torch.ones(30_000), []
    with rankwise.record_collectives(folder) as recorder:
        tracemalloc.start()
        for first in range(0, len(values), 6144):
            for size in range(first + 1, min(first + 6145, len(values))):
                dist.all_reduce(values[:size])
            held.append((len(recorder.statistics()), tracemalloc.get_traced_memory()[0]))
    return held


def test_memory_stays_flat_when_every_size_is_new(tmp_path):
    (held,) = run_ranks(many_sizes, 1, tmp_path)
    assert held[-1][0] < 80
    assert held[3][1] - held[0][1] < 1_000_000


def on_a_full_disk(_, folder):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    with rankwise.record_collectives(folder) as recorder:
        dist.all_reduce(torch.ones(1))
        recorder.statistics()
        size = next(folder.glob("collectives/*.gz")).stat().st_size
        resource.setrlimit(resource.RLIMIT_FSIZE, (size + 30, unlimited[1]))
        for _ in range(10):
            dist.all_reduce(torch.ones(1))
        recorder.statistics()
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        dist.all_reduce(torch.ones(1))
    return recorder.dropped


def test_a_full_disk_loses_records_and_nothing_else(tmp_path):
    assert run_ranks(on_a_full_disk, 1, tmp_path) == [10]
    assert [call["seq"] for call in log_lines(tmp_path, 0)] == [1, 12]
    assert "lost 10 records" in " ".join(rankwise.analyze(tmp_path).warnings)


def rotating(_, folder):
    from rankwise.records import log_writer

    log_writer.MOST_LOG_BYTES = 3000
    with rankwise.record_collectives(folder) as recorder:
        for batch in range(30):
            if batch == 29:  # or the closing line might open a new log, with no call in it
                log_writer.MOST_LOG_BYTES = 1 << 20
            for _ in range(20):
                dist.all_reduce(torch.ones(1))
            recorder.statistics()


def test_a_full_log_makes_way_and_each_part_stands_alone(tmp_path):
    run_ranks(rotating, 2, tmp_path)
    parts = sorted(tmp_path.glob("collectives/rank0*"))
    assert [gzip.decompress(part.read_bytes())[:16] for part in parts] == [b'{"type":"header"'] * 2
    assert log_lines(tmp_path, 0)[-1]["seq"] == 600
    assert len(log_lines(tmp_path, 0)) < rankwise.analyze(tmp_path).collectives.groups[0].collectives < 600
