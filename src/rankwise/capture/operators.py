"""The operators through which every collective passes, and what their arguments say."""

from typing import Any, NamedTuple

from rankwise.core.collectives import Kind


class HookedOperator(NamedTuple):
    kind: Kind
    buffer: str  # the argument that gives the size
    depth: int  # how deeply its tensors are nested in lists
    is_shard: bool = False  # the whole buffer is that size times the group's
    peer: str | None = None  # the argument that names the other end, or the root
    splits: str | None = None  # the argument that is empty where the parts are even


OPERATORS = {
    "allreduce_": HookedOperator(Kind.ALL_REDUCE, "tensors", 1),
    "allreduce_coalesced_": HookedOperator(Kind.ALL_REDUCE, "tensors", 1),
    "allgather_": HookedOperator(Kind.ALL_GATHER, "output_tensors", 2),
    "_allgather_base_": HookedOperator(Kind.ALL_GATHER, "output_tensor", 0),
    "allgather_coalesced_": HookedOperator(Kind.ALL_GATHER, "output_lists", 2),
    "allgather_into_tensor_coalesced_": HookedOperator(Kind.ALL_GATHER, "outputs", 1),
    "reduce_scatter_": HookedOperator(Kind.REDUCE_SCATTER, "input_tensors", 2),
    "_reduce_scatter_base_": HookedOperator(Kind.REDUCE_SCATTER, "input_tensor", 0),
    "reduce_scatter_tensor_coalesced_": HookedOperator(Kind.REDUCE_SCATTER, "inputs", 1),
    "alltoall_": HookedOperator(Kind.ALL_TO_ALL, "input_tensors", 1),
    "alltoall_base_": HookedOperator(Kind.ALL_TO_ALL, "input", 0, splits="input_split_sizes"),
    "broadcast_": HookedOperator(Kind.BROADCAST, "tensors", 1, peer="root_rank"),
    "reduce_": HookedOperator(Kind.REDUCE, "tensors", 1, peer="root_rank"),
    "gather_": HookedOperator(Kind.GATHER, "input_tensors", 1, is_shard=True, peer="root_rank"),
    "gather_into_tensor_": HookedOperator(Kind.GATHER, "input_tensor", 0, is_shard=True, peer="root_rank"),  # from 2.14
    "scatter_": HookedOperator(Kind.SCATTER, "output_tensors", 1, is_shard=True, peer="root_rank"),
    "send": HookedOperator(Kind.SEND, "tensors", 1, peer="dst"),
    "recv_": HookedOperator(Kind.RECV, "tensors", 1, peer="src"),
    "recv_any_source_": HookedOperator(Kind.RECV, "tensors", 1),
    "barrier": HookedOperator(Kind.BARRIER, "tensor", 0),
    "monitored_barrier_": HookedOperator(Kind.BARRIER, "tensor", 0),
}
WITHOUT_FUTURE = frozenset({Kind.SEND, Kind.RECV, Kind.REDUCE_SCATTER})  # on gloo
NOT_COLLECTIVES = frozenset({"check_for_nan"})


def flattened(buffer: Any, depth: int) -> list[Any]:
    return [buffer] if depth == 0 else buffer if depth == 1 else [tensor for inner in buffer for tensor in inner]
