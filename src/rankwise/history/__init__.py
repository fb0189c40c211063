"""Benchmark history: stores results, and tells real changes from noise. It needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from rankwise.core.extras import require

if TYPE_CHECKING:
    from rankwise.history.api import accept, add, check, compare, export, query
    from rankwise.history.detect.changes import change_points

__all__ = ["accept", "add", "change_points", "check", "compare", "export", "query"]


def __getattr__(name: str) -> object:
    """`change_points` works without the extra."""
    if name not in __all__:
        raise AttributeError(f"module 'rankwise.history' has no attribute {name!r}")
    if name == "change_points":
        return import_module("rankwise.history.detect.changes").change_points
    for module in ("clevercsv", "duckdb", "pyarrow", "fsspec"):
        require(module, "history", "Benchmark history")
    return getattr(import_module("rankwise.history.api"), name)
