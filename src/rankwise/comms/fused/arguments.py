"""What is wrong with a call, as far as one rank can tell by itself."""

from typing import Any

import torch
import torch.distributed as dist

from rankwise.comms.fused.agreement import AllReduceError

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def member_of(group: Any) -> Any:
    """The process group that is meant, which this rank must be in."""
    group = dist.group.WORLD if group is None else group
    if group is None:
        raise AllReduceError("There is no process group. Call torch.distributed.init_process_group first.")
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise AllReduceError("This rank is no member of that group.")
    if not isinstance(group, dist.ProcessGroup):
        raise AllReduceError(
            f"The group must be a process group, not a {type(group).__name__}. Use dist.new_group(ranks) or "
            "mesh.get_group()."
        )
    return group


def problem_with(tensor: torch.Tensor, bias: torch.Tensor | None) -> str | None:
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
        return "all_reduce works in place, so the tensor must not overlap itself, as an expanded one does. Pass a copy."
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
    """As after `expand` or `unfold`: a step along one dimension lands within the reach of the finer ones."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False
