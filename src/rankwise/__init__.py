"""Find what slows a distributed PyTorch job, fix it, and keep it fixed."""

from importlib import import_module
from typing import TYPE_CHECKING

from rankwise.core.errors import MixedJobsError, RankwiseError
from rankwise.core.version import VERSION as __version__

if TYPE_CHECKING:
    from rankwise.allocations.api import Memory, memory
    from rankwise.analysis.ops.results import OperatorProfile
    from rankwise.analysis.results import Finding, Remedy
    from rankwise.capture.api import profile, record_collectives, watch
    from rankwise.failures.hang.api import hang
    from rankwise.failures.logs.api import logs
    from rankwise.pipeline.api import analyze, diff, ops, what_if
    from rankwise.pipeline.results import Analysis, Diff, Prediction

__all__ = [
    "Analysis",
    "Diff",
    "Finding",
    "Memory",
    "MixedJobsError",
    "OperatorProfile",
    "Prediction",
    "RankwiseError",
    "Remedy",
    "__version__",
    "analyze",
    "diff",
    "hang",
    "logs",
    "memory",
    "ops",
    "profile",
    "record_collectives",
    "watch",
    "what_if",
]
_MODULES = {
    "Finding": "analysis.results",
    "Memory": "allocations.api",
    "Remedy": "analysis.results",
    "hang": "failures.hang.api",
    "logs": "failures.logs.api",
    "memory": "allocations.api",
    "profile": "capture.api",
    "record_collectives": "capture.api",
    "watch": "capture.api",
}


def __getattr__(name: str) -> object:
    """Imports on first use, so that `rankwise --help` does not wait for NumPy."""
    if name in ("checkpoint", "comms", "embedding", "graph", "history", "kernels", "node", "parallel"):
        return import_module(f"rankwise.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'rankwise' has no attribute {name!r}")
    return getattr(import_module(f"rankwise.{_MODULES.get(name, 'pipeline.api')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
