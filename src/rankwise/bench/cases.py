"""From a user's choices, or a recorded job, to the cases of a benchmark."""

import re
from typing import NamedTuple

from rankwise.bench.plan import DTYPES, OPERATIONS, Case
from rankwise.core.collectives import POINT_TO_POINT, Kind
from rankwise.core.dtypes import dtype_of
from rankwise.core.errors import RankwiseError
from rankwise.core.text import count

MOST_BYTES = 64 << 30
MOST_REPLAYED = 200
_SIZE = re.compile(r"(\d{1,12}(?:\.\d{1,6})?) ?(?:([kmg])i?)?b?", re.IGNORECASE)


class RecordedTransfer(NamedTuple):
    """The collectives of one kind, group and size in a recorded job."""

    kind: str
    members: tuple[int, ...] | None
    size_bytes: int | None
    calls: int
    transfer_us: float


def parse_sizes(text: str, factor: int) -> list[int]:
    """`1K:64M` is a sweep, and `4K,1M` a list. K, M and G are powers of 1,024, as in nccl-tests."""
    if factor < 2:
        raise RankwiseError(f"--factor must be 2 or more, not {factor}.")
    sizes = set()
    for item in text.split(","):
        found = [_SIZE.fullmatch(each.strip()) for each in re.split(r":|-|\.\.", item)]
        ends = [int(float(each[1]) * 1024 ** " kmg".index((each[2] or " ").lower())) for each in found if each]
        if len(ends) != len(found) or len(ends) > 2 or not 0 < ends[0] <= ends[-1] <= MOST_BYTES:
            raise RankwiseError(
                f"--sizes takes a sweep such as 1K:64M or a list such as 4K,1M, up to 64G, not {text!r}."
            )
        sizes |= {size for power in range(40) if (size := ends[0] * factor**power) < ends[-1]} | {ends[-1]}
    return sorted(sizes)


def parse_operations(text: str) -> list[str]:
    known = {name.replace("_", ""): name for name in OPERATIONS} | {
        "alltoallv": "all_to_all_uneven",
        "fused": "fused_all_reduce",
    }
    words = [re.sub("[^a-z]", "", each.lower()) for each in text.split(",")]
    if words == ["all"]:
        return list(OPERATIONS)
    if not known.keys() >= set(words):
        raise RankwiseError(f"--ops takes all, or some of {', '.join(OPERATIONS)}, not {text!r}.")
    return list(dict.fromkeys(known[each] for each in words))


def parse_dtypes(text: str) -> list[str]:
    names = [name if (name := each.strip().lower()) in DTYPES else dtype_of(name) or "" for each in text.split(",")]
    if not DTYPES.keys() >= set(names):
        raise RankwiseError(f"--dtypes takes some of {', '.join(DTYPES)}, not {text!r}.")
    return list(dict.fromkeys(names))


def swept(
    operations: list[str], dtypes: list[str], sizes: list[int], world_size: int, group_size: int | None, stride: int
) -> tuple[Case, ...]:
    size = world_size if group_size is None else group_size
    if size < 2 or stride < 1 or world_size % (size * stride):
        raise RankwiseError(
            f"{count(world_size, 'rank')} cannot be split into groups of {size} with a stride of {stride}. "
            "A group needs two ranks or more, and its size times the stride must divide the ranks."
        )
    firsts = [block + offset for block in range(0, world_size, size * stride) for offset in range(stride)]
    groups = tuple(tuple(range(first, first + size * stride, stride)) for first in firsts)
    cases = [
        Case(name, dtype, each, groups)
        for name in operations
        if name != "barrier"
        for dtype in dtypes
        for each in sizes
    ]
    return (*cases, *[Case("barrier", dtypes[0], 0, groups)] * ("barrier" in operations))


def replayed(
    transfers: list[RecordedTransfer], recorded_size: int, dtype: str, world_size: int
) -> tuple[tuple[Case, ...], list[str]]:
    """Each kind, group and size that the job ran, by the time that it took there."""
    if world_size != recorded_size:
        raise RankwiseError(
            f"The recorded job had {count(recorded_size, 'rank')}, not {world_size}. Replay it on as many."
        )
    cases: list[Case] = []
    left_out = 0
    for row in transfers:
        members = row.members
        operation = "send" if Kind(row.kind) in POINT_TO_POINT else row.kind
        sized = row.size_bytes is not None and row.size_bytes <= MOST_BYTES
        if (
            operation in OPERATIONS
            and members
            and len(members) > 1
            and (sized or operation == "barrier")
            and len(cases) < MOST_REPLAYED
        ):
            cases.append(
                Case(operation, dtype, row.size_bytes or 0, (tuple(sorted(members)),), row.calls, row.transfer_us)
            )
        else:
            left_out += row.calls
    if not cases:
        raise RankwiseError(
            "The recording has no collective of a known kind, group and size. Record with rankwise record."
        )
    return tuple(cases), [
        f"{count(left_out, 'collective')} of unknown kind, group or size, or among the rarest, were left out."
    ] * bool(left_out)
