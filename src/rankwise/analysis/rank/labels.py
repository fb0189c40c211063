"""What a stretch of time was spent on."""

from enum import IntEnum
from typing import NamedTuple

from rankwise.traces.columns import Activity


class Cost(IntEnum):
    COMPUTE = 0  # kernels; on a CPU-only job, operators
    MEMORY = 1
    HOST = 2  # operators that only launch kernels, Python, and whatever the profiler did not see
    DATA_LOADING = 3
    GC = 4
    CHECKPOINT = 5
    COMPILE = 6
    ALLOCATOR = 7
    LATENCY = 8  # from a launch to its kernel, and between kernels
    UNKNOWN = 9  # launched work waiting behind something that was not recorded
    COMMUNICATION = 10
    WAIT = 11  # never an input to the replay


# Where activities nest, the later one here owns the time: a collection inside the loader is a collection.
COST_OF_ACTIVITY = {
    Activity.ALLOCATOR: Cost.ALLOCATOR,
    Activity.DATA_LOADING: Cost.DATA_LOADING,
    Activity.CHECKPOINT: Cost.CHECKPOINT,
    Activity.COMPILE: Cost.COMPILE,
    Activity.GC: Cost.GC,
}
ACTIVITY_COSTS = tuple(COST_OF_ACTIVITY.values())
WORK_COSTS = (Cost.COMPUTE, Cost.MEMORY)


class Label(NamedTuple):
    cost: Cost
    name: str
    is_event: bool = False  # the name is an event's, and not our own description
    is_pause: bool = False  # one long stretch in which the trace shows no work
    is_wait: bool = False  # a pause that the stacks show to be in a call such as `wait` or `barrier`


UNTRACED = Label(Cost.HOST, "time outside any operator")
IDLE_DEVICE = Label(Cost.HOST, "an idle device")
DEVICE_PAUSE = Label(Cost.HOST, "a long pause on the device", is_pause=True)
KERNEL_GAPS = Label(Cost.LATENCY, "gaps between kernels")
UNRECORDED = Label(Cost.UNKNOWN, "waiting behind work that was not recorded", is_pause=True)


class Labels(dict[Label, int]):
    """Numbers labels as they are met."""

    def __missing__(self, label: Label) -> int:
        self[label] = len(self)
        return len(self) - 1
