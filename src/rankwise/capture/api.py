"""The recording functions that `rankwise` exports. They import torch only when called."""

import os
from typing import TYPE_CHECKING

from rankwise.core.extras import require
from rankwise.records.plan import DEFAULT_PROFILE_BUDGET, DEFAULT_SKIP, DEFAULT_STEPS, RecordingPlan, WatchSettings
from rankwise.records.run_folder import absolute

if TYPE_CHECKING:
    from rankwise.capture.profiler import Profile
    from rankwise.capture.recorder import CollectiveRecorder
    from rankwise.capture.watch import Watch


def profile(
    folder: str | os.PathLike[str],
    *,
    skip: int = DEFAULT_SKIP,
    steps: int = DEFAULT_STEPS,
    every: int | None = None,
    on_request: bool = False,
    shapes: bool = False,
    stacks: bool = False,
    memory: bool = False,
    threads: bool = False,
) -> "Profile":
    """Profile `steps` steps after the first `skip`: `with rankwise.profile(folder) as p: ... p.step()`.

    Enter the block on every rank at the same place in the program, with no message in flight. A window starts again
    `every` so many steps, or with `on_request` whenever `rankwise request` asks. `shapes`, `stacks` and `memory` add
    detail, and `threads` the work of the job's helper threads.
    """
    plan = RecordingPlan(absolute(folder), skip, steps, every, on_request, shapes, stacks, memory, threads)
    require("torch", "torch", "Recording")
    from rankwise.capture.profiler import Profile

    return Profile(plan)


def watch(
    folder: str | os.PathLike[str],
    *,
    on_alert: str | None = None,
    profile_budget: float = DEFAULT_PROFILE_BUDGET,
    stall_timeout_s: float | None = None,
    prometheus: str | os.PathLike[str] | None = None,
) -> "Watch":
    """Catch and diagnose slowdowns while the job runs: `with rankwise.watch(folder) as w: ... w.step()`.

    Enter the block on every rank at the same place in the program, with a folder that all hosts share. Rank 0 starts
    the watcher, which writes `alerts.jsonl` there and gives each alert to the shell command `on_alert`. Profiles may
    cost `profile_budget` of the run. Metrics go to the folder `prometheus`.
    """
    metrics = None if prometheus is None else absolute(prometheus)
    settings = WatchSettings(absolute(folder), on_alert, profile_budget, stall_timeout_s, metrics)
    require("torch", "torch", "Watching")
    from rankwise.capture.watch import Watch

    return Watch(settings)


def record_collectives(
    folder: str | os.PathLike[str] | None = None,
    *,
    prometheus: str | os.PathLike[str] | None = None,
    device_times: bool = False,
) -> "CollectiveRecorder":
    """Time every collective, with no profiler: `with rankwise.record_collectives(folder) as recorder: ...`.

    Enter the block on every rank at the same place in the program. The records go to `folder`, if one is given, for
    `analyze` and `hang`. `recorder.statistics()` gives live figures, which also go to the folder `prometheus`.
    Collectives on a GPU are only counted, unless `device_times` switches on the timing events, which can slow a job.
    """
    require("torch", "torch", "Recording")
    from rankwise.capture.recorder import CollectiveRecorder

    return CollectiveRecorder(folder, prometheus=prometheus, device_times=device_times)
