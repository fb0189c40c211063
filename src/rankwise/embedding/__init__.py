"""Embeddings on disk, keyed by any 64-bit id."""

from rankwise.core.extras import require

for _module in ("torch", "numba", "fsspec", "xxhash"):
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
