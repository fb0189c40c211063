"""What a stretch of time was spent on."""

from enum import IntEnum

from rankwise.traces.columns import Activity


class Cost(IntEnum):
    COMPUTE = 0  # kernels; on a CPU-only job, operators
    MEMORY = 1
    HOST = 2  # operators that only launch kernels, Python, and whatever the profiler did not see
    DATA_LOADING = 3
    GC = 4
    CHECKPOINT = 5
    COMPILE = 6
    LATENCY = 7  # from a launch to its kernel, and between kernels
    UNKNOWN = 8  # launched work waiting behind something that was not recorded
    COMMUNICATION = 9
    WAIT = 10  # never an input to the replay


COST_OF_ACTIVITY = {
    Activity.DATA_LOADING: Cost.DATA_LOADING,
    Activity.GC: Cost.GC,
    Activity.CHECKPOINT: Cost.CHECKPOINT,
    Activity.COMPILE: Cost.COMPILE,
}

Label = tuple[Cost, str, bool]  # its cost, its name, and whether that is the name of an event

UNTRACED: Label = (Cost.HOST, "time outside any operator", False)
IDLE_DEVICE: Label = (Cost.HOST, "an idle device", False)
UNRECORDED: Label = (Cost.UNKNOWN, "waiting behind work that was not recorded", False)


class Labels(dict[Label, int]):
    """Numbers labels as they are met."""

    def __missing__(self, label: Label) -> int:
        self[label] = len(self)
        return len(self) - 1
