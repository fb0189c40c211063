"""A rank's parts of a tensor, whatever form the tensor has."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.checkpoint import internals
from rankwise.checkpoint.boxes import Box
from rankwise.checkpoint.errors import CheckpointError
from rankwise.checkpoint.ranks import Ranks
from rankwise.checkpoint.reader import Reader


@dataclass(frozen=True, eq=False)
class UnevenShard:
    """This rank's part of a tensor of `global_shape`: `local`, which starts at `offsets` and may be empty."""

    local: Tensor
    offsets: Sequence[int]
    global_shape: Sequence[int]

    def __post_init__(self) -> None:
        try:
            for name in ("offsets", "global_shape"):
                object.__setattr__(self, name, tuple(map(operator.index, getattr(self, name))))
            sizes = tuple(self.local.shape)
        except (TypeError, AttributeError):
            raise CheckpointError("UnevenShard takes a tensor, and an offset and a size for each dimension.") from None
        if not len(sizes) == len(self.offsets) == len(self.global_shape):
            raise CheckpointError(
                f"A shard of shape {sizes} needs {len(sizes)} offsets and sizes, not {self.offsets} and "
                f"{self.global_shape}."
            )

    @classmethod
    def from_local(cls, local: Tensor, dim: int = 0, group: dist.ProcessGroup | None = None) -> "UnevenShard":
        """The ranks' tensors, joined along `dim` in the order of the ranks. Every rank of the group calls it."""
        ranks = Ranks(group)

        def place(shapes: list[tuple[int, ...]]) -> list[tuple[list[int], list[int]]]:
            axis, starts = dim % len(shapes[0]), [0]
            for rank, shape in enumerate(shapes):
                others = [(len(each), each[:axis], each[axis + 1 :]) for each in (shape, shapes[0])]
                if others[0] != others[1]:
                    raise CheckpointError(
                        f"Rank {rank}'s {shape} cannot be joined to rank 0's {shapes[0]} along dimension {dim}."
                    )
                starts.append(starts[-1] + shape[axis])
            whole = [starts[-1] if at == axis else size for at, size in enumerate(shapes[0])]
            return [([start * (at == axis) for at in range(len(whole))], whole) for start in starts[:-1]]

        def shape() -> tuple[int, ...]:
            if not -local.dim() <= dim < local.dim():
                raise CheckpointError(f"A tensor of shape {tuple(local.shape)} has no dimension {dim}.")
            return tuple(local.shape)

        return cls(local, *ranks.each(shape, place))


class StreamedRows(NamedTuple):
    """Rows that are read when their turn comes. The shards' rows follow one another in the saved tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[int, int], Tensor]
    shard: tuple[int, int] = (0, 1)  # which of how many
    fingerprint: Callable[[], bytes] | None = None  # for copies that are equal although their rows' order is not


class Streamed(ABC):
    """State that is too large for memory, and so saves and restores itself a chunk at a time."""

    @abstractmethod
    def frozen(self) -> tuple[dict[str, Any] | StreamedRows, Callable[[], None]]:
        """Its state at this moment, and a function to call when that is no longer needed."""

    @abstractmethod
    def check(self, reader: Reader, name: str) -> None:
        """Raises if what was saved under that name does not fit."""

    @abstractmethod
    def restore(self, reader: Reader, name: str) -> None: ...


class LocalShards(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    local: list[tuple[Box, Tensor]]


def parts_of(name: str, value: Any) -> LocalShards | None:
    """None for a value that is not a tensor."""
    if isinstance(value, UnevenShard):
        found = LocalShards(
            value.local.dtype,
            tuple(value.global_shape),
            [(Box(tuple(value.offsets), tuple(value.local.shape)), value.local)],
        )
    elif internals.is_sharded_tensor(value):
        shards = [
            (Box(tuple(each.metadata.shard_offsets), tuple(each.tensor.shape)), each.tensor)
            for each in value.local_shards()
        ]
        found = LocalShards(value.dtype, tuple(value.size()), shards)
    elif not isinstance(value, Tensor):
        return None
    elif torch.nn.parameter.is_lazy(value):
        raise CheckpointError(f"{name} belongs to a lazy module, and has no shape yet. Call the module once first.")
    elif hasattr(value, "__create_chunk_list__"):
        found = LocalShards(value.dtype, tuple(value.shape), _declared(name, value))
    else:
        found = LocalShards(value.dtype, tuple(value.shape), [(Box.whole(value.shape), value)])
    for box, tensor in found.local:
        if tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized:
            raise CheckpointError(
                f"{name} is on the meta device, sparse or quantised. Give a dense tensor with memory."
            )
        if box.elements and (box.overlap(Box.whole(found.shape)) != box or box.sizes != tensor.shape):
            raise CheckpointError(
                f"This rank's {name}{box}, of shape {tuple(tensor.shape)}, does not fit its place in "
                f"{found.shape}. For uneven parts, use UnevenShard."
            )
    return found._replace(local=[(box, tensor.detach()) for box, tensor in found.local if box.elements])


def _declared(name: str, value: Any) -> list[tuple[Box, Tensor]]:
    """By the protocol of torch.distributed.checkpoint, which DTensor follows."""
    from torch.distributed.checkpoint.metadata import MetadataIndex

    if hasattr(value, "placements"):
        if any(each.is_partial() for each in value.placements):
            raise CheckpointError(f"{name} is a partial value. Redistribute it first.")
        if value.device_mesh.get_coordinate() is None:
            return []
    found = []
    for at, chunk in enumerate(value.__create_chunk_list__()):
        tensor = value.__get_tensor_shard__(MetadataIndex(name, chunk.offsets, at))
        box = Box(tuple(chunk.offsets), tuple(chunk.sizes))
        found.append((box if box.elements else Box(box.offsets, tuple(tensor.shape)), tensor))
    return found
