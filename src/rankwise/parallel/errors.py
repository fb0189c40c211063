"""The error of this package."""

from rankwise.core.errors import RankwiseError


class ParallelError(RankwiseError, ValueError):
    """An operator, a mesh or a model does not fit."""
