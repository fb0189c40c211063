"""The path that a group takes for each kind of tensor, which its ranks agree on once."""

import os
import weakref
from functools import cached_property
from typing import Any, NamedTuple

import torch

from rankwise.capture import internals
from rankwise.comms.fused import devices, layout
from rankwise.comms.fused.agreement import AllReduceError, from_all
from rankwise.comms.fused.arguments import member_of
from rankwise.comms.fused.segment import Segment, connect

CODES = {torch.float32: layout.FLOAT32, torch.bfloat16: layout.BFLOAT16, torch.float16: layout.FLOAT16}
_PATH_VARIABLE = "RANKWISE_ALL_REDUCE"


class Path(NamedTuple):
    name: str  # shared_memory, rccl_with_bias, symmetric_memory or backend
    reason: str


class _Paths:
    """What one group has agreed on. Working any of it out is a collective, done at the first call that needs it."""

    def __init__(self, group: Any) -> None:
        self._group = weakref.ref(group)
        self.rank, self.size = group.rank(), group.size()
        self._by_device: dict[torch.device, devices.DevicePath | None] = {}

    @cached_property
    def ruled_out(self) -> str | None:
        if self.size == 1:
            return "the group has one rank"
        forced = any(from_all(os.environ.get(_PATH_VARIABLE, "").lower() == "backend", self._group()))
        return f"{_PATH_VARIABLE} is backend" if forced else None

    @cached_property
    def ruled_out_on_devices(self) -> str | None:
        """NCCL's watchdog does not see the fused calls, so a dead peer would hang the job where it now ends it."""
        if self.ruled_out or all(from_all(os.environ.get(_PATH_VARIABLE, "").lower() == "fused", self._group())):
            return self.ruled_out
        return f"the fused GPU paths have no timeout, and {_PATH_VARIABLE} is not fused on every rank"

    @cached_property
    def host(self) -> Segment | str:
        return self.ruled_out or connect(self._group())

    def on_device(self, tensor: torch.Tensor) -> devices.DevicePath | None:
        if not (tensor.is_cuda and tensor.dtype in CODES):
            return None
        if tensor.device not in self._by_device:
            usable = not self.ruled_out_on_devices and internals.backend_name(self._group(), tensor.device) == "nccl"
            with torch.cuda.device(tensor.device):
                chosen = devices.choose(self._group(), tensor.device, devices.CANDIDATES) if usable else None
            self._by_device[tensor.device] = chosen
        path = self._by_device[tensor.device]
        return path if path and 0 < tensor.numel() <= path.most_elements else None


by_group: dict[int, _Paths] = {}
os.register_at_fork(after_in_child=by_group.clear)


def paths_of(group: Any) -> _Paths:
    group = member_of(group)
    if (paths := by_group.get(id(group))) is None:
        paths = by_group[id(group)] = _Paths(group)
        weakref.finalize(group, by_group.pop, id(group), None).atexit = False
    return paths


def all_reduce_path(tensor: torch.Tensor, group: Any = None) -> Path:
    """The path that `all_reduce` takes for such a tensor, and why. Until that has run, every member must call this."""
    if not isinstance(tensor, torch.Tensor):
        raise AllReduceError(
            f"The call is all_reduce_path(tensor, group), and it got a {type(tensor).__name__} for a tensor."
        )
    paths = paths_of(group)
    if tensor.dtype not in CODES:
        return Path("backend", f"no fused path sums {tensor.dtype}")
    if tensor.is_cpu:
        host = paths.host
        return Path("backend", host) if isinstance(host, str) else Path("shared_memory", "the ranks are on one host")
    if fused := paths.on_device(tensor):
        return Path(fused.name, "it gave the right answer on every rank")
    return Path("backend", paths.ruled_out_on_devices or "the stack offers no fused path for this group and size")
