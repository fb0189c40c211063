"""The Python state that a module's forward pass can read, at one moment. A graph holds only while that is unchanged.

It covers the module's attributes, submodules, parameters and hooks. From `forward` on, it also follows every name that
the code uses, into containers, objects, classes, globals and closures, and into more code. What no code names, such as
a vocabulary, is not looked into. Values are compared by identity, in one flat list, so a check is quick. The values of
parameters and buffers are left out, since a graph reads those.
"""

import inspect
import sys
from argparse import Namespace
from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, repeat
from operator import attrgetter, is_
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.distributions import Distribution, Transform

from rankwise.graph import internals
from rankwise.graph.errors import GraphError

_MOST_VALUES = 1_000_000
_MOST_READ_AS_NUMBERS = 10_000
_ALWAYS_USED = ("forward", "__call__", "__getattr__", "__getitem__", "__iter__", "__class__")
_SCALARS = (int, float, complex, str, bytes)
_ABSENT = object()
_NOT_STATE = ("training", *internals.RECURRENT_CACHES)  # a call's key has the mode
# Objects of Python's and PyTorch's that hold a user's values. Code that is not followed reads those of the first.
_WRAPPERS = (UserDict, UserList, ChainMap, Distribution, Transform)
_HOLDERS = (*_WRAPPERS, SimpleNamespace, Namespace)
_form_of = attrgetter("dtype", "shape", "device", "requires_grad")


class ModuleSnapshot:
    def __init__(self, module: nn.Module) -> None:
        self.modules = list(module.modules())
        self._containers: list[tuple[str, Any]] = []  # each with its path, as are the next two
        self._entries: list[tuple[str, dict[str, Any], str]] = []  # single keys of dicts
        self._attributes: list[tuple[str, object, str]] = []
        self._tensors: list[Tensor] = []
        self._arrays: list[tuple[np.ndarray, bytes]] = []
        self._names_in_code = {*_ALWAYS_USED, *internals.TABLES, *internals.HOOKS}
        self._unnamed: dict[str, list[Iterable[tuple[str, Any]]]] = defaultdict(list)
        global_hooks = internals.global_hooks()
        self.has_hooks = any(global_hooks) or any(
            getattr(part, name) for part in self.modules for name in internals.HOOKS
        )
        self._walk([("", module), *(("the global hooks", hooks) for hooks in global_hooks)])

        self._sized = [container for _, container in self._containers] + [vars(part) for part in self.modules]
        self._views = [view for _, container in self._containers for view in _views_of(container)]
        _, self._dicts, self._keys = _columns(self._entries)
        _, self._owners, self._names = _columns(self._attributes)
        self._sizes, self._values = list(map(len, self._sized)), list(self._current_values())
        self._forms = list(map(_form_of, self._tensors))
        # Export may have turned a constant into a number, as for `.item()`.
        self._constants = [(tensor, _version_of(tensor)) for tensor in self.constants()]

    def _walk(self, queue: list[tuple[str, Any]]) -> None:
        seen: dict[int, Any] = {}
        for path, value in queue:  # it grows meanwhile
            if value is None or isinstance(value, _SCALARS) or id(value) in seen:
                continue
            seen[id(value)] = value
            queue += self._watch(path, value)
            if len(queue) > _MOST_VALUES:
                raise GraphError(
                    f"The module holds over {_MOST_VALUES:,} Python values, too many to watch for changes. Wrap only "
                    "the part that computes."
                )

    def _if_named(self, name: str, values: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """Gives the values now, or when some code turns out to use that name."""
        if name in self._names_in_code:
            yield from values
        else:
            self._unnamed[name].append(values)

    def _watch(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Gives the values within it."""
        if isinstance(value, Tensor):
            self._tensors.append(value)
        elif isinstance(value, np.ndarray):
            self._arrays.append((value, value.tobytes()))
        elif isinstance(value, nn.Module):
            keys = [key for key in vars(value) if key not in _NOT_STATE]
            for key, entry in zip(keys, self._watch_entries(path, vars(value), keys), strict=True):
                # PyTorch's own code is not read, so any attribute of its modules may be used.
                yield from self._if_named(key, [entry]) if _is_users(type(value).__module__) else [entry]
            yield from self._watch_attributes(path, value, ["__class__"])
        elif isinstance(value, dict):
            self._containers.append((path, value))
            yield from ((_joined(path, key), member) for key, member in list(dict.items(value)))
            yield path, getattr(value, "__dict__", None)
        elif isinstance(value, list | set | deque | tuple):
            if not isinstance(value, tuple):
                self._containers.append((path, value))
            yield from ((path, member) for member in list(value))
        elif isinstance(value, MethodType):
            yield from ((path, value.__func__), (path, value.__self__))
        elif isinstance(value, partial):
            yield from ((path, value.func), (path, value.args), (path, value.keywords))
        elif isinstance(value, property):
            yield path, value.fget
        elif isinstance(value, staticmethod | classmethod):
            yield path, value.__func__
        elif isinstance(value, FunctionType):
            yield from self._watch_function(path, value)
        elif isinstance(value, type):
            for base in (base for base in value.__mro__ if _is_users(base.__module__)):
                for name in list(vars(base)):
                    if name in _ALWAYS_USED or not name.startswith("__"):
                        yield from self._if_named(name, self._watch_member(base, name))
        elif isinstance(value, _HOLDERS) or _is_users(type(value).__module__):
            slots = [
                name
                for base in type(value).__mro__
                for name, member in vars(base).items()
                if inspect.ismemberdescriptor(member)
            ]
            yield from self._watch_attributes(
                path, value, ["__class__", *(name for name in slots if name != "__dict__")]
            )
            attributes = getattr(value, "__dict__", {})
            self._containers.append((path, attributes))
            for name, member in list(attributes.items()):
                entry = (_joined(path, name), member)
                yield from [entry] if isinstance(value, _WRAPPERS) else self._if_named(name, [entry])

    def _watch_member(self, kind: type, name: str) -> Iterator[tuple[str, Any]]:
        path, member = f"{kind.__name__}.{name}", vars(kind).get(name)
        if isinstance(member, FunctionType) or not hasattr(type(member), "__get__"):
            self._attributes.append((path, kind, name))
        yield path, member

    def _watch_function(self, path: str, function: FunctionType) -> Iterator[tuple[str, Any]]:
        yield path, vars(function).get("__wrapped__")
        if not _is_users(function.__globals__.get("__name__")):
            return
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is empty
                yield name, cell.cell_contents
                self._attributes.append((name, cell, "cell_contents"))
        yield path, function.__defaults__
        names = _names_in(function.__code__)
        self._names_in_code |= names
        for name in names & self._unnamed.keys():
            for values in self._unnamed.pop(name):
                yield from values
        for name, value in self._watch_entries("", function.__globals__, sorted(names & function.__globals__.keys())):
            if isinstance(value, ModuleType):
                if _is_users(value.__name__):
                    yield from self._watch_entries(name, vars(value), sorted(names & vars(value).keys()))
            else:
                yield name, value

    def _watch_entries(self, path: str, values: dict[str, Any], keys: list[str]) -> Iterator[tuple[str, Any]]:
        for key in keys:
            # The names of a module's own tables are no part of a path.
            own_path = path if key in internals.TABLES else _joined(path, key)
            self._entries.append((own_path, values, key))
            yield own_path, values[key]

    def _watch_attributes(self, path: str, owner: object, names: list[str]) -> Iterator[tuple[str, Any]]:
        for name in names:
            self._attributes.append((_joined(path, name), owner, name))
            yield _joined(path, name), getattr(owner, name, None)

    def _current_values(self) -> Iterator[Any]:
        return chain(
            map(dict.get, self._dicts, self._keys, repeat(_ABSENT)),
            map(getattr, self._owners, self._names, repeat(_ABSENT)),
            *self._views,
        )

    def constants(self) -> list[Tensor]:
        """The tensors that are neither parameters nor buffers."""
        declared = {id(tensor) for part in self.modules for tensor in internals.declared_tensors(part)}
        return [tensor for tensor in self._tensors if id(tensor) not in declared]

    def holds(self) -> bool:
        try:
            if list(map(len, self._sized)) != self._sizes or list(map(_form_of, self._tensors)) != self._forms:
                return False
            if any(_version_of(tensor) != version for tensor, version in self._constants):
                return False
            if any(array.tobytes() != content for array, content in self._arrays):
                return False
            return all(map(is_, self._current_values(), self._values)) or all(
                map(_is_same, self._current_values(), self._values)
            )
        except RuntimeError:  # another thread is changing a container
            return False


class Undoable(ModuleSnapshot):
    """For the time of an export, which must leave none of its fake tensors behind."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._copies = [_plain_copy(container) for _, container in self._containers]
        self._module_keys = [set(vars(part)) for part in self.modules]

    def undo(self) -> list[str]:
        """Puts back what has changed, and gives its names."""
        changed, old_values = [], iter(self._values)
        for (path, values, key), old in zip(self._entries, old_values, strict=False):
            if not _is_same(values.get(key, _ABSENT), old):
                changed.append(path)
                values[key] = old
        for (path, owner, name), old in zip(self._attributes, old_values, strict=False):
            if not _is_same(getattr(owner, name, _ABSENT), old):
                changed.append(path)
                delattr(owner, name) if old is _ABSENT else setattr(owner, name, old)
        for (path, container), old in zip(self._containers, self._copies, strict=True):
            if member := _changed_member(path, container, old):
                changed.append(member)
                container.clear()
                container.update(old) if isinstance(container, dict | set) else container.extend(old)
        for array, content in self._arrays:
            if array.tobytes() != content:
                changed.append("a NumPy array")
                array[...] = np.frombuffer(content, array.dtype).reshape(array.shape)
        for part, keys in zip(self.modules, self._module_keys, strict=True):
            changed += sorted(vars(part).keys() - keys)
        return changed


def _plain_copy(container: Any) -> Any:
    """A subclass may have changed any of its methods."""
    if isinstance(container, dict):
        return dict(dict.items(container))
    return set(container) if isinstance(container, set) else list(container)


def _version_of(tensor: Tensor) -> object:
    """A tensor from inference mode counts no versions. Only a small one can have been turned into numbers."""
    if not tensor.is_inference():
        return internals.version_of(tensor)
    return str(tensor.tolist()) if type(tensor) is Tensor and tensor.numel() <= _MOST_READ_AS_NUMBERS else None


def _changed_member(path: str, container: Any, old: Any) -> str | None:
    if isinstance(container, dict):
        new = _plain_copy(container)
        keys = (key for key in (*new, *old) if not _is_same(new.get(key, _ABSENT), old.get(key, _ABSENT)))
        return next((_joined(path, key) for key in keys), None)
    if isinstance(container, set):
        return None if container == old else path
    return None if len(container) == len(old) and all(map(_is_same, container, old)) else path


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) and isinstance(new, _SCALARS) and new == old)


def _is_users(module_name: object) -> bool:
    package = str(module_name).partition(".")[0]
    return package not in ("torch", "numpy", "rankwise") and (
        package == "__main__" or package not in sys.stdlib_module_names
    )


def _names_in(code: CodeType) -> set[str]:
    texts = (constant for constant in code.co_consts if isinstance(constant, str))  # as for getattr
    return {*code.co_names, *code.co_freevars, *texts}.union(
        *(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    )


def _views_of(container: Any) -> list[Any]:
    """They show its later contents too. An empty one needs none, since its size tells."""
    if not container:
        return []
    if isinstance(container, dict):
        kind = OrderedDict if isinstance(container, OrderedDict) else dict
        return [kind.keys(container), kind.values(container)]
    return [container]


def _columns(rows: list[tuple[str, Any, str]]) -> tuple[list[str], list[Any], list[str]]:
    return [row[0] for row in rows], [row[1] for row in rows], [row[2] for row in rows]


def _joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)
