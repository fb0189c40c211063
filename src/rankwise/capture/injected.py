"""What `rankwise record` sets up in each of a job's processes, once that has imported torch."""

import os

import torch
import torch.distributed as dist

from rankwise.capture.boundaries import Boundaries
from rankwise.capture.internals import Patches
from rankwise.capture.notices import reason, warn
from rankwise.capture.profiler import Profile
from rankwise.capture.recorder import CollectiveRecorder
from rankwise.capture.tracker import tracker
from rankwise.records.plan import VARIABLE, RecordingPlan


class Injected:
    """It starts no thread and writes no file until the process joins a group or takes a step, so launchers are idle."""

    def __init__(self, plan: RecordingPlan) -> None:
        self._plan = plan
        self._is_rank = self._is_helper = False
        self._profile: Profile | None = None
        self._boundaries = Boundaries(self._on_sign, self._on_step)
        Patches().on_world_made(self._on_world)
        os.register_at_fork(after_in_child=self._after_fork)

    def _on_world(self) -> None:
        if self._is_rank or self._is_helper:
            return
        self._is_rank = True
        os.environ.pop(VARIABLE, None)  # whatever a rank starts is no rank
        try:
            CollectiveRecorder(self._plan.folder, prometheus=self._plan.prometheus, _launch=self._plan.launch).start()
            if self._profile:
                self._on_sign()
        except Exception as error:
            warn(f"Cannot record this rank: {reason(error)}. The job goes on.")

    def _on_sign(self) -> None:
        """Steps are counted afresh, since those so far were not the job's."""
        if self._profile:
            self._profile.stop(quietly=True)
        self._profile, tracker.step = None, 0
        self._is_helper |= torch.utils.data.get_worker_info() is not None
        if not (self._is_helper or self._plan.collectives_only):
            self._profile = Profile(self._plan).start()

    def _on_step(self) -> None:
        tracker.steps_are_found = True
        if self._profile:
            self._profile.step()
        else:
            tracker.step += 1

    def _after_fork(self) -> None:
        self._is_helper |= self._is_rank or dist.is_initialized()
        self._profile = None
        self._boundaries.reset()


def activate() -> None:
    Injected(RecordingPlan.from_environment())
