"""The private PyTorch APIs that checkpoints use. Each is imported only when it is needed, as that is slow."""

import sys
from typing import Any


def storage_info(path: str, offset: int, length: int) -> Any:
    """What torch.distributed.checkpoint keeps in its metadata to say where a chunk lies."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(path, offset, length)


def is_sharded_tensor(value: object) -> bool:
    """The older kind that FSDP1 saves. There can be none unless its module has been imported."""
    module = sys.modules.get("torch.distributed._shard.sharded_tensor")
    return module is not None and isinstance(value, module.ShardedTensor)
