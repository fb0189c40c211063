"""Fused kernels. They need torch, with Numba for the CPU and Triton for a GPU."""

from rankwise.core.extras import OLDEST_TORCH, require

require("torch", "kernels", "rankwise.kernels", OLDEST_TORCH)

from rankwise.kernels.common import KernelError  # noqa: E402
from rankwise.kernels.entropy.api import cross_entropy, linear_cross_entropy  # noqa: E402
from rankwise.kernels.grouped.api import grouped_gemm  # noqa: E402
from rankwise.kernels.modules import CrossEntropyLoss, LayerNorm, RMSNorm  # noqa: E402
from rankwise.kernels.norm.api import layer_norm, rms_norm  # noqa: E402
from rankwise.kernels.patching import PatchReport, patch  # noqa: E402

__all__ = [
    "CrossEntropyLoss",
    "KernelError",
    "LayerNorm",
    "PatchReport",
    "RMSNorm",
    "cross_entropy",
    "grouped_gemm",
    "layer_norm",
    "linear_cross_entropy",
    "patch",
    "rms_norm",
]
