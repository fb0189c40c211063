"""Makes the record of each step that `watch` follows."""

import os
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rankwise.capture import heartbeat, process
from rankwise.capture.device_phases import DevicePhases
from rankwise.capture.heartbeat import StepLog
from rankwise.capture.internals import Patches
from rankwise.capture.notices import note_absent, optional
from rankwise.capture.phase_hooks import PhaseHooks
from rankwise.capture.phases import PhaseClock
from rankwise.capture.profiler import Profile
from rankwise.capture.tracker import tracker
from rankwise.records.step_log import DEVICE_TIMES, Mark, Phase

_MEMORY_S = 1.0  # between readings of the memory in use
_NO_DEVICE_TIMES = [0.0] * DEVICE_TIMES
_DEVICE_TIMES = "the device's times"
_PROFILED, _TRACED, _ON_DEVICE, _PROFILER = int(Mark.PROFILED), int(Mark.TRACED), int(Mark.DEVICE), int(Phase.PROFILER)


class StepRecorder:
    """No failure in here reaches the job."""

    is_running = False  # any, in this process

    def __init__(self, folder: Path) -> None:
        StepRecorder.is_running = True
        self._folder = folder
        self._log = heartbeat.early if heartbeat.early and heartbeat.early.is_open else None
        self._clock = self._log.clock if self._log else PhaseClock()
        self._hooks = PhaseHooks(self._clock, self._use_device)
        self._patches = Patches()
        self._device: DevicePhases | None = None
        self._has_met_device = False
        self._memory, self._memory_due = (0, 0), 0.0
        self._epoch_s = time.time() - time.monotonic()
        self._hooks.install()

    def open(self, rank: int, world_size: int) -> None:
        """Starts the heartbeat. A process may learn only later that it is not the rank which it seemed to be."""
        if self._log and self._log.is_open and self._log.identity != (rank, world_size):
            with suppress(OSError):
                self._log.close(discard=True)
        if not (self._log and self._log.is_open):
            self._log = StepLog(self._folder, self._clock, rank, world_size)
        process.at_exit(self._close_at_exit)

    @property
    def is_open(self) -> bool:
        return self._log is not None and self._log.is_open

    def close(self, error: BaseException | None = None) -> None:
        StepRecorder.is_running = False
        self._flush_device()
        self._hooks.uninstall()
        self._patches.undo()
        if self._log:
            self._log.close(error)

    def _close_at_exit(self) -> None:
        if self._log and self._log.is_open:
            self._flush_device()
            self._log.close_at_exit()

    def step(self, profile: Profile, unit: int) -> None:
        """Records the step that has just ended, and moves the profile on. `unit` says what counts as a step."""
        clock = self._clock
        times, marks = clock.end_step()
        end_ns = int((clock.active_at + self._epoch_s) * 1e9)
        self._hooks.step_ended()
        if clock.active_at >= self._memory_due:
            self._read_memory()
        if (number := profile.step_if_idle()) is not None:
            self._keep((number, unit, marks, end_ns, times))
            return
        if profile.has_window:
            marks |= _PROFILED | (_TRACED if profile.is_tracing else 0)
            clock.marks |= _PROFILED  # the next step holds the export, if this one ends the window
        self._keep((profile.number, unit, marks, end_ns, times))
        previous = clock.switch(_PROFILER)
        profile.step()
        clock.switch(previous)

    def _keep(self, record: tuple[Any, ...]) -> None:
        if self._device is None:
            self._append(record, None)
            return
        try:
            for finished, device_s in self._device.end_step(record):
                self._append(finished, device_s)
        except Exception as error:
            self._give_up_device(error)

    def _append(self, record: tuple[Any, ...], device_s: list[float] | None) -> None:
        if self._log:
            number, unit, marks, end_ns, times = record
            marks |= _ON_DEVICE if device_s else 0
            self._log.records.append(
                (number, unit, marks, end_ns, *times, *(device_s or _NO_DEVICE_TIMES), *self._memory)
            )

    def _read_memory(self) -> None:
        self._memory_due = self._clock.active_at + _MEMORY_S
        with optional("the memory in use"):
            self._memory = (_host_bytes(), self._device.allocated_bytes() if self._device else 0)

    def _use_device(self, device: Any) -> None:
        """It is the model's, since the current device may be one on which this process has no context."""
        if device.type == "cuda" and not self._has_met_device:
            self._has_met_device = True
            with optional(_DEVICE_TIMES):
                self._patches.on_capture(tracker.clock.set_capturing)
                self._device, self._hooks.mark_device = DevicePhases(device), self._mark_device

    def _mark_device(self, moment: int) -> None:
        if self._device is not None:
            try:
                if not tracker.is_capturing():
                    self._device.mark(moment)
            except Exception as error:
                self._give_up_device(error)

    def _flush_device(self) -> None:
        if self._device is not None:
            with optional(_DEVICE_TIMES):
                for record, device_s in self._device.take_finished(most_waiting=0):
                    self._append(record, device_s)

    def _give_up_device(self, error: Exception) -> None:
        device, self._device = self._device, None
        note_absent(_DEVICE_TIMES, error)
        for record in device.abandon() if device else ():
            self._append(record, None)


def _host_bytes() -> int:
    """Without the pages of mapped files, which grow as a dataset is read and cost nothing. macOS gives only a peak."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    handle = os.open("/proc/self/statm", os.O_RDONLY)
    try:
        _, resident, shared, *_ = os.read(handle, 256).split()
    finally:
        os.close(handle)
    return (int(resident) - int(shared)) * resource.getpagesize()
