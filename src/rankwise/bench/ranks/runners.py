"""Times one call over and over: as it is, or replayed from a CUDA graph."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from rankwise.bench.ranks.operations import Trial


class CallRunner(Protocol):
    name: str

    def prepare(self, call: Callable[[], Any]) -> Callable[[], Any]:
        """What to time in the call's place."""


class Eager:
    name = "eager"

    def prepare(self, call: Callable[[], Any]) -> Callable[[], Any]:
        return call


class GraphRunner:
    name = "graph"

    def prepare(self, call: Callable[[], Any]) -> Callable[[], Any]:
        call()  # a communicator cannot be made during a capture
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's watchdog goes on querying events
            call()
        return graph.replay


class Stopwatch:
    """The host's clock on a CPU. On a device it is a pair of events, which are read only after the last call."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.name = "host" if device.type == "cpu" else "device"

    def time(self, call: Callable[[], Any]) -> Callable[[], float]:
        if self.name == "host":
            begin = time.perf_counter_ns()
            call()
            took_us = (time.perf_counter_ns() - begin) / 1000
            return lambda: took_us
        start, end = (torch.Event(self._device, enable_timing=True) for _ in range(2))
        start.record()
        call()
        end.record()

        def read() -> float:
            end.synchronize()
            return start.elapsed_time(end) * 1000

        return read


class Timings(NamedTuple):
    times_us: list[float]
    wrong: int | None
    size_bytes: int
    path: str | None


def measure(
    trial: Trial, runner: CallRunner, clock: Stopwatch, line_up: Callable[[], Any], warmup: int, iterations: int
) -> Timings:
    """Every call starts from fresh data with the ranks lined up, and its result is checked. None of that is timed."""
    trial.reset()
    call, readings = runner.prepare(trial.call), []
    wrong: Any = 0
    for _ in range(warmup + iterations):
        trial.reset()
        line_up()
        readings.append(clock.time(call))
        wrong = wrong + trial.wrong()
    times_us = [read() for read in readings[warmup:]]
    return Timings(times_us, None if trial.expected is None else int(wrong), trial.size_bytes, trial.path)
