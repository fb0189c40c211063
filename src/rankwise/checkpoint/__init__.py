"""Checkpoints in PyTorch's distributed format, with uneven shards, atomic commits and checksums."""

from rankwise.core.extras import OLDEST_TORCH, require

require("torch", "checkpoint", "rankwise.checkpoint", OLDEST_TORCH)
for _module in ("fsspec", "xxhash"):
    require(_module, "checkpoint", "rankwise.checkpoint")

from rankwise.checkpoint.errors import CheckpointError, CorruptCheckpointError, UnverifiedWarning  # noqa: E402
from rankwise.checkpoint.loading import load  # noqa: E402
from rankwise.checkpoint.per_rank import PerRank  # noqa: E402
from rankwise.checkpoint.saving import save  # noqa: E402
from rankwise.checkpoint.series import Checkpoints  # noqa: E402
from rankwise.checkpoint.shards import UnevenShard  # noqa: E402
from rankwise.checkpoint.verifying import verify  # noqa: E402

__all__ = [
    "CheckpointError",
    "Checkpoints",
    "CorruptCheckpointError",
    "PerRank",
    "UnevenShard",
    "UnverifiedWarning",
    "load",
    "save",
    "verify",
]
