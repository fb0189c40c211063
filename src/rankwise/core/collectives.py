"""Kinds of collective, and the groups of ranks that run them."""

import re
from collections.abc import Iterable
from enum import Enum
from functools import lru_cache

# Evenly spaced groups are ranges, so that a thousand ranks do not each carry a list of a thousand.
Members = range | tuple[int, ...]

MOST_RANKS = 1 << 20
ARROW = re.compile(r"(\d{1,7})\s*(?:->|<-)\s*(\d{1,7})")  # the two ends in PyTorch's name for a send or a recv


class Kind(str, Enum):  # noqa: UP042 (a job may run Python 3.10, which has no StrEnum)
    ALL_REDUCE = "all_reduce"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"
    BARRIER = "barrier"
    BROADCAST = "broadcast"
    REDUCE = "reduce"
    GATHER = "gather"
    SCATTER = "scatter"
    SEND = "send"
    RECV = "recv"
    UNKNOWN = "unknown"

    __str__ = str.__str__


POINT_TO_POINT = frozenset({Kind.SEND, Kind.RECV})
# No member of these can finish before every member has arrived.
SYNCHRONISING = frozenset({Kind.ALL_REDUCE, Kind.ALL_GATHER, Kind.REDUCE_SCATTER, Kind.ALL_TO_ALL, Kind.BARRIER})
# The members of these may pass buffers of different sizes.
UNEVEN = frozenset({Kind.ALL_TO_ALL, Kind.GATHER, Kind.SCATTER})

# The first match wins: "reducescatter" holds "reduce", and a SendRecv kernel may be a send, a recv or an all-to-all.
_WORDS = (
    ("sendrecv", Kind.UNKNOWN),
    ("allreducebarrier", Kind.BARRIER),  # NCCL has no barrier, so PyTorch makes one of an all-reduce
    ("reducescatter", Kind.REDUCE_SCATTER),
    ("allreduce", Kind.ALL_REDUCE),
    ("crossdevicereduce", Kind.ALL_REDUCE),
    ("allgather", Kind.ALL_GATHER),
    ("alltoall", Kind.ALL_TO_ALL),
    ("all2all", Kind.ALL_TO_ALL),
    ("dispatch", Kind.ALL_TO_ALL),
    ("combine", Kind.ALL_TO_ALL),
    ("barrier", Kind.BARRIER),
    ("broadcast", Kind.BROADCAST),
    ("reduce", Kind.REDUCE),
    ("gather", Kind.GATHER),
    ("scatter", Kind.SCATTER),
    ("send", Kind.SEND),
    ("recv", Kind.RECV),
)


@lru_cache(maxsize=4096)
def kind_of(name: str) -> Kind:
    """Name the collective behind any spelling: `_allgather_base`, `nccl:all_gather`, `ncclKernel_AllGather`."""
    letters = re.sub(r"[^a-z0-9]", "", name.lower())
    return next((kind for word, kind in _WORDS if word in letters), Kind.UNKNOWN)


def bus_factor(kind: Kind, group_size: int) -> float:
    """Bus bandwidth over algorithm bandwidth, as nccl-tests defines it."""
    share = (group_size - 1) / group_size
    if kind is Kind.ALL_REDUCE:
        return 2 * share
    if kind in (Kind.ALL_GATHER, Kind.REDUCE_SCATTER, Kind.ALL_TO_ALL, Kind.GATHER, Kind.SCATTER):
        return share
    return 1.0


def mesh_shapes(world_size: int) -> list[tuple[int, int]]:
    """The size and the stride of every kind of group that a device mesh over this many ranks can have."""
    divisors = [number for number in range(1, world_size + 1) if world_size % number == 0]
    return [(size, stride) for size in divisors[1:] for stride in divisors if world_size % (size * stride) == 0]


def members_of(ranks: Iterable[int]) -> Members:
    """The one form of a group, so that equal groups compare and hash as equal."""
    listed = tuple(ranks)
    if not listed:
        return ()
    stride = listed[1] - listed[0] if len(listed) > 1 else 1
    if stride <= 0:
        return listed
    even = range(listed[0], listed[0] + stride * len(listed), stride)
    return even if tuple(even) == listed else listed
