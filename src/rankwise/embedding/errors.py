"""What can go wrong with a table."""

from pathlib import Path

from rankwise.core.errors import RankwiseError


class TableError(RankwiseError):
    """A table cannot be opened or used in this way."""


def damaged(path: Path, how: str) -> TableError:
    return TableError(
        f"{path} is damaged: {how}. Nothing was changed. Restore the folder from a copy, or load a checkpoint into a "
        "new one."
    )
