"""When each of a rank's steps begins and ends. This is the one measure of a step.

A step ends when the host has left it and the device has finished all that it launched. It begins when the step before
it ended. So a host that runs ahead changes nothing, and the steps add up to the recording.

The first step of a run has no step before it. It begins with its annotation, unless the device was then still busy with
earlier work, recorded or not. In that case it begins when the device turns to it.
"""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.graph import Nodes
from rankwise.analysis.rank.steps import Steps
from rankwise.analysis.rank.work import Work
from rankwise.core.arrays import Ints, groups, max_by, sum_by, time_within, union

# Launched work starts within this on an idle device. If it takes longer, the device has other work.
_LONGEST_LATENCY_NS = 200_000


class StepTimes(NamedTuple):
    begin: Ints
    end: Ints

    @property
    def length(self) -> Ints:
        return self.end - self.begin


def time_steps(steps: Steps, work: Work, nodes: Nodes) -> StepTimes:
    inside = nodes.step >= 0
    end = max_by(nodes.step[inside], nodes.end[inside], len(steps))
    # A trace of the device alone has no nodes for the host, so its annotations close the run and its empty steps.
    closes_run = np.append(steps.opens_run[1:], True)
    end = np.where(closes_run | (end < steps.start), np.maximum(end, steps.end), end)
    begin = steps.start.copy()
    device = np.flatnonzero(work.on_device)
    for step, positions in groups(work.step[device]):
        if step >= 0 and steps.opens_run[step]:
            begin[step] = _when_the_device_is_free(work, device[positions], step, int(steps.start[step]))
    end = np.maximum.accumulate(np.maximum(end, begin))
    previous_end = np.roll(end, 1)
    return StepTimes(begin=np.where(steps.opens_run, begin, previous_end), end=end)


def _when_the_device_is_free(work: Work, operations: Ints, step: int, start: int) -> int:
    """When the device turns to a step, whose device work is `operations` and whose annotation begins at `start`."""
    # The busiest stream tells, since a side stream need not queue behind anything.
    compute_ns = np.where(work.is_comm[operations], 0, (work.end - work.start)[operations])
    busiest = sum_by(work.stream[operations], compute_ns, 0).argmax()
    first = operations[np.argmax(work.stream[operations] == busiest)]
    began, launched = int(work.start[first]), int(work.launch_end[first])

    # It may also have waited for the step's own work, such as a recv or the first all-gather.
    step_busy = union(work.start[operations], work.end[operations])
    step_busy_ns = int(time_within(*step_busy, np.array([start]), np.array([began]))[0])
    if work.launched[first] and began - launched - step_busy_ns > _LONGEST_LATENCY_NS:
        return max(began - step_busy_ns, start)
    earlier = work.on_device & (work.step < step) & (work.end <= began) & (work.stream == busiest)
    return int(work.end[earlier].max(initial=start))
