"""Faster collectives. They need torch, and Numba for the shared-memory path."""

from rankwise.core.extras import OLDEST_TORCH, require

require("torch", "torch", "rankwise.comms", OLDEST_TORCH)

from rankwise.comms.fused.agreement import AllReduceError  # noqa: E402
from rankwise.comms.fused.api import all_reduce  # noqa: E402
from rankwise.comms.fused.linear import RowParallelLinear  # noqa: E402
from rankwise.comms.fused.paths import all_reduce_path  # noqa: E402

__all__ = ["AllReduceError", "RowParallelLinear", "all_reduce", "all_reduce_path"]
