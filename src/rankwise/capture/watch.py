"""`rankwise.watch`: watches a job from its own code."""

import os
import sys
from pathlib import Path

from rankwise.capture import process
from rankwise.capture.notices import reason, warn
from rankwise.capture.profiler import Profile
from rankwise.capture.step_recorder import StepRecorder
from rankwise.capture.tracker import tracker
from rankwise.capture.watcher_process import WatcherProcess
from rankwise.records.plan import WatchSettings
from rankwise.records.watch_folder import set_earlier_run_aside

_LAST_ALERTS_S = 30.0  # rank 0 waits this long for the watcher to finish


class Watch:
    """Call `step` after each step. No failure of the recording or the watcher ever reaches the job."""

    def __init__(self, settings: WatchSettings) -> None:
        self._settings = settings
        self._parts: tuple[StepRecorder, Profile] | None = None
        self._watcher: WatcherProcess | None = None
        self._owner: int | None = None

    def start(self) -> "Watch":
        if StepRecorder.is_running:
            if self._owner is None:
                warn(f"This process is being watched already, so nothing is written to {self._settings.folder}.")
            return self
        folder, who = Path(self._settings.folder), process.identity()
        is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        if who.rank == 0 and not is_restart and (place := set_earlier_run_aside(folder, with_recordings=True)):
            warn(f"{folder} held an earlier run, which is now in {place}.")
        steps = StepRecorder(folder)
        steps.open(who.rank, who.world_size)
        self._parts, self._owner = (steps, Profile(self._settings.plan()).start()), os.getpid()
        if who.rank == 0:
            self._start_watcher()
        process.at_exit(self._stop_at_exit)
        return self

    def _start_watcher(self) -> None:
        try:
            if sys.version_info < (3, 11):
                raise RuntimeError("it needs Python 3.11 or later")
            self._watcher = WatcherProcess(self._settings)
        except (OSError, RuntimeError) as error:
            warn(f"Cannot start the watcher: {reason(error)}. Run rankwise watch on the folder. The job goes on.")

    def step(self) -> None:
        if self._parts and self._owner == os.getpid() and not tracker.is_capturing():
            self._parts[0].step(self._parts[1], unit=0)

    def stop(self, error: BaseException | None = None) -> None:
        """An `error` is kept as the reason why the rank stopped."""
        if not self._parts or self._owner != os.getpid():
            return
        (steps, profile), self._parts, self._owner = self._parts, None, None
        if not profile.has_stepped and process.identity().rank == 0 and error is None:
            warn("No step was watched. Call step() on the result of rankwise.watch after each step.")
        profile.stop()
        steps.close(error)
        if self._watcher:
            may_restart = isinstance(error, Exception) and "TORCHELASTIC_RUN_ID" in os.environ
            self._watcher.finish(job_is_over=not may_restart, wait_s=_LAST_ALERTS_S)

    def _stop_at_exit(self) -> None:
        self.stop(sys.exc_info()[1] or getattr(sys, "last_value", None))

    def __enter__(self) -> "Watch":
        return self.start()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.stop(error)
