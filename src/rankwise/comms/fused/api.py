"""`all_reduce`: checks the arguments, and takes the path that the group has agreed on."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from rankwise.capture import internals
from rankwise.capture.tracker import tracker
from rankwise.comms.fused import layout
from rankwise.comms.fused.agreement import DTYPE_NUMBERS, REFUSED, AllReduceError, mismatch, reaching_peers
from rankwise.comms.fused.arguments import problem_with
from rankwise.comms.fused.paths import CODES, by_group, paths_of
from rankwise.comms.fused.segment import Segment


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
    paths = by_group.get(id(group)) or paths_of(group)
    problem = problem_with(tensor, bias)
    if problem and not isinstance(tensor, torch.Tensor):  # with no device, there is no telling how to meet the peers
        raise AllReduceError(problem)
    if tensor.is_cpu and type(segment := paths.host) is Segment:
        fused = problem is None and tensor.dtype in CODES
        if fused and (tracker.active or internals.profiler_running()):
            return _observed(lambda: _in_memory(segment, tensor, bias, group, timeout_s), tensor, group)
        if fused:
            return _in_memory(segment, tensor, bias, group, timeout_s)
        period = 0 if bias is None else layout.BIAS_ELSEWHERE
        _check_alike(
            lambda own: _launch(segment, (segment.address, 0, 0, 0, own, 0, period, False), group, timeout_s),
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
            with torch.cuda.device(tensor.device):  # these kernels launch on the current device, whatever the tensor's
                return _observed(lambda: path.reduce(tensor, bias), tensor, group)
        return _through_backend(tensor, bias if paths.rank == 0 else None, group)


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
    call = (work.data_ptr(), count, CODES[dtype], count << 8 | DTYPE_NUMBERS[dtype], bias_at, period, wide_bias)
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
        work = (tensor.float() if tensor.dtype in CODES else tensor).resolve_neg().resolve_conj().contiguous()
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
