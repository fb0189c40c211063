"""The fused paths on GPUs, and every private PyTorch API that they use. None has run on a GPU.

So a group uses one only after it has given the right answer on every rank.
"""

import ctypes
import re
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rankwise.comms import internals
from rankwise.comms.fused.agreement import from_all

# Beyond this the backend's own algorithms are expected to do as well.
_SYMMETRIC_ELEMENTS = 1 << 20
_NCCL_FLOAT32, _NCCL_SUM = 7, 0

Reduce = Callable[[torch.Tensor, torch.Tensor | None], None]


class DevicePath(NamedTuple):
    name: str
    reduce: Reduce
    most_elements: int


class Candidate(NamedTuple):
    name: str
    offered: Callable[[Any, torch.device], bool]  # asks this rank alone
    build: Callable[[Any, torch.device], Reduce]  # a collective
    most_elements: int


def choose(group: Any, device: torch.device, candidates: tuple[Candidate, ...]) -> DevicePath | None:
    """A collective."""
    one_host = len(set(from_all(socket.gethostname(), group))) == 1
    for each in candidates if one_host else ():
        if all(from_all(_attempt(each.offered, group, device), group)):
            reduce = _attempt(each.build, group, device)
            if all(from_all(bool(reduce), group)) and all(from_all(_attempt(_is_right, reduce, group, device), group)):
                return DevicePath(each.name, reduce, each.most_elements)
    return None


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (RuntimeError, AttributeError, OSError, ImportError):
        return False


def _is_right(reduce: Reduce, group: Any, device: torch.device) -> bool:
    ranks, steps = group.size(), torch.arange(3 * 67, dtype=torch.float32, device=device).view(3, 67)
    reduce(values := steps + group.rank(), steps[0])
    return torch.equal(values, steps * ranks + ranks * (ranks - 1) // 2 + steps[0])


def _rccl_function() -> Any:
    """From the copy of RCCL that PyTorch has loaded, which owns the communicator."""
    found = re.search(r"/\S*/librccl\.so[.\d]*", Path("/proc/self/maps").read_text())
    function = ctypes.CDLL(found[0]).ncclAllReduceWithBias if found else None
    if function:
        address, number = ctypes.c_void_p, ctypes.c_int
        function.argtypes = (address, address, ctypes.c_size_t, number, number, address, address, address)
    return function


def build_rccl(function: Any, communicator: int, stream: Callable[[], int]) -> Reduce:
    def reduce(tensor: torch.Tensor, bias: torch.Tensor | None) -> None:
        wide = tensor.float().resolve_neg().contiguous()
        added = torch.zeros_like(wide) if bias is None else bias.float().resolve_neg().expand_as(wide).contiguous()
        buffers = (wide.data_ptr(), wide.data_ptr(), wide.numel())
        if status := function(*buffers, _NCCL_FLOAT32, _NCCL_SUM, communicator, stream(), added.data_ptr()):
            raise RuntimeError(f"RCCL's ncclAllReduceWithBias failed with status {status}. Set NCCL_DEBUG=WARN.")
        if wide is not tensor:
            tensor.copy_(wide)

    return reduce


def _rccl(group: Any, device: torch.device) -> Reduce:
    torch.distributed.all_reduce(torch.zeros(1, device=device), group=group)  # makes the communicator
    communicator = internals.communicator_address(group, device)
    return build_rccl(_rccl_function(), communicator, lambda: torch.cuda.current_stream(device).cuda_stream)


def build_symmetric(buffer: torch.Tensor, two_shot: Callable[[torch.Tensor], Any], rank: int, ranks: int) -> Reduce:
    """The bias goes in as the first rank stages its tensor. In two shots each element is summed once, for all."""

    def reduce(tensor: torch.Tensor, bias: torch.Tensor | None) -> None:
        count, unit = tensor.numel(), 4 * ranks  # each rank's part is a whole number of 16-byte loads
        staged = buffer[:count].view(tensor.shape).copy_(tensor)
        if bias is not None and rank == 0:
            staged.add_(bias)
        two_shot(buffer[: (count + unit - 1) // unit * unit])
        tensor.copy_(staged)

    return reduce


def _has_peer_access(group: Any, device: torch.device) -> bool:
    others = [index for index in range(torch.cuda.device_count()) if index != device.index]
    reachable = all(torch.cuda.can_device_access_peer(device, index) for index in others)
    return group.size() in (2, 4, 8) and len(others) + 1 >= group.size() and reachable


def _symmetric(group: Any, device: torch.device) -> Reduce:
    symmetric = internals.symmetric_memory()
    with torch.inference_mode(False):
        buffer = symmetric.empty(_SYMMETRIC_ELEMENTS, dtype=torch.float32, device=device).zero_()
    symmetric.rendezvous(buffer, name := group.group_name)
    operator = torch.ops.symm_mem.two_shot_all_reduce_
    return build_symmetric(buffer, lambda part: operator(part, "sum", name), group.rank(), group.size())


CANDIDATES = (
    Candidate("rccl_with_bias", lambda *_: bool(torch.version.hip and _rccl_function()), _rccl, 2**62),
    Candidate("symmetric_memory", _has_peer_access, _symmetric, _SYMMETRIC_ELEMENTS),
)
