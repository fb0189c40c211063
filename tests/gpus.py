"""Two NCCL ranks, on two GPUs or, where `make gpu-check` has found that it works, on one."""

import os

import pytest
import torch

SHARE_VARIABLE = "RANKWISE_TEST_SHARE_GPU"

needs_two_ranks = pytest.mark.skipif(
    torch.cuda.device_count() < (1 if os.environ.get(SHARE_VARIABLE) else 2), reason="needs two GPUs"
)


def take_gpu(rank):
    """Call it before NCCL starts. NCCL refuses two ranks on one GPU, unless they claim to be on different hosts."""
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if torch.cuda.device_count() < 2:
        os.environ["NCCL_HOSTID"] = f"host{rank}"
    torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    return device
