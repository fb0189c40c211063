"""The arguments that describe a collective, from whichever event carries them."""

import math
import re
from typing import Any

import msgspec

from rankwise.core.collectives import ARROW, MOST_RANKS, POINT_TO_POINT, Kind, Members, kind_of
from rankwise.core.dtypes import dtype_of, element_bytes
from rankwise.traces.columns import CommSpec, Role
from rankwise.traces.values import parse_members, whole_number

COMM_ROLES = (Role.COMM, Role.COMM_CALL, Role.COMM_RECORD, Role.COMM_NOTE, Role.HOST_COMM)  # whose events have them

_KEYS = {
    "collective": "Collective name",
    "in_count": "In msg nelems",
    "out_count": "Out msg nelems",
    "in_splits": "In split size",
    "group_size": "Group size",
    "group": "Process Group Name",
    "ranks": "Process Group Ranks",
    "source": "Src Rank",
    "destination": "Dst Rank",
    "local": "Rank",
    "seq": "Seq",
    "dims": "Input Dims",
    "types": "Input type",
    "scalars": "Concrete Inputs",
}
# Values past these limits are taken for damage.
_COUNT_LIMIT = 2**50
_BYTES_LIMIT = 2**56
_MOST_DIMENSIONS = 64
_PEER_ARGUMENT = 2  # of `c10d::send` and `c10d::recv_`
_WHOLE_SPLITS = re.compile(r"\[\d{1,15}(?:, ?\d{1,15})*\]")
_COMMS_ID = re.compile(r"[0-9a-f]{16}")


class CommArgs(msgspec.Struct, gc=False, rename=_KEYS):
    """Each field is as the file has it, of any type. Those that begin `comms_` are rankwise's stamp."""

    collective: Any = None
    dtype: Any = None
    in_count: Any = None
    out_count: Any = None
    in_splits: Any = None
    group_size: Any = None
    group: Any = None
    ranks: Any = None
    source: Any = None
    destination: Any = None
    local: Any = None
    seq: Any = None
    dims: Any = None
    types: Any = None
    scalars: Any = None
    comms_id: Any = None
    comms_kind: Any = None
    comms_group: Any = None
    comms_size_bytes: Any = None
    comms_peer: Any = None
    comms_dtype: Any = None
    comms_reduction: Any = None


NO_COMM_ARGS = CommArgs()


def stamp_of(args: CommArgs, groups: dict[str, Members]) -> tuple[CommSpec, int] | None:
    """What rankwise's recorder wrote on the event, with the id as a number."""
    if not isinstance(args.comms_id, str) or not _COMMS_ID.fullmatch(args.comms_id):
        return None
    kind = kind_of(str(args.comms_kind))
    members = groups.get(str(args.comms_group))
    spec = CommSpec(
        kind=kind,
        size_bytes=whole_number(args.comms_size_bytes, _BYTES_LIMIT),
        rows=_rows(kind, args),
        group=str(args.comms_group),
        members=members,
        group_size=len(members) if members else None,
        peer=whole_number(args.comms_peer, MOST_RANKS) if kind in POINT_TO_POINT else None,
        stamped=True,
    )
    return spec, int(args.comms_id, 16) >> 1  # 63 bits, so that it fits a signed column


def is_no_float_sum(args: CommArgs) -> bool:
    """Whether they show that an all-reduce is something other than a sum of 16 or 32-bit floats."""
    first_type = args.types[0] if isinstance(args.types, list) and args.types else None
    dtype = dtype_of(str(args.comms_dtype or args.dtype or first_type))
    return args.comms_reduction not in (None, "sum") or dtype not in (None, "fp32", "bf16", "fp16")


def recorded_spec(kind: Kind, args: CommArgs, note: str, groups: dict[str, Members]) -> CommSpec:
    """From the arguments of `record_param_comms`, on that event or copied to the kernel."""
    group = None if args.group is None else str(args.group)
    group_size = whole_number(args.group_size, MOST_RANKS) or None
    members = groups.get(group or "") or parse_members(args.ranks, group_size)
    peer = local_rank = local_peer = None
    if kind in POINT_TO_POINT:
        local_rank, local_peer = _arrow(note)
        if local_peer is None:
            local_peer = whole_number(args.local, MOST_RANKS)
        peer = whole_number(args.destination if kind is Kind.SEND else args.source, MOST_RANKS)
        if peer is None and members and local_peer is not None and local_peer < len(members):
            peer = members[local_peer]
        if peer is not None:  # positions within the group are kept only in place of the global rank
            local_rank = local_peer = None
    return CommSpec(
        kind=kind,
        size_bytes=_recorded_bytes(kind, args),
        rows=_rows(kind, args),
        group=group,
        members=members,
        group_size=len(members) if members else group_size,
        peer=peer,
        local_peer=local_peer,
        local_rank=local_rank,
    )


def _recorded_bytes(kind: Kind, args: CommArgs) -> int | None:
    """The size of an all-to-all's input, and of the larger buffer of any other collective."""
    width = element_bytes(str(args.dtype))
    if not width or (args.in_count is None and args.out_count is None):
        return None
    in_count = whole_number(args.in_count, _COUNT_LIMIT) or 0
    out_count = whole_number(args.out_count, _COUNT_LIMIT) or 0
    return width * (in_count if kind is Kind.ALL_TO_ALL else max(in_count, out_count))


def shaped_spec(kind: Kind, note: str, *, note_args: CommArgs, call_args: CommArgs, kernel: str = "") -> CommSpec:
    """From the shapes on a `gloo:` or `nccl:` annotation and on the `c10d::` call behind it."""
    size_bytes = _tensor_bytes(note_args, 0)
    shard_bytes = group_size = None
    if kind in (Kind.ALL_GATHER, Kind.REDUCE_SCATTER):
        output_bytes, input_bytes = _tensor_bytes(call_args, 0), _tensor_bytes(call_args, 1)
        whole, shard = (output_bytes, input_bytes) if kind is Kind.ALL_GATHER else (input_bytes, output_bytes)
        if whole and shard and whole % shard == 0:
            size_bytes, group_size = whole, whole // shard
        elif kind is Kind.ALL_GATHER:  # the annotation has only the input
            size_bytes, shard_bytes = None, size_bytes
    local_rank, local_peer = _arrow(note)
    if local_peer is None and kind in POINT_TO_POINT and "any" not in note.lower():  # a recv from any rank has no peer
        local_peer = _peer_argument(call_args)
    return CommSpec(
        kind=kind,
        size_bytes=size_bytes,
        shard_bytes=shard_bytes,
        rows=_rows(kind, note_args),
        group_size=group_size,
        local_peer=local_peer,
        local_rank=local_rank,
        kernel=kernel,
    )


def _peer_argument(call_args: CommArgs) -> int | None:
    scalars = call_args.scalars
    if isinstance(scalars, list) and len(scalars) > _PEER_ARGUMENT:
        return whole_number(scalars[_PEER_ARGUMENT], MOST_RANKS)
    return None


def _rows(kind: Kind, args: CommArgs) -> int | None:
    """The rows that an all-to-all sends: the sum of its splits, unless Kineto cut them short, or from its shape."""
    if kind is not Kind.ALL_TO_ALL:
        return None
    if isinstance(args.in_splits, str) and _WHOLE_SPLITS.fullmatch(args.in_splits):
        return whole_number(sum(map(int, re.findall(r"\d+", args.in_splits))), _COUNT_LIMIT)
    shape = args.dims[0] if isinstance(args.dims, list) and args.dims else None
    return whole_number(shape[0], _COUNT_LIMIT) if isinstance(shape, list) and len(shape) > 1 else None


def _arrow(note: str) -> tuple[int | None, int | None]:
    """This rank and its peer in `nccl:send 0->1` or `nccl:recv 1<-0`. Both count within the group."""
    found = ARROW.search(note)
    return (int(found[1]), int(found[2])) if found else (None, None)


def _tensor_bytes(args: CommArgs, index: int) -> int | None:
    try:
        dims, width = args.dims[index], element_bytes(str(args.types[index]))
    except (TypeError, LookupError):
        return None
    if not width or not isinstance(dims, list) or not all(type(dim) is int and dim >= 0 for dim in dims):
        return None
    return whole_number(math.prod(dims[:_MOST_DIMENSIONS]) * width, _BYTES_LIMIT)
