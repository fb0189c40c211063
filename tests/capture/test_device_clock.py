"""The logic of device timing on stand-in events, and the real thing where there are GPUs."""

import os

import pytest
import torch
import torch.distributed as dist

import rankwise
from rankwise.capture.calls import Call, Form, GroupCounter
from rankwise.capture.device_clock import DeviceClock
from rankwise.core.collectives import Kind
from tests.ranks import run_ranks
from tests.recorded import named, trace

MS = 10**6


class Device:
    """Its events and works have no way to wait."""

    now_ms = next_ms = queries = 0

    def event(self, _=None):
        return Timed(self, self.next_ms)


class Timed:
    def __init__(self, device, at_ms, took_ms=None):
        self.device, self.at_ms, self.took_ms = device, at_ms, took_ms

    def query(self):
        self.device.queries += 1
        return self.at_ms <= self.device.now_ms

    is_completed = query

    def elapsed_time(self, later):
        assert self.query() and later.query()
        return later.at_ms - self.at_ms

    def _get_duration(self):
        assert self.query()
        if self.took_ms < 0:
            raise RuntimeError("getDuration only works after the work has completed")
        return self.took_ms


@pytest.fixture
def rig():
    device, group, finished = Device(), GroupCounter("0", "", [0, 1], 0, 0), []
    clock = DeviceClock(
        lambda call, end_ns, failure: finished.append(failure or (call.start_ns / MS, end_ns / MS)), device.event
    )

    def launch(called_ms, start_ms, end_ms, took_ms=None):
        form = Form(group, Kind.ALL_REDUCE, 4, "float32", None, 0, took_ms is not None, "cuda:0", 1)
        device.next_ms = end_ms
        work = None if took_ms is None else Timed(device, end_ms, took_ms)
        clock.launched([Call(form, 1, 0, called_ms * MS)], Timed(device, start_ms), work)

    return device, clock, launch, finished


def test_times_are_the_devices_on_the_hosts_clock(rig):
    device, clock, launch, finished = rig
    launch(1001, 1, 3)
    launch(1002, 40, 45)  # the host is far ahead
    assert finished == []
    device.now_ms = 44
    clock.poll()
    assert finished == [(1001, 1003)]
    device.now_ms = 45
    clock.poll()
    assert finished[1] == (1040, 1045)


def test_work_on_the_backends_stream_queues_behind_the_last(rig):
    device, clock, launch, finished = rig
    launch(1001, 1, 11, took_ms=10)
    launch(1002, 2, 15, took_ms=4)
    device.now_ms = 20
    clock.poll()
    assert finished == [(1001, 1011), (1002, 1015)]


def test_failed_work_is_recorded_as_failed_and_our_thread_takes_the_jobs_device(rig, monkeypatch):
    device, clock, launch, finished = rig
    monkeypatch.setattr(torch.accelerator, "set_device_index", finished.append)
    launch(1001, 1, 2, took_ms=-1)
    device.now_ms = 5
    clock.poll(own_thread=True)
    assert finished == ["cuda:0", "the backend gave it up"]


def test_nothing_is_queried_while_a_graph_is_captured(rig):
    device, clock, launch, finished = rig
    launch(1001, 1, 3)
    device.now_ms, device.queries = 5, 0
    clock.set_capturing(True)
    clock.poll()
    assert (device.queries, finished) == (0, [])
    clock.set_capturing(False)
    clock.poll()
    assert finished == [(1001, 1003)]


def on_gpus(rank, folder):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(rank)
    group, values = dist.new_group(backend="nccl"), torch.ones(1 << 20, device="cuda")
    with rankwise.record_collectives(folder) as recorder, rankwise.profile(folder, skip=2, steps=5) as profile:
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
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl_is_timed_on_the_device_and_its_kernels_are_stamped(tmp_path):
    expected = {("all_reduce", "device", 14), ("send", "device", 7), ("recv", "device", 7)}
    assert run_ranks(on_gpus, 2, tmp_path) == [expected] * 2
    kernels = [named(trace(tmp_path, rank), "ncclDevKernel_AllReduce") for rank in range(2)]
    ids = [[each["args"]["comms_id"] for each in own] for own in kernels]
    assert ids[0] == ids[1] and len(set(ids[0])) == 10
    assert rankwise.analyze(tmp_path).collectives.unmatched == 0
