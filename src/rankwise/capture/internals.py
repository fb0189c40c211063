"""The private PyTorch APIs that recording uses.

tests/capture/test_internals.py fails when any of them changes.
"""

import ctypes
from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

_Function = TypeVar("_Function", bound=Callable[..., Any])
_C: Any = torch._C
_c10d: Any = dist.distributed_c10d
_BELOW_HOOK = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)

Work: Any = _C._distributed_c10d.Work
ProcessGroup: Any = dist.ProcessGroup
marker = _C._profiler._RecordFunctionFast


class Route(NamedTuple):
    keys: Any  # to pass the call on with
    real: bool  # false for the tensors that a compiler traces with
    on_host: bool


def route_of(keys: Any) -> Route:
    below = keys & _BELOW_HOOK
    real = not below.has(_C.DispatchKey.Meta)
    return Route(below, real, below.has(_C.DispatchKey.CPU) or below.has(_C.DispatchKey.SparseCPU))


def operator(namespace: str, name: str) -> tuple[list[str], Callable[..., Any]]:
    """Its arguments' names, and the function that passes a call on to the next kernel."""
    overload = getattr(getattr(torch.ops, namespace), name).default
    return [argument.name for argument in overload._schema.arguments], overload._handle.redispatch_boxed


def operator_names(namespace: str) -> set[str]:
    return {name.partition("::")[2] for name in _C._dispatch_get_all_op_names() if name.startswith(f"{namespace}::")}


def uncompiled(function: _Function) -> _Function:
    """Keeps torch.compile out of a function and all that it calls, at no cost per call."""
    frames = _C._dynamo.eval_frame
    assert isinstance(function, FunctionType)
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def transparent(function: _Function) -> _Function:
    """For a wrapper of the job's own code, which torch.compile must still see."""
    frames = _C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


class Patches:
    """Changes to PyTorch that can be undone together."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def kernel(self, namespace: str, name: str, hook: Callable[..., Any]) -> None:
        """BackendSelect is the one key that every call passes, from Python or C++, even in inference mode."""
        library = torch.library.Library(namespace, "IMPL")
        library.impl(name, uncompiled(hook), "BackendSelect", with_keyset=True)
        self._undo.append(library._destroy)

    def replace(self, owner: Any, name: str, new: Any) -> None:
        old = vars(owner)[name]
        setattr(owner, name, new)
        self._undo.append(lambda: setattr(owner, name, old) if vars(owner)[name] is new else None)

    def around(
        self,
        owner: Any,
        name: str,
        before: Callable[..., None] | None = None,
        after: Callable[..., None] | None = None,
        failed: Callable[[], None] | None = None,
    ) -> None:
        """`before` gets the call's positional arguments, and `after` the result and then those."""
        original = getattr(owner, name)

        @wraps(original)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            if before:
                before(*arguments)
            try:
                result = original(*arguments, **options)
            except BaseException:
                if failed:
                    failed()
                raise
            if after:
                after(result, *arguments)
            return result

        self.replace(owner, name, uncompiled(wrapper))

    def on_world_made(self, callback: Callable[[], None]) -> None:
        self.around(_c10d, "_update_default_pg", after=lambda _, group: None if group is None else callback())

    def on_batch(self, opened: Callable[[], None], closed: Callable[[Any], None]) -> None:
        """NCCL launches nothing between the two, and then one kernel, whose work `closed` gets."""
        self.around(ProcessGroup, "_start_coalescing", after=lambda *_: opened())
        self.around(ProcessGroup, "_end_coalescing", after=lambda work, *_: closed(work), failed=lambda: closed(None))

    def on_capture(self, capturing: Callable[[bool], None]) -> None:
        graph = torch.cuda.CUDAGraph
        self.around(graph, "capture_begin", before=lambda *_: capturing(True), failed=lambda: capturing(False))
        self.around(graph, "capture_end", after=lambda *_: capturing(False), failed=lambda: capturing(False))

    def on_profiler_prepared(self, callback: Callable[[], None]) -> None:
        self.around(torch.autograd.profiler.profile, "_prepare_trace", before=lambda _: callback())

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def global_ranks(group: Any) -> list[int] | None:
    """None for a group that was made without torch.distributed's knowledge."""
    ranks = _c10d._world.pg_group_ranks.get(group)
    return None if ranks is None else list(ranks)


def default_group() -> Any:
    """`dist.group.WORLD`, without its three layers of properties."""
    return _c10d._world._default_pg


def all_groups() -> list[Any]:
    return list(_c10d._world.pg_map)


def world_store() -> Any:
    return _c10d._get_default_store()


def backend_name(group: Any, device: torch.device) -> str:
    return group._get_backend(device).name().lower()


def host_timeout_s(group: Any) -> float:
    try:
        return group._get_backend(torch.device("cpu")).options._timeout.total_seconds()
    except (RuntimeError, AttributeError):
        return dist.default_pg_timeout.total_seconds()


def enable_timing(group: Any) -> None:
    group._enable_collectives_timing()


def duration_ms(work: Any) -> float:
    return work._get_duration()


def source_rank(work: Any) -> int:
    return work._source_rank()


def mesh_groups(mesh: Any) -> list[str]:
    return list(getattr(mesh, "_dim_group_names", ()))


def keep_thread_state() -> bool:
    """For one of gloo's threads, whose Python state would otherwise be made and freed twice for each callback."""
    if known := bool(ctypes.pythonapi.PyGILState_Check()):
        ctypes.pythonapi.PyGILState_Ensure()
    return known


def in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def profiler_running() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def profiler_config(every_thread: bool, stacks: bool) -> Any:
    return _C._profiler._ExperimentalConfig(profile_all_threads=every_thread, trace_only=not stacks)


def stop_profiling_this_thread() -> None:
    _C._autograd._enable_record_function(False)


def module_call() -> Callable[..., Any]:
    """What `Module.__call__` passes on to, unless the module is compiled."""
    return torch.nn.Module._call_impl


def set_module_call(function: Callable[..., Any]) -> None:
    torch.nn.Module._call_impl = function  # type: ignore[method-assign]
