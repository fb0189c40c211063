"""The records that `watch` keeps of real steps, read with nothing of rankwise's."""

import gc
import resource
import signal
import time
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from rankwise.capture.device_phases import BACKWARD_END, FIRST_FORWARD, LAST_BACKWARD, DevicePhases
from rankwise.capture.tracker import tracker
from tests.capture import test_unusual_jobs as unusual
from tests.capture.test_device_clock import Device
from tests.capture.test_profiler import listen
from tests.ranks import run_ranks
from tests.recorded import recorded
from tests.step_logs import PHASES, RECORD

WATCHED = {"watches": True, "on_request": True}
PAUSE_S = 0.04


def records_of(folder, rank=0):
    (path,) = folder.glob(f"steps/rank{rank}_*.steps")
    return np.frombuffer(path.read_bytes()[8192:], RECORD)


class Pausing:
    """Sleeps in one place in each step."""

    step = 0

    def __init__(self, places):
        self.places = places

    def at(self, place):
        if self.places.get(self.step) == place:
            time.sleep(PAUSE_S)

    def __len__(self):
        return 20

    def __getitem__(self, _):
        self.at("loader")
        return torch.ones(2)

    def __reduce__(self):
        self.at("save")
        return list, ()

    def __del__(self):
        self.at("gc")


def pauses_in_turn(_, places, with_closure):
    pausing = Pausing(places)

    class Model(nn.Linear):
        def forward(self, batch):
            pausing.at("forward")
            return super().forward(batch)

    class Optimiser(torch.optim.SGD):
        def step(self, closure=None):
            super().step(closure)
            pausing.at("optimizer")

    def passes():
        pausing.at("before_forward")
        loss = model(batch).sum()
        pausing.at("before_backward")
        loss.backward()

    model = Model(2, 2)
    model.weight.register_hook(lambda _: pausing.at("backward"))
    optimiser = Optimiser(model.parameters())
    for batch in torch.utils.data.DataLoader(pausing):
        place = places.get(pausing.step)
        if place == "evaluation":
            with torch.no_grad():
                model.eval()(batch)
                pausing.at("evaluation")
            model.train()
        elif place == "save":
            torch.save(pausing, "/dev/null")
        elif place == "gc":
            garbage = Pausing({0: "gc"})
            garbage.cycle = garbage
            del garbage
            gc.collect(0)
        elif place == "compile":
            torch.compile(lambda x: x + 1, backend=lambda graph, _: pausing.at("compile") or graph)(batch)
        if with_closure:
            optimiser.step(passes)
        else:
            passes()
            pausing.at("before_optimizer")
            optimiser.step()
        pausing.step += 1


@pytest.mark.parametrize("with_closure", [False, True])
def test_a_pause_goes_to_the_phase_that_it_is_in(tmp_path, with_closure):
    places = dict(enumerate([name for name in PHASES[:-1] if not (with_closure and name == "before_optimizer")], 3))
    run_ranks(recorded, 1, partial(pauses_in_turn, places=places, with_closure=with_closure), tmp_path, WATCHED)
    records = records_of(tmp_path)
    assert records["step"].tolist() == list(range(20))
    for step, place in places.items():
        assert records["phases"][step, PHASES.index(place)] >= PAUSE_S, place
    assert records["phases"][1:].sum(1) == pytest.approx(np.diff(records["end_ns"]) / 1e9, abs=1e-3)
    assert records["memory"][:, 0].min() > 1e6


def train(rank, steps=30):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)))
    optimiser, is_hooked = torch.optim.Adam(model.parameters()), []
    for batch in torch.utils.data.DataLoader(torch.randn(steps, 4) + rank, shuffle=True):
        optimiser.zero_grad()
        model(batch).square().sum().backward()
        is_hooked.append(tracker.active)
        optimiser.step()
    return [parameter.tolist() for parameter in model.parameters()], torch.rand(1).item(), is_hooked


def test_results_are_the_same_to_the_bit_and_collectives_are_hooked_only_in_a_window(tmp_path):
    plain = run_ranks(train, 2)
    watched = run_ranks(recorded, 2, train, tmp_path, {"watches": True, "skip": 10})
    assert [result[:2] for result in watched] == [result[:2] for result in plain]
    assert np.flatnonzero(watched[0][2]).tolist() == list(range(9, 18))
    marks = records_of(tmp_path, 1)["marks"]
    assert np.flatnonzero(marks & 1).tolist() == list(range(9, 19))
    assert np.flatnonzero(marks & 2).tolist() == list(range(10, 18))


def fills_the_disk(rank):
    said = listen()
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192 + 500, limits[1]))
    steps = count()

    def frees_it_in_time():
        if next(steps) == 75:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return False

    unusual.train(85, until=frees_it_in_time)
    return said


def test_a_full_disk_loses_records_for_as_long_as_it_lasts_and_nothing_else(tmp_path):
    ((said,),) = run_ranks(recorded, 1, fills_the_disk, tmp_path, WATCHED)
    assert "The job goes on" in said
    steps = records_of(tmp_path)["step"].tolist()
    assert steps[-10:] == list(range(75, 85))
    assert len(steps) < 85


def compiles_its_step(_):
    torch.manual_seed(0)
    model, graphs = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), []
    optimiser = torch.optim.Adam(model.parameters())
    model(torch.ones(2))
    loss_of = torch.compile(
        lambda x: model(x).sum(), backend=lambda graph, _: graphs.append(1) or graph, fullgraph=True
    )
    for _ in range(8):
        loss_of(torch.ones(2)).backward()
        optimiser.step()
    torch.jit.script(model)
    return len(graphs), len(torch.fx.symbolic_trace(nn.Sequential(model)).graph.nodes), model[0].weight.tolist()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("loop", [unusual.calls_odd_models, unusual.compiles_its_optimiser, compiles_its_step])
def test_compilers_and_tracers_do_what_they_would_have_done(tmp_path, loop):
    assert run_ranks(recorded, 1, loop, tmp_path, WATCHED) == run_ranks(loop, 1)


def test_a_device_gives_its_times_late_from_a_few_events_and_is_never_waited_for(monkeypatch):
    device = Device()
    monkeypatch.setattr(torch, "Event", device.event)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: None)
    phases, finished = DevicePhases("cuda"), []
    for step in range(100):
        device.now_ms = 100 * (step - 2)  # it runs two steps behind its host
        for moment, at_ms in [(FIRST_FORWARD, 5), (LAST_BACKWARD, 10), (BACKWARD_END, 20)]:  # two micro-batches
            device.next_ms = 100 * step + at_ms
            phases.mark(moment)
        for moment, at_ms in [(FIRST_FORWARD, 25), (LAST_BACKWARD, 35), (BACKWARD_END, 90)]:
            device.next_ms = 100 * step + at_ms
            phases.mark(moment)
        device.next_ms = 100 * (step + 1)
        finished += phases.end_step(step)
    assert finished == [(0, None), *((step, [0.005, 0.03, 0.055, 0.01]) for step in range(1, 97))]
    assert device.made <= 20
    assert device.destroyed == 0
    assert phases.take_finished(most_waiting=0) == [(97, None), (98, None), (99, None)]


def on_a_gpu(_):
    model = nn.Linear(2048, 2048, device="cuda")
    optimiser, batch = torch.optim.SGD(model.parameters()), torch.ones(4096, 2048, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(30):
        model(batch).sum().backward()
        optimiser.step()
    torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        output = model(batch)
    graph.replay()
    torch.cuda.synchronize()
    dist.barrier()
    return torch.equal(output, model(batch))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_real_device_gives_its_times_and_a_graph_is_still_captured(tmp_path):
    assert run_ranks(recorded, 1, on_a_gpu, tmp_path, WATCHED) == [True]
    records = records_of(tmp_path)[3:]
    assert (records["marks"] & 8).all()
    assert (records["device"][:, 1:3] > 1e-4).all()
