"""What differs between the versions of PyTorch that the benchmark runs on."""

from typing import Any

import torch.distributed as dist

# torch 2.13 renamed these two.
all_gather_single: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
