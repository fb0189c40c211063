"""A trace as columns, in terms that hold for every era and vendor."""

from dataclasses import dataclass, field
from enum import IntEnum, StrEnum

import numpy as np

from rankwise.core.arrays import Ints, Mask
from rankwise.core.collectives import Kind, Members
from rankwise.traces.header import Header
from rankwise.traces.inputs import Inputs
from rankwise.traces.memory import PeakMemory

Lane = tuple[int | str, int | str]  # process and thread, or device and stream


class Role(IntEnum):
    """What an event is, whatever its profiler called it."""

    IGNORED = 0
    STEP = 1
    OPERATOR = 2  # does work itself, like aten::mm
    WRAPPER = 3  # an autograd node or compiled region, which calls operators
    ANNOTATION = 4
    PYTHON = 5
    COMM_CALL = 6  # c10d::allreduce_
    COMM_RECORD = 7  # record_param_comms
    COMM_NOTE = 8  # nccl:all_reduce, around the launch
    HOST_COMM = 9  # gloo:all_reduce, which is the transfer itself
    RUNTIME = 10  # a driver call that starts no work
    SYNC = 11
    LAUNCH = 12
    COPY_CALL = 13
    OTHER_LAUNCH = 14  # may or may not leave a device event
    COMPUTE = 15  # a kernel
    MEMORY = 16  # a copy or fill on the device
    COMM = 17  # a collective's kernel


DEVICE_ROLES = (Role.COMPUTE, Role.MEMORY, Role.COMM)
LAUNCH_ROLES = (Role.LAUNCH, Role.COPY_CALL, Role.OTHER_LAUNCH)
_ACTIVITY_ROLES = (Role.STEP, Role.OPERATOR, Role.WRAPPER, Role.ANNOTATION, Role.PYTHON, Role.RUNTIME, Role.SYNC)


class Activity(StrEnum):
    """Host work that is a cause in itself, whatever operators run inside it."""

    DATA_LOADING = "data_loading"
    GC = "gc"
    CHECKPOINT = "checkpoint"
    COMPILE = "compile"
    ALLOCATOR = "allocator"  # the driver's calls that get and free memory


@dataclass(frozen=True)
class Events:
    """Spans sorted by start, longest first. Times are nanoseconds after the first one began."""

    start: Ints
    end: Ints
    role: Ints
    name: Ints  # index into `names`
    lane: Ints  # index into `lanes`
    launch: Ints  # for device work, the row of the call that launched it, or -1
    correlation: Ints  # rises in launch order; -1 where there is none
    inputs: Ints  # index into the trace's `inputs`; 0 where there are none, or they were not read
    sequence: Ints  # the number that ties a backward node to its forward operator, or -1
    names: list[str]
    lanes: list[Lane]

    def has_role(self, *roles: Role) -> Mask:
        found = np.zeros(len(self.role), bool)
        for role in roles:  # on single bytes, even ten comparisons are quicker than one look-up in a table
            found |= self.role == role.value
        return found

    def rows(self, *roles: Role) -> Ints:
        return np.flatnonzero(self.has_role(*roles))


@dataclass(frozen=True)
class CommSpec:
    """What is known about one rank's part in a collective, apart from when it ran."""

    kind: Kind
    size_bytes: int | None = None  # the whole buffer: the output of an all-gather, else the input
    shard_bytes: int | None = None  # an all-gather's input, where the group's size is needed to get the whole
    rows: int | None = None  # the first dimension of an all-to-all's input, which counts tokens
    group: str | None = None
    members: Members | None = None
    group_size: int | None = None
    peer: int | None = None
    local_peer: int | None = None  # the peer's position in a group that the trace does not name
    local_rank: int | None = None
    kernel: str = ""  # tells collectives apart where nothing else does
    stamped: bool = False  # by rankwise, so that `seq` is its `comms_id`


@dataclass(frozen=True)
class TraceParts:
    """This rank's parts in collectives. The sends and recvs of one batch share a row."""

    row: Ints
    last_row: Ints  # where a collective is several kernels in a row, the last of them; otherwise the same as `row`
    call: Ints  # the row of the host call that started it, or -1
    spec: Ints  # index into `specs`
    seq: Ints  # -1 where the trace has none
    channel: Ints  # the stream or thread pool, which as a rule serves one group; numbered in order of creation
    specs: list[CommSpec]
    absorbed: Ints  # rows that belong to another row's part: its later kernels, and copies of its batch
    lost_calls: Ints  # rows of calls whose collective is not in the trace
    other_reductions: Ints  # the calls of all-reduces that are known to be of another operation or dtype

    @property
    def is_recv(self) -> Mask:
        return np.array([spec.kind is Kind.RECV for spec in self.specs], bool)[self.spec]


@dataclass(frozen=True)
class Damage:
    """What was wrong with a file."""

    repairs: dict[str, int]  # how many events were repaired, by what was wrong with them
    event_count: int  # all that were read, sound or not
    lost_passages: int = 0  # stretches that were beyond repair, each of one event or more
    bad_times: int = 0  # events that were left out for an impossible time
    stopped: str | None = None  # why the file could not be read to its end
    whole_until_ns: int | None = None  # in such a file, the time up to which nothing is known to be missing
    doubled: bool = False  # a second trace follows in the same file


@dataclass(frozen=True)
class Trace:
    """One rank's recording: all that a reader hands to the analysis."""

    header: Header
    origin_ns: int  # the file's own timestamp at time 0, without the header's base
    events: Events
    inputs: list[Inputs]
    parts: TraceParts
    activities: list[Activity | None]  # by name
    step_numbers: dict[int, int]  # by name, for `ProfilerStep` annotations
    damage: Damage
    peak_memory: PeakMemory | None
    # By the row of a launch, the kernel that it names. Only ROCm gives one, and it is read only to match captures.
    launched_kernels: dict[int, str] = field(default_factory=dict)

    def during(self, activity: Activity) -> Mask:
        """By event: whether it is the host's time in that activity."""
        named = np.array([name_activity is activity for name_activity in self.activities], bool)
        return named.take(self.events.name) & self.events.has_role(*_ACTIVITY_ROLES)
