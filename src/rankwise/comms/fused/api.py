"""`all_reduce`: checks the arguments, and takes the path that the group has agreed on."""

import os
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rankwise.capture import internals
from rankwise.capture.tracker import tracker
from rankwise.comms.fused import devices, layout
from rankwise.comms.fused.agreement import DTYPE_NUMBERS, REFUSED, from_all, mismatch, reaching_peers
from rankwise.comms.fused.agreement import AllReduceError as AllReduceError
from rankwise.comms.fused.segment import Segment, connect

_CODES = {torch.float32: layout.FLOAT32, torch.bfloat16: layout.BFLOAT16, torch.float16: layout.FLOAT16}
_PLAIN = (torch.Tensor, torch.nn.Parameter)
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
    def host(self) -> Segment | str:
        return self.ruled_out or connect(self._group())

    def on_device(self, tensor: torch.Tensor) -> devices.DevicePath | None:
        if not (tensor.is_cuda and tensor.dtype in _CODES):
            return None
        if tensor.device not in self._by_device:
            usable = not self.ruled_out and internals.backend_name(self._group(), tensor.device) == "nccl"
            with torch.cuda.device(tensor.device):
                chosen = devices.choose(self._group(), tensor.device, devices.CANDIDATES) if usable else None
            self._by_device[tensor.device] = chosen
        path = self._by_device[tensor.device]
        return path if path and 0 < tensor.numel() <= path.most_elements else None


_by_group: dict[int, _Paths] = {}
os.register_at_fork(after_in_child=_by_group.clear)


def _paths_of(group: Any) -> _Paths:
    if group is None:
        raise AllReduceError("There is no process group. Call torch.distributed.init_process_group first.")
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise AllReduceError("This rank is no member of that group.")
    if (paths := _by_group.get(id(group))) is None:
        paths = _by_group[id(group)] = _Paths(group)
        weakref.finalize(group, _by_group.pop, id(group), None).atexit = False
    return paths


def all_reduce_path(tensor: torch.Tensor, group: Any = None) -> Path:
    """The path that `all_reduce` takes for such a tensor, and why. Until that has run, every member must call this."""
    paths = _paths_of(dist.group.WORLD if group is None else group)
    if tensor.dtype not in _CODES:
        return Path("backend", f"no fused path sums {tensor.dtype}")
    if tensor.is_cpu:
        host = paths.host
        return Path("backend", host) if isinstance(host, str) else Path("shared_memory", "the ranks are on one host")
    if fused := paths.on_device(tensor):
        return Path(fused.name, "it gave the right answer on every rank")
    return Path("backend", paths.ruled_out or "the stack offers no fused path for this group and size")


@internals.uncompiled
def all_reduce(
    tensor: torch.Tensor, bias: torch.Tensor | None = None, group: Any = None, *, timeout_s: float | None = None
) -> torch.Tensor:
    """Sum `tensor` over the group in place, add `bias` once, and return it. It is for inference, and has no gradient.

    Pass the same bias on every rank, in any shape that broadcasts. 16-bit floats are summed in float32, and every rank
    gets the same bits. In shared memory, a rank waits for its peers for `timeout_s`, by default the group's timeout.
    Raises `AllReduceError` if the ranks' sizes differ or a peer is gone.
    """
    if group is None:
        group = internals.default_group()
    elif group == dist.GroupMember.NON_GROUP_MEMBER:
        return tensor
    paths = _by_group.get(id(group)) or _paths_of(group)
    problem = _problem(tensor, bias)
    if problem and not isinstance(tensor, torch.Tensor):  # with no device, there is no telling how to meet the peers
        raise AllReduceError(problem)
    if tensor.is_cpu and type(segment := paths.host) is Segment:
        fused = problem is None and tensor.dtype in _CODES
        if fused and (tracker.active or internals.profiler_running()):
            return _observed(lambda: _in_memory(segment, tensor, bias, group, timeout_s), tensor, group)
        if fused:
            return _in_memory(segment, tensor, bias, group, timeout_s)
        _check_alike(
            lambda own: _launch(segment, (segment.address, 0, 0, 0, own, 0, 0, False), group, timeout_s),
            tensor,
            problem,
        )
    elif tensor.is_cpu and paths.size > 1:  # gloo would abort the process
        _check_alike(lambda own: _compare(own, bias is not None, group), tensor, problem)
    if problem:
        raise AllReduceError(problem)
    with torch.no_grad():
        bias = None if bias is None else _apart(bias, tensor)
        if path := paths.on_device(tensor):
            return _observed(lambda: path.reduce(tensor, bias), tensor, group)
        return _through_backend(tensor, bias if paths.rank == 0 else None, group)


def _problem(tensor: torch.Tensor, bias: torch.Tensor | None) -> str | None:
    for each in (tensor,) if bias is None else (tensor, bias):
        if not isinstance(each, torch.Tensor):
            return f"The call is all_reduce(tensor, bias, group), and it got a {type(each).__name__} for a tensor."
        if type(each) not in _PLAIN or each.layout is not torch.strided:
            return "all_reduce takes plain, dense tensors, and no subclass such as DTensor. Pass the local data."
        # Freed memory has the address 0, so only the view's offset is left. That is quicker to ask than the storage.
        if each.data_ptr() < 1 << 32 and each.numel() and not each.untyped_storage().nbytes():
            return "A tensor's memory has been freed, as FSDP does between uses. Pass one that holds its data."
    if tensor.requires_grad and torch.is_grad_enabled():
        return "all_reduce has no gradient. Call it under torch.no_grad() or torch.inference_mode()."
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return "all_reduce works in place, so an inference tensor needs torch.inference_mode(). Or pass a clone."
    if not tensor.is_contiguous() and _overlaps(tensor):
        return "all_reduce works in place, so the tensor must not be an expanded one. Pass a contiguous copy."
    if bias is None:
        return None
    if not ((bias.is_cpu and tensor.is_cpu) or bias.device == tensor.device) or (
        bias.dtype is not tensor.dtype and not torch.can_cast(bias.dtype, tensor.dtype)
    ):
        return f"A bias of {bias.dtype} on {bias.device} does not suit a tensor of {tensor.dtype} on {tensor.device}."
    shape, own = tensor.shape, bias.shape
    if len(own) == 1 and shape and own[0] == shape[-1]:
        return None
    if len(own) > len(shape) or any(size not in (1, full) for size, full in zip(own[::-1], shape[::-1], strict=False)):
        return f"A bias of shape {tuple(own)} does not broadcast to the tensor's {tuple(shape)}."
    return None


def _overlaps(tensor: torch.Tensor) -> bool:
    return any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def _check_alike(compare: Callable[[int], None], tensor: torch.Tensor, problem: str | None) -> None:
    """A rank with a bad argument takes part all the same, so that its peers do not wait for it."""
    try:
        compare(REFUSED if problem else tensor.numel() << 8 | DTYPE_NUMBERS[tensor.dtype])
    except AllReduceError:
        if not problem:
            raise


def _compare(signature: int, has_bias: bool, group: Any) -> None:
    gathered = torch.empty(2 * group.size(), dtype=torch.int64)
    with reaching_peers():
        dist.all_gather(list(gathered.chunk(group.size())), torch.tensor([signature, has_bias]), group)
    signatures, biased = gathered.view(-1, 2).t().tolist()
    if len(set(signatures)) > 1 or max(biased) > biased[0]:
        raise mismatch(signatures, dist.get_process_group_ranks(group))


def _apart(bias: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """A bias that is a part of the tensor would be overwritten before all of it was read."""
    return bias.clone() if bias.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr() else bias


def _in_memory(
    segment: Segment, tensor: torch.Tensor, bias: torch.Tensor | None, group: Any, timeout_s: float | None
) -> torch.Tensor:
    dtype, count = tensor.dtype, tensor.numel()
    bias_at, period, wide_bias = 0, 0 if bias is None else layout.BIAS_ELSEWHERE, False
    try:
        work = tensor if tensor.is_contiguous() and not tensor.is_neg() else tensor.resolve_neg().contiguous()
        if segment.leads and bias is not None and count:  # the rest read it from the segment
            bias = _apart(bias, tensor) if 4 * count > layout.CHUNK_BYTES else bias  # else it is posted first
            if bias.dim() != 1 or bias.dtype is not dtype or not bias.is_contiguous() or bias.is_neg():
                bias = _repeating(bias.resolve_neg(), tensor)
            bias_at, period, wide_bias = bias.data_ptr(), bias.numel(), bias.dtype is not dtype
    except BaseException as error:
        segment.abandon(error)
        raise
    call = (work.data_ptr(), count, _CODES[dtype], count << 8 | DTYPE_NUMBERS[dtype], bias_at, period, wide_bias)
    _launch(segment, (segment.address, *call), group, timeout_s)
    if work is not tensor:
        return tensor.copy_(work)
    torch.autograd.graph.increment_version(tensor)
    return tensor


def _repeating(bias: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """The shortest run of values that gives the broadcast bias when it is repeated."""
    spanned = next((bias.dim() - at for at, size in enumerate(bias.shape) if size != 1), 0)
    shape = tensor.shape[tensor.dim() - spanned :]
    own = bias.detach().reshape(bias.shape[bias.dim() - spanned :])
    return (own if own.dtype is tensor.dtype else own.float()).expand(shape).contiguous()


def _launch(segment: Segment, arguments: tuple[Any, ...], group: Any, timeout_s: float | None) -> None:
    if segment.failure:
        raise AllReduceError(f"An earlier all-reduce of this group failed: {segment.failure}")
    try:  # an interrupt may come as the kernel returns, with the call half done
        if outcome := segment.kernel(*arguments):
            outcome = segment.see_through(
                outcome, arguments, internals.host_timeout_s(group) if timeout_s is None else timeout_s
            )
    except BaseException as error:
        segment.abandon(error)
        raise
    if outcome == layout.MISMATCH:
        raise segment.mismatch()


def _through_backend(tensor: torch.Tensor, bias: torch.Tensor | None, group: Any) -> torch.Tensor:
    if tensor.numel():
        work = (tensor.float() if tensor.dtype in _CODES else tensor).resolve_neg().resolve_conj().contiguous()
        if bias is not None:
            work.add_(bias)
        with reaching_peers():
            dist.all_reduce(work, group=group)
        if work is not tensor:
            tensor.copy_(work)
    return tensor


def _observed(run: Callable[[], Any], tensor: torch.Tensor, group: Any) -> torch.Tensor:
    """These paths pass no operator of c10d's, so they tell the recorder and the profiler themselves."""
    name = "shm:all_reduce" if tensor.is_cpu else "nccl:all_reduce"
    with internals.marker("c10d::fused_allreduce_"), tracker.outside(group, tensor), internals.marker(name, [tensor]):
        run()
    return tensor
