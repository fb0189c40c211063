"""Cuts a model into units, each of which has its gradients reduced as soon as its backward pass is done."""

from collections import Counter
from collections.abc import Iterator

from torch import nn
from torch.distributed.fsdp import FSDPModule

from rankwise.parallel.replicate import internals


def unclaimed(module: nn.Module) -> Iterator[nn.Module]:
    """It and the modules in it, as often as they occur, but for those that FSDP or `replicate` has."""
    if not isinstance(module, FSDPModule):
        yield module
        for child in internals.children_of(module):
            yield from unclaimed(child)


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(
        parameter
        for part in unclaimed(module)
        for _, parameter in part.named_parameters(recurse=False, remove_duplicate=False)
    )


def units(model: nn.Module, unit_bytes: int) -> list[list[nn.Module]]:
    """Runs of neighbouring blocks. Whatever is left belongs to the model itself.

    Only the members of a Sequential or a ModuleList count as blocks, since a parent may read another module's weight
    without calling it. Nor does one that shares a parameter with something outside it.
    """
    everywhere, found = _uses(model), list[list[nn.Module]]()

    def search(module: nn.Module) -> None:
        run, held = list[nn.Module](), 0
        for child in module.children():
            uses = _uses(child)
            called = isinstance(module, nn.Sequential | nn.ModuleList) and not isinstance(
                child, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict
            )
            size = sum(internals.local_of(each).nbytes for each in uses)
            private = all(everywhere[each] == times for each, times in uses.items())
            if not uses:
                continue
            if not called or not private or size > 2 * unit_bytes:
                before = len(found)
                search(child)
                if not called or not private or len(found) > before:
                    continue
            run, held = [*run, child], held + size
            if held >= unit_bytes:
                found.append(run)
                run, held = [], 0

    search(model)
    return found
