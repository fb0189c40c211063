"""The private PyTorch APIs that recording uses, and all that differs between its versions.

Importing this module uses none of them, so that a missing one costs only the part that needs it: see
`notices.optional`. tests/capture/test_internals.py fails when any of them changes.
"""

import ctypes
import gc
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache, wraps
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

_Function = TypeVar("_Function", bound=Callable[..., Any])
_C: Any = torch._C
_c10d: Any = dist.distributed_c10d

Work: Any = dist.Work
ProcessGroup: Any = dist.ProcessGroup


def _public_marker(name: str, _inputs: Any = None) -> AbstractContextManager[Any]:
    return torch.profiler.record_function(name)


# Puts a named event in the trace. The private one costs a tenth as much.
marker: Any = getattr(getattr(_C, "_profiler", None), "_RecordFunctionFast", _public_marker)


class Route(NamedTuple):
    keys: Any  # to pass the call on with
    real: bool  # false for the tensors that a compiler traces with
    on_host: bool


def route_of(keys: Any) -> Route:
    below = keys & _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
    real = not below.has(_C.DispatchKey.Meta)
    return Route(below, real, below.has(_C.DispatchKey.CPU) or below.has(_C.DispatchKey.SparseCPU))


def operator(namespace: str, name: str) -> tuple[list[str], Callable[..., Any]]:
    """Its arguments' names, and the function that passes a call on to the next kernel."""
    overload = getattr(getattr(torch.ops, namespace), name).default
    return [argument.name for argument in overload._schema.arguments], overload._handle.redispatch_boxed


@cache
def check_kernels() -> None:
    """Raises unless a kernel of ours can pass a call on. In a real collective, that failure would reach the job."""
    library = torch.library.Library("rankwise_probe", "FRAGMENT")
    library.define("echo(Tensor tensor) -> int")
    library.impl("echo", lambda tensor: 1, "CPU")
    try:
        redispatch = operator("rankwise_probe", "echo")[1]

        def hook(keys: Any, tensor: Any) -> int:
            hash(keys.raw_repr())
            return 1 + redispatch(route_of(keys).keys, tensor)

        library.impl("echo", hook, "BackendSelect", with_keyset=True)
        with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
            if torch.ops.rankwise_probe.echo(torch.empty(0, device="cpu")) != 2:
                raise RuntimeError("the dispatcher passed a kernel over")
    finally:
        library._destroy()


def reduction_of(boxed: Any) -> int | None:
    """The number of a ReduceOp, in the form that the dispatcher passes. Before torch 2.10 it cannot be read."""
    try:
        return boxed.op()
    except AttributeError:
        return None


def operator_names(namespace: str) -> set[str]:
    return {name.partition("::")[2] for name in _C._dispatch_get_all_op_names() if name.startswith(f"{namespace}::")}


def uncompiled(function: _Function) -> _Function:
    """Keeps torch.compile out of a function and all that it calls. From torch 2.7 this costs nothing per call."""
    try:
        _skip_frames(function, inner_too=True)
    except (AttributeError, TypeError):
        return _without_compiler(function)
    getattr(function, "__func__", function)._torchdynamo_disable = True  # type: ignore[union-attr]
    return function


def transparent(function: _Function) -> _Function:
    """For a wrapper of the job's own code, which torch.compile must still see."""
    try:
        _skip_frames(function, inner_too=False)
    except (AttributeError, TypeError):
        with suppress(AttributeError, TypeError):  # a wrapper that is compiled along with the job still works
            _C._dynamo.eval_frame.skip_code(function.__code__)
    return function


def run_while_compiling(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, without importing the compiler, which takes seconds."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _skip_frames(function: Callable[..., Any], inner_too: bool) -> None:
    frames = _C._dynamo.eval_frame
    inner = frames._FrameAction.SKIP if inner_too else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, inner))


def _without_compiler(function: Any) -> Any:
    """For torch 2.6. The public way comes last, since it imports the compiler, which takes seconds."""
    try:
        set_compiler = _C._dynamo.eval_frame.set_eval_frame
        set_compiler(set_compiler(None))
    except (AttributeError, TypeError):
        return torch.compiler.disable(function)

    @transparent
    @wraps(function)
    def without(*arguments: Any, **options: Any) -> Any:
        compiler = set_compiler(None)
        try:
            return function(*arguments, **options)
        finally:
            set_compiler(compiler)

    without._torchdynamo_disable = True  # type: ignore[attr-defined]
    return without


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
        """`owner` may only have inherited the name."""
        old = vars(owner).get(name)
        setattr(owner, name, new)

        def undo() -> None:
            if vars(owner).get(name) is not new:  # it has been replaced again since
                return
            if old is None:
                delattr(owner, name)
            else:
                setattr(owner, name, old)

        self._undo.append(undo)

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

    def on_spawned_interrupt(self, callback: Callable[[KeyboardInterrupt], None]) -> None:
        """A rank of `mp.spawn` swallows Ctrl-C, and ends as if it had finished."""
        module: Any = sys.modules["torch.multiprocessing.spawn"]
        run_rank = module._wrap

        @wraps(run_rank)
        def run(function: Callable[..., Any], *arguments: Any) -> Any:
            def observed(*own_arguments: Any) -> Any:
                try:
                    return function(*own_arguments)
                except KeyboardInterrupt as interrupt:
                    callback(interrupt)
                    raise

            return run_rank(observed, *arguments)

        self.replace(module, "_wrap", run)

    def on_batch(self, opened: Callable[[], None], closed: Callable[[Any], None]) -> None:
        """NCCL launches nothing between the two, and then one kernel, whose work `closed` gets."""
        self.around(ProcessGroup, "_start_coalescing", after=lambda *_: opened())
        self.around(ProcessGroup, "_end_coalescing", after=lambda work, *_: closed(work), failed=lambda: closed(None))

    def on_capture(self, capturing: Callable[[bool], None]) -> None:
        graph = torch.cuda.CUDAGraph
        self.around(graph, "capture_begin", before=lambda *_: capturing(True), failed=lambda: capturing(False))
        self.around(graph, "capture_end", after=lambda *_: capturing(False), failed=lambda: capturing(False))

    def on_profiler(self, begins: Callable[[Any], None], ended: Callable[[Any], None]) -> None:
        """Each gets the profiler. PyTorch's own begins when it is prepared, which may be steps before it starts."""
        module = torch.autograd.profiler
        beginnings = {module.profile: "_prepare_trace", module.emit_nvtx: "__enter__", module.emit_itt: "__enter__"}
        for kind, name in beginnings.items():
            self.around(kind, name, before=lambda profiler: begins(profiler) if profiler.enabled else None)
            self.around(kind, "__exit__", after=lambda _, profiler, *__: ended(profiler))

    def on_compiling(self, began: Callable[[], None], ended: Callable[[], None]) -> None:
        """Callbacks that are registered in the usual way are lost whenever the job resets the compiler."""
        handler = torch._dynamo.callback.CompilationCallbackHandler
        self.around(handler, "run_start_callbacks", before=lambda *_: began())
        self.around(handler, "run_end_callbacks", after=lambda *_: ended())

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


def shares_one_stream(group: Any) -> bool:
    """Whether NCCL puts its single sends and recvs on the group's stream, as it does when made with `device_id`."""
    return getattr(group, "bound_device_id", None) is not None and torch.__version__ >= "2.8"


def enable_timing(group: Any) -> None:
    group._enable_collectives_timing()


def duration_ms(work: Any) -> float:
    return work._get_duration()


def source_rank(work: Any) -> int:
    return work._source_rank()


def mesh_groups(mesh: Any) -> list[str]:
    """The name of each dimension's group."""
    if hasattr(mesh, "_dim_group_infos"):  # before torch 2.8
        return [name for *_, name in mesh._dim_group_infos]
    return list(getattr(mesh, "_dim_group_names", ()))


def keep_thread_state() -> bool:
    """For one of gloo's threads, whose Python state would otherwise be made and freed twice for each callback."""
    if known := bool(ctypes.pythonapi.PyGILState_Check()):
        ctypes.pythonapi.PyGILState_Ensure()
    return known


def in_backward() -> bool:
    return getattr(_C, "_current_graph_task_id", lambda: -1)() != -1


def profiler_running() -> bool:
    return getattr(torch.autograd.profiler, "_is_profiler_enabled", False)


def prepared_profilers() -> list[Any]:
    """Those that have been prepared and not stopped. Nothing in PyTorch lists them, so this searches the heap."""
    kind = torch.autograd.profiler.profile
    profilers = [found for found in gc.get_referrers(kind) if type(found) is kind and found.enabled]
    return [profiler for profiler in profilers if profiler.entered and profiler.kineto_results is None]


def profiler_config(every_thread: bool, stacks: bool) -> Any:
    """None where the default will do. `trace_only`, from torch 2.13, only shortens the pause at a window's end."""
    wanted = {"profile_all_threads": True} if every_thread else {}
    with suppress(AttributeError, TypeError):
        return _C._profiler._ExperimentalConfig(trace_only=not stacks, **wanted)
    return _C._profiler._ExperimentalConfig(**wanted) if wanted else None


def stop_profiling_this_thread() -> None:
    _C._autograd._enable_record_function(False)


def module_call() -> Callable[..., Any]:
    """What `Module.__call__` passes on to, unless the module is compiled."""
    return torch.nn.Module._call_impl


def set_module_call(function: Callable[..., Any]) -> None:
    torch.nn.Module._call_impl = function  # type: ignore[method-assign]


def is_initialised(module: torch.nn.Module) -> bool:
    return "_modules" in vars(module)


def inner_tensors(tensor: Any) -> list[Any]:
    """Those that a wrapper such as a DTensor is made of."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return []
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


def pipeline_buffers(objects: list[Any]) -> list[Any]:
    """The tensors that a pipeline's stages receive into."""
    kind = getattr(sys.modules.get("torch.distributed.pipelining.stage"), "_RecvInfo", None)
    return [getattr(found, "buffer", None) for found in objects if type(found) is kind]


class Place(NamedTuple):
    file: str
    line: int
    name: str


def event_tree(profiler: Any) -> list[Any]:
    return profiler.profiler.kineto_results.experimental_event_tree()


def allocated_address(event: Any) -> int | None:
    """None for any event but an allocation."""
    if event.tag != _C._profiler._EventType.Allocation:
        return None
    return event.extra_fields.ptr if event.extra_fields.alloc_size > 0 else None


def called_function(event: Any) -> Place | None:
    """Where the Python function of an event begins. None for any other event."""
    if event.tag != _C._profiler._EventType.PyCall:
        return None
    start = event.extra_fields.callsite
    return Place(start.file_name, start.line_number, start.function_name)


def calling_line(event: Any) -> int | None:
    """The line that a function was called from, whether it is Python's or built in."""
    kinds = _C._profiler._EventType
    return event.extra_fields.caller.line_number if event.tag in (kinds.PyCall, kinds.PyCCall) else None


def when_cuda_starts(callback: Callable[[], None]) -> None:
    torch.cuda._lazy_call(callback)


def on_out_of_memory(observer: Callable[[int, int, int, int], None]) -> None:
    """It gets the device, and the bytes that were asked for, that the process may use, and that are free."""
    _C._cuda_attach_out_of_memory_observer(observer)


def keep_allocation_history(entries: int) -> None:
    """Unwinding C++'s frames would take seconds at a dump. A history that the job keeps itself is left as it is."""
    if not getattr(_C, "_cuda_isHistoryEnabled", bool)():
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=entries)


def allocator_snapshot() -> dict[str, Any]:
    return torch.cuda.memory._snapshot()
