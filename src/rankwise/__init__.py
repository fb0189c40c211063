"""Find what slows a distributed PyTorch job, fix it, and keep it fixed."""

from importlib import import_module
from typing import TYPE_CHECKING

from rankwise.core.errors import MixedJobsError, RankwiseError

if TYPE_CHECKING:
    from rankwise.analysis.ops.results import OperatorProfile
    from rankwise.analysis.results import Finding, Prediction
    from rankwise.pipeline.api import analyze, diff, ops, what_if
    from rankwise.pipeline.results import Analysis, Diff

__version__ = "0.1.0"
__all__ = [
    "Analysis",
    "Diff",
    "Finding",
    "MixedJobsError",
    "OperatorProfile",
    "Prediction",
    "RankwiseError",
    "__version__",
    "analyze",
    "diff",
    "ops",
    "what_if",
]


def __getattr__(name: str) -> object:
    """Imports on first use, so that `rankwise --help` does not wait for NumPy."""
    if name not in __all__:
        raise AttributeError(f"module 'rankwise' has no attribute {name!r}")
    module = "analysis.results" if name == "Finding" else "pipeline.api"
    return getattr(import_module(f"rankwise.{module}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
