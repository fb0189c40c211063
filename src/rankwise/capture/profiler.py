"""Decides, step by step, when the profiler runs."""

import os
import subprocess
from collections import deque
from contextlib import suppress
from itertools import count
from pathlib import Path
from time import monotonic_ns
from weakref import WeakSet

from rankwise.capture import internals, out_of_memory, process
from rankwise.capture.notices import absent, optional, reason, warn
from rankwise.capture.requests import Progress, Requests
from rankwise.capture.tracker import tracker
from rankwise.capture.window import ProfilingWindow
from rankwise.core import text
from rankwise.records.plan import RecordingPlan
from rankwise.records.run_folder import EARLIER

_MOST_PACKERS = 4
_STEP_TIMES_KEPT = 20
_OWN_PROFILER = "the job was running a profiler of its own; choose other steps with --skip"

_next_step: dict[tuple[str, int], int] = {}  # by folder and process, so that a second profile adds to the first
_listeners = count()


class Profile:
    """Call `step` after each step. No failure of the recording ever reaches the job."""

    def __init__(self, plan: RecordingPlan, listens: bool = False) -> None:
        """With `listens`, it takes requests beside the windows of its plan."""
        self._plan, self._listens = plan, listens or plan.watches
        self._owner: int | None = None
        self._number = self._first = 0
        self._planned: range | None = None  # the plan's next window
        self._window: ProfilingWindow | None = None
        self._saved: list[Path] = []
        self._superseded: list[Path] = []  # traces whose steps turned out to be parts of steps
        self._began_ns = 0
        self._unprofiled_ns: deque[int] = deque(maxlen=_STEP_TIMES_KEPT)
        self._packers: list[subprocess.Popen[bytes]] = []
        self._patches = internals.Patches()
        self._requests: Requests | None = None
        self._is_starting = False
        self._other_profilers: WeakSet[object] = WeakSet()  # the job's own, from their warm-up until they stop

    def start(self) -> "Profile":
        if self._owner is not None:
            return self
        plan, self._owner = self._plan, os.getpid()
        if not plan.watches:
            tracker.acquire()
        with optional("a way to make room for the job's own profiler"):
            self._patches.on_profiler(self._make_way, self._other_profilers.discard)
            self._other_profilers.update(internals.prepared_profilers())
        if plan.memory or plan.watches:
            out_of_memory.watch.start(Path(plan.folder), with_history=plan.memory)
        process.at_exit(self.stop)
        os.register_at_fork(after_in_child=self._after_fork)
        if plan.on_request or self._listens:
            self._requests = Requests(plan, "record" if self._listens else str(next(_listeners)), self._progress)
        self._number = self._first = 0 if plan.watches else _next_step.get((plan.folder, self._owner), 0)
        self._plan_from(self._first)
        self._advance()
        return self

    @property
    def number(self) -> int:
        """That of the step which is running."""
        return self._number

    @property
    def has_stepped(self) -> bool:
        return self._number > self._first

    @property
    def has_window(self) -> bool:
        return self._window is not None

    @property
    def is_tracing(self) -> bool:
        return self._window is not None and self._window.recording

    def step_if_idle(self) -> int | None:
        """As `step` but quicker, if the profiler has nothing to do. It then gives the number of the step that ended."""
        number, requests, planned = self._number, self._requests, self._planned
        if self._window or (planned and number + 2 >= planned.start) or not requests or requests.step_ended():
            return None
        now_ns = monotonic_ns()
        if number > self._first:
            self._unprofiled_ns.append(now_ns - self._began_ns)
        self._number, self._began_ns = number + 1, now_ns
        return number

    def step(self) -> None:
        if self._owner != os.getpid() or tracker.is_capturing():  # what a graph captures does not run
            return
        if self._window is None and self._number > self._first:  # the first step holds the job's start-up
            self._unprofiled_ns.append(monotonic_ns() - self._began_ns)
        self._number += 1
        tracker.step = self._number
        if self._requests:
            self._requests.step_ended()
        self._advance()

    def count_from(self, number: int, plan: RecordingPlan) -> None:
        """For when a step turns out to be something else. The next trace replaces those that were saved so far."""
        self._close_window(keep=False)
        self._superseded += self._saved
        self._plan, self._saved = plan, []
        self._number = self._first = tracker.step = number
        self._unprofiled_ns.clear()
        tracker.profiled.clear()
        self._plan_from(0)
        self._advance()

    def stop(self) -> None:
        """Saves the whole steps of a window that is open, and waits until the traces are written."""
        if self._owner != os.getpid():
            return
        is_bystander, planned = self._is_bystander(), self._window.steps if self._window else self._planned
        self._close_window(keep=not is_bystander)
        came_too_soon = planned is not None and self._number <= planned.start
        needs_no_word = self._saved or self._superseded or is_bystander or self._plan.watches
        if came_too_soon and not needs_no_word and process.identity().rank == 0:
            taken = text.count(self._number - self._first, "step")
            warn(f"No trace was recorded: the job took {taken}, and the first {self._plan.skip} are skipped.")
        _next_step[self._plan.folder, self._owner] = 0 if is_bystander else self._number + 1
        self._owner = None
        self._patches.undo()
        if not self._plan.watches:
            tracker.release()
        if self._requests:
            self._requests.close()
        for packer in self._packers:
            packer.wait()

    def __enter__(self) -> "Profile":
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _is_bystander(self) -> bool:
        return process.is_bystander(Path(self._plan.folder), self._plan.launch)

    def _plan_from(self, origin: int) -> None:
        plan = self._plan
        first = origin + plan.skip
        self._planned = None if plan.on_request or plan.collectives_only else range(first, first + plan.steps)

    def _progress(self) -> Progress:
        """Runs on the thread that answers requests."""
        window, planned, every = self._window, self._planned, self._plan.every

        def first_free(step: int) -> int:
            """Past any window that may have begun by the time that the ranks hear of the request."""
            if window:
                step = max(step, window.steps.stop + 1)
            if planned is None or planned.start > step:
                return step
            repeats = (step - planned.start) // every if every else 0
            return max(step, planned.stop + repeats * (every or 0) + 1)

        return Progress(self._number, min(list(self._unprofiled_ns), default=0) / 1e9, first_free)

    def _advance(self) -> None:
        number = self._number
        try:
            if self._window:
                self._window.close_step()
                if number >= self._window.steps.stop:
                    self._close_window(keep=True)
            self._is_starting = True
            self._window = self._window or self._prepare_if_due()
            if self._window and number >= self._window.steps.start:
                self._window.open_step(number)
        except Exception as error:
            absent["traces"] = reason(error)
            warn(f"Cannot profile from step {number}: {reason(error)}. The job goes on.")
            self._close_window(keep=False)
        finally:
            self._is_starting = False
        self._began_ns = monotonic_ns()

    def _prepare_if_due(self) -> ProfilingWindow | None:
        """A window is prepared a step before its first. One that was asked for displaces the plan's."""
        requested = self._requests.upcoming(self._number) if self._requests else None
        if self._requests and requested and self._number >= requested.steps.start - 1:
            self._requests.take()
            return self._prepare(self._plan.with_details_of(requested.details), requested.steps)
        while (planned := self._planned) and self._number >= planned.start - 1:
            every = self._plan.every
            self._planned = range(planned.start + every, planned.stop + every) if every else None
            is_displaced = requested is not None and requested.steps.start <= planned.stop
            if self._number <= planned.start and not is_displaced:
                return self._prepare(self._plan, planned)
        return None

    def _prepare(self, plan: RecordingPlan, steps: range) -> ProfilingWindow | None:
        self._packers = [packer for packer in self._packers if packer.poll() is None]
        if self._other_profilers or internals.profiler_running():
            warn("A window was passed over, because the job is running a profiler of its own.")
            if not self._saved:
                absent["traces"] = _OWN_PROFILER
        elif len(self._packers) >= _MOST_PACKERS:
            warn("A window was passed over, because earlier traces are still being written. Repeat less often.")
        else:
            if absent.get("traces") == _OWN_PROFILER:
                del absent["traces"]
            return self._new_window(plan, steps)
        return None

    def _new_window(self, plan: RecordingPlan, steps: range) -> ProfilingWindow:
        if not plan.watches:
            tracker.profiled.append((steps.start - 1, steps.stop))
            return ProfilingWindow(plan, steps)
        tracker.acquire(session=steps.start)
        try:
            return ProfilingWindow(plan, steps)
        except BaseException:
            tracker.release()
            raise

    def _close_window(self, keep: bool) -> None:
        window, self._window = self._window, None
        if window is None:
            return
        was_starting, self._is_starting = self._is_starting, True  # an unstarted profiler is started to stop it
        try:
            window.stop()
            if keep and window.recording and self._number > window.steps.start and not self._is_bystander():
                self._remove_superseded()
                unfinished = self._number if self._number < window.steps.stop else None
                target, packer = window.save(unfinished, list(self._unprofiled_ns))
                self._saved.append(target)
                self._packers.append(packer)
        except Exception as error:
            absent["traces"] = reason(error)
            warn(
                f"Cannot save the trace from step {window.steps.start} in {self._plan.folder}: {reason(error)}. "
                "The job goes on."
            )
        finally:
            self._is_starting = was_starting
            if self._plan.watches:
                tracker.release()

    def _remove_superseded(self) -> None:
        """They would be read as steps of the same job. Each goes to where an earlier run's files go."""
        for packer in self._packers if self._superseded else ():
            packer.wait()
        while self._superseded:
            trace = self._superseded.pop()
            place = trace.parents[1] / EARLIER / "updates" / trace.parent.name
            with suppress(OSError):
                place.mkdir(parents=True, exist_ok=True)
                trace.replace(place / trace.name)

    def _make_way(self, profiler: object) -> None:
        """PyTorch runs one profiler at a time, and the job's own must not fail for ours."""
        if self._is_starting or self._owner != os.getpid():
            return
        self._other_profilers.add(profiler)
        if self._window:
            warn("A window was cut short, because the job started a profiler of its own.")
            self._close_window(keep=True)

    def _after_fork(self) -> None:
        """A data loader's worker would go on collecting events that nobody reads."""
        if self._window:
            self._window.detach()
            with suppress(AttributeError, TypeError):
                internals.stop_profiling_this_thread()
