"""What can go wrong with an executor."""

from rankwise.core.errors import RankwiseError


class GraphError(RankwiseError):
    """The module cannot be run as a graph."""
