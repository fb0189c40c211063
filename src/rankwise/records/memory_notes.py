"""What a rank knows about its memory and PyTorch's files do not say. It goes into a trace's header or a snapshot."""

from enum import Enum
from typing import NamedTuple

LINE_ARGUMENT = "source_line"  # of a `[memory]` event: the job's own line that made the allocation
HOST = -1  # in place of a device's index


class Category(str, Enum):  # a job may run Python 3.10, which has no StrEnum
    """What memory is used for."""

    PARAMETERS = "parameters"  # with modules' buffers, and the copies that FSDP gathers
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer_state"
    ACTIVATIONS = "activations"  # made in a forward pass, and kept for the backward pass
    COMMUNICATION = "communication"
    TEMPORARIES = "temporaries"
    OTHER = "other"  # known tensors that are none of those, such as data, caches and leaks
    UNATTRIBUTED = "unattributed"

    __str__ = str.__str__


class HeldTensor(NamedTuple):
    """A storage that was live when the census was taken."""

    device: int
    address: int  # 0 where only the size is known
    size_bytes: int
    category: Category
    modules: str  # the classes of the modules around it, outermost first, with `/` between them
    freed_us: float | None = None  # when, for the host, whose allocator reports no such free to the profiler
