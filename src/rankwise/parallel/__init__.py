"""Sharding rules, replication and synchronised garbage collection. Importing it lets our kernels take DTensors."""

from rankwise.core.extras import OLDEST_TORCH_FOR_PARALLEL, require

require("torch", "torch", "rankwise.parallel", OLDEST_TORCH_FOR_PARALLEL)

from rankwise.parallel.clipping import clip_grad_norm_  # noqa: E402
from rankwise.parallel.errors import ParallelError  # noqa: E402
from rankwise.parallel.explain import explain_redistributions  # noqa: E402
from rankwise.parallel.garbage import synchronize_gc  # noqa: E402
from rankwise.parallel.replicate.api import apply_replicate  # noqa: E402
from rankwise.parallel.rules import kernels  # noqa: E402, F401
from rankwise.parallel.rules.algebra import Category  # noqa: E402
from rankwise.parallel.rules.checker import check_rules  # noqa: E402
from rankwise.parallel.rules.pack import register_op, sharding_rules  # noqa: E402

__all__ = [
    "Category",
    "ParallelError",
    "apply_replicate",
    "check_rules",
    "clip_grad_norm_",
    "explain_redistributions",
    "register_op",
    "sharding_rules",
    "synchronize_gc",
]
