"""Two calls that would do nothing to a replicated parameter, and say nothing. Other tensors are not affected.

`backward(inputs=parameters)` and `autograd.grad` name parameters that the graph has only stand-ins for. And assigning
to a DTensor's `data` leaves its local tensor as it was.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from rankwise.parallel.errors import ParallelError
from rankwise.parallel.replicate import internals
from rankwise.parallel.replicate.internals import ReplicatedGroup
from rankwise.parallel.replicate.originals import current

_groups: WeakSet[ReplicatedGroup] = WeakSet()


def override_for(groups: Iterable[ReplicatedGroup]) -> None:
    _groups.update(groups)
    _install()


def _by_parameter() -> dict[int, Any]:
    return {id(each.sharded_param): each for group in list(_groups) for each in group.fsdp_params}


@cache
def _install() -> None:
    internals.wrap_backward(_with_stand_ins)
    DTensor.data = property(_DATA.__get__, _set_data)  # type: ignore[assignment]


def _with_stand_ins(run_backward: Any) -> Any:
    def with_stand_ins(
        outputs: Any, grads: Any, retain: Any, create: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if inputs:
            managed, given = _by_parameter(), tuple(map(current, inputs))
            stand_ins = tuple(internals.stand_in_for(managed.get(id(each)), each) for each in given)
            inputs = (*given, *stand_ins) if kwargs.get("accumulate_grad") else stand_ins
        return run_backward(outputs, grads, retain, create, inputs, *args, **kwargs)

    return with_stand_ins


_DATA: Any = Tensor.data


def _set_data(tensor: DTensor, value: Tensor) -> None:
    each = _by_parameter().get(id(tensor)) if isinstance(tensor, torch.nn.Parameter) else None
    if each is None:
        _DATA.__set__(tensor, value)
        return
    local = value.redistribute(placements=tensor.placements).to_local() if isinstance(value, DTensor) else value
    present = internals.local_of(tensor)
    if (local.shape, local.dtype, local.device) != (present.shape, present.dtype, present.device):
        raise ParallelError(
            "The data of a replicated parameter must keep its shape, dtype and device. Change those before "
            "apply_replicate."
        )
    # FSDP2 takes a parameter to start at the beginning of its storage.
    usable = local.is_contiguous() and not local.storage_offset()
    internals.set_local(each, local.detach() if usable else local.detach().clone(memory_format=torch.contiguous_format))
