"""What `rankwise record` and `rankwise watch` set up in each of a job's processes, once that has imported torch."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rankwise.capture import heartbeat, out_of_memory, process
from rankwise.capture.boundaries import Boundaries
from rankwise.capture.internals import Patches
from rankwise.capture.iterations import Iteration
from rankwise.capture.notices import absent, optional, reason, swallowed, warn
from rankwise.capture.profiler import Profile
from rankwise.capture.recorder import CollectiveRecorder
from rankwise.capture.step_function import StepFunction
from rankwise.capture.step_recorder import StepRecorder
from rankwise.capture.tracker import tracker
from rankwise.records.plan import DEFAULT_STEPS, VARIABLE, RecordingPlan
from rankwise.records.step_log import has_group_records


class Injected:
    """It starts no thread and writes no file until the process seeks a group or takes a step, so launchers are idle."""

    def __init__(self, plan: RecordingPlan) -> None:
        self._plan = plan
        self._is_rank = self._is_helper = self._is_bystander = False
        self._profile: Profile | None = None
        self._step_function: StepFunction | None = None
        self._boundaries = Boundaries(self)
        self._steps = StepRecorder(Path(plan.folder)) if plan.watches else None
        self._startup = None if plan.watches else heartbeat.early
        Patches().replace(dist, "init_process_group", self._joining(dist.init_process_group))
        with optional("the collectives before the first step"):
            Patches().on_world_made(self._on_world)
        with optional("Ctrl-C in the ranks of mp.spawn"):
            Patches().on_spawned_interrupt(swallowed.append)
        os.register_at_fork(after_in_child=self._after_fork)
        if plan.memory or plan.watches:  # a model may not even load
            out_of_memory.watch.start(Path(plan.folder), with_history=plan.memory)
        if plan.step_function:
            self._step_function = StepFunction(plan.step_function, self._boundaries.as_step)
        else:
            self._boundaries.watch_training()

    def _joining(self, join: Callable[..., None]) -> Callable[..., None]:
        """The heartbeat starts before the rendezvous, in which a job may hang."""

        @wraps(join)
        def joining(*arguments: Any, **options: Any) -> None:
            with optional("a heartbeat during the rendezvous"):
                who = process.identity()
                rank, world_size = options.get("rank", who.rank), options.get("world_size", who.world_size)
                if not self._is_helper and world_size > 1 and rank >= 0:
                    self._start_heartbeat(rank, world_size)
            join(*arguments, **options)

        return joining

    def _start_heartbeat(self, rank: int, world_size: int) -> None:
        if self._steps:
            self._steps.open(rank, world_size)
        elif not self._is_rank and not (self._startup and self._startup.is_open):
            self._startup = heartbeat.StartupLog(Path(self._plan.folder), rank, world_size)
            process.at_exit(self._startup.close_at_exit)

    def _end_startup(self) -> None:
        if self._startup:
            self._startup.close()
            self._startup = None

    def _on_world(self) -> None:
        if self._is_rank or self._is_helper:
            return
        self._is_rank = True
        os.environ.pop(VARIABLE, None)  # whatever a rank starts is no rank
        plan = self._plan
        try:
            if self._steps:
                self._steps.open(dist.get_rank(), dist.get_world_size())
                process.claim(Path(plan.folder), process.identity(), is_quiet=True)  # after a restart
            else:
                CollectiveRecorder(
                    plan.folder, prometheus=plan.prometheus, device_times=plan.device_times, _launch=plan.launch
                ).start()
                self._end_startup()
            process.at_exit(self._explain_no_steps)
            if self._profile:
                self.on_sign()
        except Exception as error:
            warn(f"Cannot record this rank: {reason(error)}. The job goes on.")

    def _explain_no_steps(self) -> None:
        if self._step_function and self._step_function.problem:
            absent["steps"] = f"--step-function {self._plan.step_function}: {self._step_function.problem}"

    def on_sign(self) -> None:
        tracker.step = 0
        self._is_helper |= torch.utils.data.get_worker_info() is not None
        if self._profile:
            self._profile.count_from(0, self._plan)
        elif not self._is_helper:
            self._profile = Profile(self._plan, listens=True).start()

    def on_iteration(self, number: int, iteration: Iteration) -> None:
        # The ranks may learn of their agreement an iteration apart, so the window starts no sooner than the fifth.
        plan = replace(self._plan, skip=4 if self._plan.watches else max(self._plan.skip, 4))
        if plan.steps == DEFAULT_STEPS:
            plan = replace(plan, steps=min(plan.steps, iteration.most_in_a_window))
        if self._profile:
            self._profile.count_from(number, plan)

    def on_step(self) -> None:
        tracker.steps_are_found = True
        self._end_startup()
        if not self._is_rank and dist.is_initialized():  # where nothing told of the group's making
            self._on_world()
        if self._profile and self._steps:
            self._record_step(self._steps, self._profile)
        elif self._profile:
            self._profile.step()

    def _record_step(self, steps: StepRecorder, profile: Profile) -> None:
        if not self._is_rank and not steps.is_open and not self._is_bystander:
            # A job of one process, or a process that calls a model before it joins its group.
            who = process.identity()
            self._is_bystander = has_group_records(Path(self._plan.folder)) and who.world_size == 1
            if not self._is_bystander:
                steps.open(who.rank, who.world_size)
        steps.step(profile, self._boundaries.unit)

    def _after_fork(self) -> None:
        self._is_helper |= self._is_rank or dist.is_initialized()
        self._profile = None
        self._boundaries.reset()


def activate() -> None:
    plan = RecordingPlan.from_environment()
    if not plan.collectives_only and not torch.profiler.kineto_available():
        raise RuntimeError("its torch was built without Kineto, the profiler that writes traces")
    Injected(plan)
