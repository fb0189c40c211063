"""Wraps the function that `--step-function MODULE:NAME` names, as soon as the job has defined it."""

import importlib.util
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

_MAIN = ("__main__", "__mp_main__")  # the second is the script in a process that multiprocessing has spawned


class StepFunction:
    """`problem` says why there are no steps, until the function has been wrapped."""

    def __init__(self, named: str, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        module, _, self._path = named.partition(":")
        self._module = module.removesuffix(".py").removeprefix("./").replace("/", ".")
        self._first_name, self._wrap = self._path.partition(".")[0], wrap
        self.problem: str | None = f"the job never imported a module {self._module}"
        self._is_searching = False
        if frame := self._running_frame():
            self._wrap_once_defined(frame)
        elif found := [names for names in map(_names_in, list(sys.modules.values())) if self._is_ours(names)]:
            self._wrap_in(found[0])
        else:
            sys.meta_path.insert(0, self)

    def _is_ours(self, names: dict[str, Any]) -> bool:
        name, spec = names.get("__name__"), names.get("__spec__")
        if name not in _MAIN:
            return name == self._module
        script = Path(names.get("__file__") or "").stem
        return self._module in ("__main__", getattr(spec, "name", None)) or self._module.rpartition(".")[2] == script

    def _running_frame(self) -> FrameType | None:
        """That of the module's own code, if it is what is importing torch now."""
        frame: FrameType | None = sys._getframe()
        while frame and not (frame.f_code.co_name == "<module>" and self._is_ours(frame.f_globals)):
            frame = frame.f_back
        return frame

    def _wrap_once_defined(self, frame: FrameType) -> None:
        """Follows the module's top level line by line. Nothing else runs between a `def` and the function's use."""
        if self._first_name in frame.f_globals or self._first_name not in frame.f_code.co_names:
            self._wrap_in(frame.f_globals)
            return
        if sys.gettrace() is not None:
            self.problem = "a debugger or a coverage tool is tracing the job"
            return

        def on_line(frame: FrameType, event: str, _: Any) -> Any:
            if self._first_name not in frame.f_globals and event != "return":
                return on_line
            sys.settrace(None)
            frame.f_trace = None
            self._wrap_in(frame.f_globals)
            return None

        self.problem = f"{self._module} never got as far as defining {self._first_name}"
        frame.f_trace = on_line
        sys.settrace(lambda *_: None)  # without one, Python calls no frame's own

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        """As an import finder, it lets the others find the module, and has that wrapped once it has run."""
        if name != self._module or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Then(spec.loader, self._wrap_in)  # type: ignore[assignment]
        return spec

    def _wrap_in(self, names: dict[str, Any]) -> None:
        *owners, name = self._path.split(".")
        try:
            owner = names[owners[0]] if owners else None
            for inner in owners[1:]:
                owner = getattr(owner, inner)
            found = inspect.getattr_static(owner, name) if owners else names[name]
        except (KeyError, AttributeError):
            self.problem = f"{self._module} has no {self._path}"
            return
        is_bound_to_class = isinstance(found, staticmethod | classmethod)
        function = found.__func__ if is_bound_to_class else found
        returns_early = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        if not inspect.isfunction(function) or any(test(function) for test in returns_early):
            self.problem = f"{self._path} is not a plain Python function or method"
            return
        self.problem, wrapped = None, self._wrap(function)
        if owners:
            setattr(owner, name, type(found)(wrapped) if is_bound_to_class else wrapped)
            return
        # Modules that have already imported it by name hold it too.
        for holder in (names, *map(_names_in, list(sys.modules.values()))):
            if holder.get(name) is function:
                holder[name] = wrapped


def _names_in(module: object) -> dict[str, Any]:
    """Without the module's own `__getattribute__`, which for a lazy one would load it."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


class _Then:
    """A module's loader, with something to do afterwards."""

    def __init__(self, loader: Any, then: Callable[[dict[str, Any]], None]) -> None:
        self._loader, self._then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._then(vars(module))
