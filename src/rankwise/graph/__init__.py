"""Runs the independent branches of a model on several threads. It needs torch."""

from rankwise.core.extras import OLDEST_TORCH, require

require("torch", "torch", "rankwise.graph", OLDEST_TORCH)

from rankwise.graph.errors import GraphError  # noqa: E402
from rankwise.graph.executor import ParallelExecutor  # noqa: E402

__all__ = ["GraphError", "ParallelExecutor"]
