"""What a collective benchmark is to run."""

from dataclasses import dataclass
from typing import NamedTuple

from rankwise.core.collectives import Kind

# Each with the kind whose bus bandwidth it has.
OPERATIONS = {
    "all_reduce": Kind.ALL_REDUCE,
    "all_gather": Kind.ALL_GATHER,
    "reduce_scatter": Kind.REDUCE_SCATTER,
    "all_to_all": Kind.ALL_TO_ALL,
    "all_to_all_uneven": Kind.ALL_TO_ALL,
    "broadcast": Kind.BROADCAST,
    "reduce": Kind.REDUCE,
    "gather": Kind.GATHER,
    "scatter": Kind.SCATTER,
    "send": Kind.SEND,
    "send_recv": Kind.SEND,
    "barrier": Kind.BARRIER,
    "fused_all_reduce": Kind.ALL_REDUCE,
}
DTYPES = {
    "fp64": "float64",
    "fp32": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "int64": "int64",
    "int32": "int32",
    "int8": "int8",
}


class Case(NamedTuple):
    operation: str
    dtype: str
    size_bytes: int
    groups: tuple[tuple[int, ...], ...]  # they run it at the same time
    job_count: int | None = None
    job_transfer_us: float | None = None


@dataclass(frozen=True)
class BenchPlan:
    world_size: int
    backend: str | None  # by default the accelerator's, or gloo
    cases: tuple[Case, ...]
    iterations: int
    warmup: int
    graph: bool
    pairwise_bytes: int | None
    timeout_s: float
