"""The logic of device timing on stand-in events, and the real thing where there are GPUs."""

import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rankwise
from rankwise.capture import internals
from rankwise.capture.calls import Call, Form, GroupCounter
from rankwise.capture.device_clock import DeviceClock
from rankwise.capture.tracker import tracker
from rankwise.core.collectives import Kind
from tests.gpus import needs_two_ranks, take_gpu
from tests.programs import wait_until
from tests.ranks import run_ranks, started
from tests.recorded import log_lines, named, trace

MS = 10**6


class Device:
    """Its events and works have no way to wait. An event is reached at the `next_ms` that held when it was recorded."""

    now_ms = next_ms = queries = made = destroyed = 0

    def event(self, *_, **__):
        self.made += 1
        return Event(self)


class Event:
    def __init__(self, device):
        self.device = device

    def record(self, _):
        self.at_ms = self.device.next_ms

    def query(self):
        self.device.queries += 1
        return self.at_ms <= self.device.now_ms

    def elapsed_time(self, later):
        assert self.query() and later.query()
        return later.at_ms - self.at_ms

    def __del__(self):
        self.device.destroyed += 1


class Work:
    def __init__(self, device, at_ms, took_ms):
        self.device, self.at_ms, self.took_ms = device, at_ms, took_ms

    def is_completed(self):
        return self.at_ms <= self.device.now_ms

    def _get_duration(self):
        assert self.is_completed()
        if self.took_ms < 0:
            raise RuntimeError("getDuration only works after the work has completed")
        return self.took_ms


def stand_in_device(patch):
    device = Device()
    patch(torch, "Event", device.event)
    patch(torch.accelerator, "current_stream", lambda _: None)
    patch(torch.accelerator, "set_device_index", lambda _: None)
    return device


class Rig:
    def __init__(self, device):
        self.device, self.group, self.finished = device, GroupCounter("0", "", [0, 1, 2], 0, 0), []
        self.clock = DeviceClock(self._finish)

    def _finish(self, call, end_ns, failure):
        times = (call.start_ns / MS, end_ns / MS)
        self.finished.append(failure or (times if call.form.clock == "device" else (call.form.clock, times[0])))

    def launch(self, called_ms, start_ms, end_ms, took_ms=None, peer=None, size_bytes=4, is_batch=False):
        kind = Kind.ALL_REDUCE if peer is None else Kind.SEND
        form = Form(self.group, kind, size_bytes, "float32", peer, 0, took_ms is not None, "cuda:0", clock="device")
        self.device.next_ms = start_ms
        start = self.clock.start(form)
        self.device.next_ms = end_ms
        work = None if took_ms is None else Work(self.device, end_ms, took_ms)
        self.clock.launched([Call(form, 1, 0, called_ms * MS)], start, work, is_batch)
        return work and weakref.ref(work)

    def at(self, now_ms):
        self.device.now_ms = now_ms
        self.clock.poll()
        return self.finished


@pytest.fixture
def rig(monkeypatch):
    return Rig(stand_in_device(monkeypatch.setattr))


def test_times_are_the_devices_on_the_hosts_clock(rig):
    rig.launch(1001, 1, 3)
    rig.launch(1002, 40, 45)  # the host is far ahead
    assert rig.finished == []
    assert rig.at(44) == [(1001, 1003)]
    assert rig.at(45)[1] == (1040, 1045)


def test_work_on_the_backends_stream_queues_behind_the_last(rig):
    rig.launch(1001, 1, 11, took_ms=10)
    rig.launch(1002, 2, 15, took_ms=4)
    assert rig.at(20) == [(1001, 1011), (1002, 1015)]


@pytest.mark.parametrize(
    ("is_batch", "made_with_device", "ends"),
    [(True, False, [101, 102, 107]), (False, True, [101, 102, 107]), (False, False, [3, 8, 101])],
    ids=["batched", "with device_id", "a stream for each peer"],
)
def test_messages_queue_behind_a_collective_where_they_share_its_stream(rig, is_batch, made_with_device, ends):
    rig.group.shares_one_stream = made_with_device
    rig.launch(1, 1, 101, took_ms=100)
    rig.launch(2, 2, 102, took_ms=1, peer=1, is_batch=is_batch)
    rig.launch(3, 3, 107, took_ms=5, peer=2, is_batch=is_batch)
    assert sorted(end for _, end in rig.at(200)) == ends


def test_failed_work_is_recorded_as_failed_and_our_thread_takes_the_jobs_device(rig, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "set_device_index", rig.finished.append)
    rig.launch(1001, 1, 2, took_ms=-1)
    rig.device.now_ms = 5
    rig.clock.poll(own_thread=True)
    assert rig.finished == ["cuda:0", "the backend gave it up"]


def test_nothing_is_queried_while_a_graph_is_captured(rig):
    rig.launch(1001, 1, 3)
    rig.device.queries = 0
    rig.clock.set_capturing(True)
    assert rig.at(5) == []
    assert rig.device.queries == 0
    rig.clock.set_capturing(False)
    assert rig.at(5) == [(1001, 1003)]


def test_events_are_used_again_and_never_destroyed(rig):
    for call in range(3000):  # long enough to move the anchor several times
        rig.launch(10 * call, 10 * call, 10 * call + 1, took_ms=1 if call % 2 else None)
        rig.at(10 * call + 5)
    rig.clock.reset()
    assert rig.finished == [(10 * call, 10 * call + 1) for call in range(3000)]
    assert rig.device.made <= 4
    assert rig.device.destroyed == 0


def test_a_host_that_runs_ahead_keeps_only_a_bounded_amount_alive(rig):
    works = [rig.launch(call, call, 10 * call, took_ms=10, size_bytes=100 << 20) for call in range(1, 21)]
    assert sum(work() is not None for work in works) == 2
    assert rig.at(1000) == [(1, 11), (2, 21), *(("arrival", call) for call in range(3, 21))]
    # It is not known when the stream came free, until a call is seen to end with nothing behind it.
    for start_ms in (1100, 1200):
        rig.launch(start_ms, start_ms, start_ms + 10, took_ms=10)
        rig.at(start_ms + 50)
    assert rig.finished[20:] == [("arrival", 1100), (1200, 1210)]


def as_if_on_a_device():
    """Real gloo calls, which the recorder takes for NCCL's. Returns the device, and the groups whose timing is on."""

    def patch(owner, name, value):
        mock.patch.object(owner, name, value).start()

    route_of, timed = internals.route_of, []
    patch(internals, "route_of", lambda keys: route_of(keys)._replace(on_host=False))
    patch(internals, "backend_name", lambda *_: "nccl")
    patch(internals, "enable_timing", lambda group: timed.append(group.group_name))
    patch(internals, "duration_ms", lambda _: 1.0)
    return stand_in_device(patch), timed


def by_default(rank, folder):
    device, timed = as_if_on_a_device()
    with rankwise.record_collectives(folder, prometheus=folder) as recorder:
        for _ in range(20):
            time.sleep(0.01 * rank)
            dist.all_reduce(values := torch.ones(4), async_op=True).wait()
            dist.all_reduce(values)
            recorder.step()
        return device.made, timed, recorder.statistics()


def test_by_default_the_device_is_left_alone_and_no_figure_is_made_up(tmp_path):
    assert run_ranks(by_default, 2, tmp_path) == [(0, [], [])] * 2
    assert {line["clock"] for line in log_lines(tmp_path, 0)} == {"launch"}
    assert "oldest_open" not in (tmp_path / "rankwise_rank0.prom").read_text()
    result = rankwise.analyze(tmp_path)
    assert "--device-times" in " ".join((result.verdict, *result.warnings))
    assert not result.conclusive
    assert all(finding.upper_bound for finding in result.findings)  # a busy machine may stall both ranks
    assert result.collectives.bandwidth == ()


def stuck_on_the_device(rank, folder, counts):
    as_if_on_a_device()
    rankwise.record_collectives(folder).start()
    for _ in range(counts[rank]):
        dist.all_reduce(torch.ones(4), async_op=True)
    time.sleep(2.5)
    (folder / f"waiting{rank}").touch()
    time.sleep(60)


@pytest.mark.parametrize(("counts", "culprits"), [((5, 3, 5), (1,)), ((5, 5, 5), ())])
def test_a_hang_is_explained_as_far_as_launches_can(tmp_path, counts, culprits):
    with started(stuck_on_the_device, 3, tmp_path, counts):
        wait_until(lambda: len(list(tmp_path.glob("waiting*"))) == 3)
        result = rankwise.hang(tmp_path / "collectives")
    assert result.culprits == culprits
    assert ("all_reduce 4 " if culprits else "Too little evidence") in result.verdict
    assert all(cause.confidence == "medium" for cause in result.causes)


def one_group_cannot_be_timed(_, folder):
    as_if_on_a_device()
    groups = [dist.new_group(), dist.new_group()]

    def enable(group):
        if group is groups[0]:
            raise RuntimeError("Backend torchcomms is missing implementation of enableCollectivesTiming")

    with mock.patch.object(internals, "enable_timing", enable), rankwise.record_collectives(folder, device_times=True):
        for group in groups * 3:
            dist.all_reduce(torch.ones(4), group=group, async_op=True).wait()
    return [group.group_name for group in groups]


def test_a_group_that_cannot_be_timed_loses_only_its_own_timing(tmp_path):
    untimed, timed = run_ranks(one_group_cannot_be_timed, 2, tmp_path)[0]
    clocks = sorted((line["group"], line["clock"]) for line in log_lines(tmp_path, 0))
    assert clocks == [(untimed, "launch")] * 3 + [(timed, "device")] * 3
    assert any(f"device times of group {untimed}" in warning for warning in rankwise.analyze(tmp_path).warnings)


def blocking_batch(_):
    device, _ = as_if_on_a_device()
    with rankwise.record_collectives(device_times=True) as recorder:
        tracker._open_batch()
        for _ in range(2):
            dist.all_reduce(torch.ones(4))
        device.next_ms = device.now_ms = 30  # the batch's kernel is now on the caller's stream
        tracker._close_batch(None)
        return [(row.count, row.max_us) for row in recorder.statistics()]


def test_a_blocking_batch_is_timed_from_before_its_launch():
    assert run_ranks(blocking_batch, 1) == [[(2, 30_000)]]


def on_gpus(rank, folder):
    take_gpu(rank)
    group, values = dist.new_group(backend="nccl"), torch.ones(1 << 20, device="cuda")
    recording = rankwise.record_collectives(folder, device_times=True)
    with recording as recorder, rankwise.profile(folder, skip=2, steps=5) as profile:
        for _ in range(7):
            dist.all_reduce(values, group=group)
            dist.all_reduce(values, group=group, async_op=True).wait()
            ways = ((dist.isend, values), (dist.irecv, torch.empty_like(values)))
            for work in dist.batch_isend_irecv([dist.P2POp(*way, 1 - rank, group) for way in ways]):
                work.wait()
            profile.step()
        torch.cuda.synchronize()
        return {(each.kind, each.clock, each.count) for each in recorder.statistics() if each.p50_us > 0}


@pytest.mark.gpu
@needs_two_ranks
def test_nccl_is_timed_on_the_device_and_its_kernels_are_stamped(tmp_path):
    expected = {("all_reduce", "device", 14), ("send", "device", 7), ("recv", "device", 7)}
    assert run_ranks(on_gpus, 2, tmp_path) == [expected] * 2
    kernels = [named(trace(tmp_path, rank), "ncclDevKernel_AllReduce") for rank in range(2)]
    ids = [[each["args"]["comms_id"] for each in own] for own in kernels]
    assert ids[0] == ids[1] and len(set(ids[0])) == 10
    assert rankwise.analyze(tmp_path).collectives.unmatched == 0
