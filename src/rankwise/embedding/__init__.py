"""Embeddings on disk, keyed by any 64-bit id."""

from rankwise.core.extras import OLDEST_TORCH, require

require("torch", "embedding", "rankwise.embedding", OLDEST_TORCH)
for _module in ("numba", "fsspec", "xxhash"):
    require(_module, "embedding", "rankwise.embedding")

from rankwise.embedding.errors import TableError  # noqa: E402
from rankwise.embedding.modules import KVEmbedding, KVEmbeddingBag  # noqa: E402
from rankwise.embedding.optimizers import RowWiseAdagrad, SparseSGD  # noqa: E402
from rankwise.embedding.table import Snapshot, Table  # noqa: E402
from rankwise.embedding.tensor import KVTensor  # noqa: E402

__all__ = [
    "KVEmbedding",
    "KVEmbeddingBag",
    "KVTensor",
    "RowWiseAdagrad",
    "Snapshot",
    "SparseSGD",
    "Table",
    "TableError",
]
