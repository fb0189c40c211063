"""What can go wrong with a checkpoint."""

from rankwise.core.errors import RankwiseError


class CheckpointError(RankwiseError):
    """It is raised on every rank."""


class CorruptCheckpointError(CheckpointError):
    """A file is damaged or missing."""


class UnverifiedWarning(UserWarning):
    """The checkpoint was saved by PyTorch itself, and so has no checksums."""
