"""Lists the tensors that are live, and what each is for.

PyTorch's profiler sees only what is allocated while it runs, which leaves out the parameters and the optimiser's state.
"""

import gc
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from time import monotonic_ns
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rankwise.capture import internals
from rankwise.records.memory_notes import HOST, Category, HeldTensor

_MOST_TENSORS = 200_000


class Census:
    """It keeps no tensor alive. With `notes_frees`, it notes when each of the host's is freed, until `stop`."""

    def __init__(self, notes_frees: bool) -> None:
        self.tensors: list[HeldTensor] = []
        self._notes_frees = notes_frees
        self._places: set[tuple[int, int]] = set()
        self._watches: list[weakref.finalize[Any, Any]] = []

        objects = gc.get_objects()
        modules = _instances(objects, nn.Module)
        if gc.get_freeze_count() and not modules:
            raise RuntimeError("gc.freeze() hides the model")
        paths_of_parameters = self._add_modules(modules)
        for optimizer in _instances(objects, torch.optim.Optimizer):
            for parameter, state in list(getattr(optimizer, "state", {}).items()):
                values = state.values() if isinstance(state, dict) else ()
                self._add(values, Category.OPTIMIZER_STATE, paths_of_parameters.get(id(parameter), ""))
            # A wrapper for mixed precision steps copies of the parameters, which are in no module.
            for group in getattr(optimizer, "param_groups", ()):
                self._add(group["params"], Category.OPTIMIZER_STATE)
        self._add(internals.pipeline_buffers(objects), Category.COMMUNICATION)
        self._add(_instances(objects, torch.Tensor), Category.OTHER)

    def stop(self) -> None:
        for watch in self._watches:
            watch.detach()

    def _add_modules(self, modules: list[nn.Module]) -> dict[int, str]:
        """Returns the path of each parameter, by its id."""
        paths: dict[int, str] = {}
        for module, path in _with_paths(modules):
            parameters = list(module.parameters(recurse=False))
            paths |= {id(parameter): path for parameter in parameters}
            self._add([*parameters, *module.buffers(recurse=False)], Category.PARAMETERS, path)
            self._add([parameter.grad for parameter in parameters if parameter.is_leaf], Category.GRADIENTS, path)
            if isinstance(module, DistributedDataParallel):
                self._add_buckets(module, path)
        return paths

    def _add_buckets(self, module: DistributedDataParallel, path: str) -> None:
        """They are C++'s alone, and hold a copy of each gradient, or else the gradient itself."""
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        are_gradients = module.gradient_as_bucket_view
        if not trained or (are_gradients and any(parameter.grad is not None for parameter in trained)):
            return
        size_bytes = sum(parameter.numel() * parameter.element_size() for parameter in trained)
        category = Category.GRADIENTS if are_gradients else Category.COMMUNICATION
        self.tensors.append(HeldTensor(_index(trained[0].device), 0, size_bytes, category, path))

    def _add(self, values: Iterable[Any], category: Category, path: str = "") -> None:
        """A storage counts once, under the first category that it is found in."""
        for storage in _storages(values):
            place = (_index(storage.device), storage.data_ptr())
            # A storage of fixed size is most often a view of NumPy's memory or of a mapped file.
            is_borrowed = category is Category.OTHER and not storage.resizable()
            if place in self._places or is_borrowed or len(self.tensors) >= _MOST_TENSORS:
                continue
            self._places.add(place)
            if self._notes_frees and place[0] == HOST:
                self._watches.append(weakref.finalize(storage, self._note_free, len(self.tensors)))
            self.tensors.append(HeldTensor(*place, storage.nbytes(), category, path))

    def _note_free(self, position: int) -> None:
        self.tensors[position] = self.tensors[position]._replace(freed_us=monotonic_ns() / 1000)


def _instances(objects: list[Any], kind: type) -> list[Any]:
    """`isinstance` would ask each object for its class, which wakes lazy modules and proxies."""
    return [candidate for candidate in objects if issubclass(type(candidate), kind)]


def _with_paths(modules: list[nn.Module]) -> Iterator[tuple[nn.Module, str]]:
    """A path names the modules as the profiler sees them called, and so leaves out lists and dictionaries."""
    modules = [module for module in modules if internals.is_initialised(module)]
    inner = {id(child) for module in modules for child in module.children()}
    waiting = [(module, "") for module in modules if id(module) not in inner]
    seen = set()
    while waiting:
        module, path = waiting.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        if not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict):
            path = f"{path}/{type(module).__name__}".lstrip("/")
        yield module, path
        waiting += [(child, path) for child in module.children()]


def _storages(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if not isinstance(value, torch.Tensor):
            continue
        if parts := internals.inner_tensors(value):
            yield from _storages(parts)
            continue
        with suppress(Exception):  # sparse, lazy and fake tensors have no storage, and each raises in its own way
            storage = value.untyped_storage()
            if storage.device.type != "meta" and storage.nbytes() and storage.data_ptr():
                yield storage


def _index(device: torch.device) -> int:
    return HOST if device.type == "cpu" else device.index or 0
