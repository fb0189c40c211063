"""Decides, step by step, when the profiler runs."""

import os
import subprocess
from collections import deque
from pathlib import Path
from time import monotonic_ns
from typing import Self

from rankwise.capture import internals, process
from rankwise.capture.notices import reason, warn
from rankwise.capture.requests import Requests
from rankwise.capture.tracker import tracker
from rankwise.capture.window import ProfilingWindow
from rankwise.core.text import count
from rankwise.records.plan import RecordingPlan

_MOST_PACKERS = 4
_STEP_TIMES_KEPT = 20

_next_step: dict[tuple[str, int], int] = {}  # by folder and process, so that a second profile adds to the first


class Profile:
    """Call `step` after each step. No failure of the recording ever reaches the job."""

    def __init__(self, plan: RecordingPlan) -> None:
        self._plan = plan
        self._owner: int | None = None
        self._number = self._first = 0
        self._planned: range | None = None
        self._window: ProfilingWindow | None = None
        self._saved = 0
        self._began_ns = 0
        self._unprofiled_ns: deque[int] = deque(maxlen=_STEP_TIMES_KEPT)
        self._packers: list[subprocess.Popen[bytes]] = []
        self._patches = internals.Patches()
        self._requests: Requests | None = None
        self._preparing = False

    def start(self) -> Self:
        if self._owner is not None:
            return self
        plan, self._owner = self._plan, os.getpid()
        self._number = self._first = _next_step.get((plan.folder, self._owner), 0)
        tracker.acquire()
        self._patches.on_profiler_prepared(self._make_way)
        process.at_exit(self.stop)
        os.register_at_fork(after_in_child=self._after_fork)
        if plan.on_request:
            self._requests = Requests(Path(plan.folder), plan.steps, self._progress)
        else:
            self._planned = range(self._first + plan.skip, self._first + plan.skip + plan.steps)
        self._advance()
        return self

    def step(self) -> None:
        if self._owner != os.getpid():
            return
        if self._window is None and self._number > self._first:  # the first step holds the job's start-up
            self._unprofiled_ns.append(monotonic_ns() - self._began_ns)
        self._number += 1
        tracker.step = self._number
        self._advance()

    def stop(self, quietly: bool = False) -> None:
        """Saves the whole steps of a window that is open, and waits until the traces are written."""
        if self._owner != os.getpid():
            return
        if self._requests:
            self._requests.close()
        quietly = quietly or self._is_bystander()
        self._close_window(keep=not quietly)
        if not (self._saved or quietly or self._plan.on_request) and self._number <= self._first + self._plan.skip:
            taken = count(self._number - self._first, "step")
            if process.identity().rank == 0:
                warn(f"No trace was recorded: there were {taken}, and the first {self._plan.skip} are skipped.")
        _next_step[self._plan.folder, self._owner] = 0 if quietly else self._number + 1
        self._owner = None
        self._patches.undo()
        tracker.release()
        for packer in self._packers:
            packer.wait()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _is_bystander(self) -> bool:
        return process.is_bystander(Path(self._plan.folder), self._plan.launch)

    def _progress(self) -> tuple[int, float, int]:
        """The step, the shortest recent one in seconds, and the first that no window has taken."""
        planned = self._planned
        return self._number, min(list(self._unprofiled_ns), default=0) / 1e9, planned.stop if planned else 0

    def _advance(self) -> None:
        number = self._number
        try:
            if self._window:
                self._window.close_step()
            if self._planned and number >= self._planned.stop:
                self._close_window(keep=True)
            if self._planned is None and self._requests:
                self._planned = self._requests.take(number)
            if self._planned and number >= self._planned.start - 1:
                self._window = self._window or self._prepare(self._planned)
                if self._window and number >= self._planned.start:
                    self._window.open_step(number)
        except Exception as error:
            warn(f"Cannot profile from step {number}: {reason(error)}. The job goes on.")
            self._close_window(keep=False)
        self._began_ns = monotonic_ns()

    def _prepare(self, steps: range) -> ProfilingWindow | None:
        self._packers = [packer for packer in self._packers if packer.poll() is None]
        if internals.profiler_running():
            warn("A window was passed over, because the job is running a profiler of its own.")
        elif len(self._packers) >= _MOST_PACKERS:
            warn("A window was passed over, because earlier traces are still being written. Repeat less often.")
        else:
            self._preparing = True
            try:
                return ProfilingWindow(self._plan, steps)
            finally:
                self._preparing = False
        self._plan_next()
        return None

    def _plan_next(self) -> None:
        done, every = self._planned, self._plan.every
        self._planned = range(done.start + every, done.stop + every) if done and every else None

    def _close_window(self, keep: bool) -> None:
        window, self._window = self._window, None
        self._plan_next()
        if window is None:
            return
        try:
            window.stop()
            if keep and window.recording and self._number > window.steps.start and not self._is_bystander():
                unfinished = self._number if self._number < window.steps.stop else None
                self._packers.append(window.save(unfinished, list(self._unprofiled_ns)))
                self._saved += 1
        except Exception as error:
            warn(
                f"Cannot save the trace from step {window.steps.start} in {self._plan.folder}: {reason(error)}. "
                "The job goes on."
            )

    def _make_way(self) -> None:
        """PyTorch runs one profiler at a time, and the job's own must not fail for ours."""
        if self._window and not self._preparing and self._owner == os.getpid():
            warn("A window was cut short, because the job started a profiler of its own.")
            self._close_window(keep=True)

    def _after_fork(self) -> None:
        """A data loader's worker would go on collecting events that nobody reads."""
        if self._window:
            self._window.detach()
            internals.stop_profiling_this_thread()
