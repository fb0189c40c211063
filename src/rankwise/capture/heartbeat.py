"""The thread that writes a process's step records and its heartbeat. It needs no torch, so it can start before that."""

import atexit
import os
import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from rankwise.capture.notices import absent, cause_of_exit, failure_in, reason, warn
from rankwise.capture.phases import PhaseClock
from rankwise.records.run_folder import STARTUP
from rankwise.records.step_log import StepLogWriter

BEAT_S = 1.0
_STACK_AFTER_S = 2.0  # with no progress
_MOST_WAITING = 65_536  # records, while the disk does not answer
_MOST_FRAMES, _LONGEST_HOST = 60, 255
_EXIT_WAIT_S = 2.0
_EXIT_S = 10.0  # that a process may take from a signal to its end
_OWNER = "RANKWISE_WATCHED_PROCESS"


class _Stuck(NamedTuple):
    seen_at: float
    idle_s: float
    stack: list[str]


class StepLog:
    """The training thread only appends to `records`. It never waits for the disk, and no error here reaches it."""

    def __init__(self, folder: Path, clock: PhaseClock, rank: int, world_size: int) -> None:
        self.records: deque[tuple[Any, ...]] = deque(maxlen=_MOST_WAITING)
        self.clock, self.identity = clock, (rank, world_size)
        self._owner = os.getpid()
        header = {"rank": rank, "world_size": world_size, "host": socket.gethostname()[:_LONGEST_HOST]}
        self._writer = StepLogWriter(folder, header | {"pid": self._owner, "started_ns": time.time_ns()})
        self._ending: dict[str, Any] | None = None
        self._stuck: _Stuck | None = None
        self._stop = threading.Lock()  # a wait on it costs a third of an event's
        self._stop.acquire()
        self._thread = threading.Thread(target=self._run, name="rankwise heartbeat", daemon=True)
        self._thread.start()
        atexit.register(self.close_at_exit)

    @property
    def is_open(self) -> bool:
        return self._owner == os.getpid() and self._ending is None

    def close(self, error: BaseException | None = None, discard: bool = False) -> None:
        if self.is_open:
            stack = stack_of_failure(error)
            self._ending = {"ended": True, "error": failure_in(error), **({"stack": stack} if stack else {})}
            self._stop.release()
            self._thread.join(_EXIT_WAIT_S)
            if discard:
                self._writer.path.unlink(missing_ok=True)

    def close_at_exit(self) -> None:
        # Multiprocessing runs its finalisers while the exception that ends the process is still being raised.
        self.close(sys.exc_info()[1] or getattr(sys, "last_value", None))

    def _run(self) -> None:
        self._write()
        while not self._stop.acquire(timeout=BEAT_S):
            self._write()
        self._write()

    def _write(self) -> None:
        try:
            records = [self.records.popleft() for _ in range(len(self.records))]
            idle_s = time.monotonic() - self.clock.active_at
            stack = stack_of(self.clock.thread) if idle_s > _STACK_AFTER_S else []
            if records:
                self._stuck = None
            if self._ending is None and stack and not hasattr(sys, "last_value"):  # set as it exits on an error
                self._stuck = _Stuck(time.monotonic(), idle_s, stack)
            status: dict[str, Any] = {"time_ns": time.time_ns(), "phase": self.clock.phase_name, "absent": dict(absent)}
            if self._ending is not None:
                # Stopping a stuck job sets its ranks moving again, so they are better known by where they were.
                was_stuck = self._stuck and time.monotonic() - self._stuck.seen_at < _EXIT_S
                idle_s, stack = (self._stuck.idle_s, self._stuck.stack) if self._stuck and was_stuck else (0.0, [])
                status |= self._ending
            self._writer.write(records, {"idle_s": round(idle_s, 3), "stack": stack, **status})
        except Exception as error:
            warn(f"Cannot write {self._writer.path}: {reason(error)}. The job goes on, and this is tried again.")


class StartupLog(StepLog):
    """What `record` keeps until the process has a group. It stays only if the process hangs or fails before that."""

    def __init__(self, folder: Path, rank: int, world_size: int) -> None:
        self._folder = folder / STARTUP
        super().__init__(self._folder, PhaseClock(), rank, world_size)

    def close(self, error: BaseException | None = None, discard: bool = False) -> None:
        if not self.is_open:
            return
        super().close(error)
        if not failure_in(error):
            with suppress(OSError):  # the last rank to get here finds the folders empty
                for path in self._writer.path.parent.glob(f"rank{self.identity[0]}_*"):
                    path.unlink()
                self._writer.path.parent.rmdir()
                self._folder.rmdir()


def stack_of(thread: int, most_frames: int = _MOST_FRAMES) -> list[str]:
    """The innermost frame comes first."""
    frame = sys._current_frames().get(thread)
    return _as_lines(traceback.walk_stack(frame) if frame else (), most_frames)


def stack_of_failure(error: BaseException | None) -> list[str]:
    """Where the exception that ends the process was raised. Ctrl-C is raised only once a wait in C++ is over."""
    if (error := cause_of_exit(error)) is None or isinstance(error, KeyboardInterrupt):
        return []
    return _as_lines(reversed([*traceback.walk_tb(error.__traceback__)]), _MOST_FRAMES)


def _as_lines(frames: Iterable[tuple[FrameType, int]], most_frames: int) -> list[str]:
    lines = (f"{at.f_code.co_filename}:{number} in {at.f_code.co_name}" for at, number in frames)
    return [line for line in lines if not line.startswith("<frozen")][:most_frames]


early: StepLog | None = None


def start_early(folder: str, watches: bool) -> None:
    """In a worker of torchrun, which knows its rank from its first moment. What such a worker starts is no rank."""
    global early
    if "TORCHELASTIC_RUN_ID" in os.environ and _OWNER not in os.environ:
        os.environ[_OWNER] = str(os.getpid())
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if watches:
            early = StepLog(Path(folder), PhaseClock(), rank, world_size)
        else:
            early = StartupLog(Path(folder), rank, world_size)
