"""The recording functions that `rankwise` exports. They import torch only when called."""

import os
from typing import TYPE_CHECKING

from rankwise.core.extras import require
from rankwise.records.plan import DEFAULT_SKIP, DEFAULT_STEPS, RecordingPlan
from rankwise.records.run_folder import absolute

if TYPE_CHECKING:
    from rankwise.capture.profiler import Profile
    from rankwise.capture.recorder import CollectiveRecorder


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
