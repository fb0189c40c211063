"""What the names of events mean, across eras and vendors.

Names come from PyTorch, the drivers and the kernels, so they are the same whichever profiler recorded them. Categories
are Kineto's, which a merged timeline uses too. A reader of another format goes straight to `host_role`,
`runtime_role` and `kernel_role`.
"""

import re
from functools import lru_cache

from rankwise.core.collectives import Kind
from rankwise.traces.columns import Activity, Role

# A name can be of any length, so patterns search only its start.
SEARCHED_CHARS = 500

# Categories, in lower case.
_OPERATORS = {"cpu_op", "operator", "hpu_op", ""}
_RUNTIMES = {"runtime", "glow_runtime"} | {
    f"{vendor}_{layer}" for vendor in ("cuda", "xpu", "mtia", "privateuse1") for layer in ("runtime", "driver")
}
_COPIES = {"gpu_memcpy", "gpu_memset", "memcpy", "memset"}

_STEP = re.compile(r"ProfilerStep#(\d{1,15})$")
_COMM_NOTE = re.compile(r"(?:nccl2?|ncclx|rccl|xccl|hccl|oneccl_bindings_for_pytorch|ucc):")
_HOST_COMM = re.compile(r"(?:gloo|mpi|shm):[a-z_]")
_NAMESPACED = re.compile(r"(?!autograd::engine)[A-Za-z_]\w*::")

_SYNC = re.compile(r"synchroni[sz]e|^(?:zeEventHost|urEventWait|urQueueFinish|piEventsWait|(?:cuda|hip)Free$)", re.I)
_ALLOCATOR = re.compile(
    r"(?:cuda|hip)(?:Malloc|Free|HostAlloc|MallocHost|FreeHost|HostMalloc|HostFree|MallocManaged)"
    r"|(?:cu|hip)Mem(?:Alloc|Free|Create|Release|Map|Unmap|SetAccess)(?:_v2)?"
)
_LAUNCH = re.compile(r"Launch(?:Cooperative)?Kernel|KernelLaunch|GraphLaunch")
_COPY_CALL = re.compile(r"memcpy|MemoryCopy", re.IGNORECASE)
_OTHER_LAUNCH = re.compile(r"memset|memop|launch|enqueue|append|runFunction", re.IGNORECASE)

# Searched in the function's own name. Inductor names a kernel after the operators it fused, collectives included,
# and DeepEP's layout kernel only counts tokens.
_NOT_COMM_KERNEL = re.compile(r"^triton_(?:poi|red|per|tem|for|spl)_|get_dispatch_layout|_copy_(?:in|out)")
_COMM_KERNEL = re.compile(
    r"(?:^|::|^_Z\d+)(?:nccl|rccl|msccl|hccl|hcom_|xccl|oneccl|nvshmem|rocshmem)"
    r"|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|all2all|cross_device_reduce|quick_?reduce"
    r"|deep_ep::|dpsk::ep::|\d(?:deep_ep|dpsk2ep)\d",
    re.IGNORECASE,
)
_MTIA_MARKER = re.compile(r"event_(?:record|wait)|wait_?(?:on_?)?event", re.IGNORECASE)

# The activities that Python frames, and then annotations, stand for. The first match wins.
_FRAMES = (
    (Activity.GC, re.compile(r"^Python GC|^<built-in function collect>")),
    (Activity.DATA_LOADING, re.compile(r"utils/data/dataloader\.py\(\d+\): __(?:next|iter)__")),
    (
        Activity.CHECKPOINT,
        re.compile(
            r"torch/serialization\.py\(\d+\): save$|distributed/checkpoint/state_dict_saver\.py"
            r"|safetensors/torch\.py\(\d+\): save|: _?save_(?:checkpoint|pretrained)$"
        ),
    ),
    (Activity.COMPILE, re.compile(r"_dynamo/convert_frame\.py\(\d+\): _compile$|triton/compiler/\w+\.py.*: compile$")),
)
_ANNOTATIONS = (
    (Activity.GC, re.compile(r"(?<![a-z])gc(?![a-z])|garbage.?collect", re.IGNORECASE)),
    (
        Activity.DATA_LOADING,
        re.compile(
            r"(?<![a-z])(?:data.?(?:load|fetch)|(?:load|get|next|fetch|wait.for).?(?:batch|data)(?![a-z]))", re.I
        ),
    ),
    (
        Activity.CHECKPOINT,
        re.compile(
            # Activation checkpointing is compute, and Lightning wraps every hook of its ModelCheckpoint callback.
            r"^(?!.*(?:activation|recomput|gradient|forward|backward|function|wrapper|\[callback\]))"
            r".*(?:checkpoint|ckpt|(?:torch|dcp|safetensors)\.(?:async_)?save|save.(?:model|state|pretrained))",
            re.IGNORECASE,
        ),
    ),
    (
        Activity.COMPILE,
        re.compile(
            r"\(dynamo_timed\)|^_compile\.|(?:entire_frame|backend|inductor)_compile|^compile_fx"
            r"|^(?:torch\.|re)?compil(?:e|ation)$"
        ),
    ),
)

# Operators that take 0.3 to 2 us when nothing is watching, and so measure the profiler.
GRADIENT_READY = "torch::autograd::AccumulateGrad"  # runs for each parameter, with its gradient as the input
TRIVIAL_OPERATORS = frozenset({"aten::view", "aten::as_strided", "aten::_reshape_alias", "aten::_unsafe_view"})
COPY_OPERATORS = frozenset({"aten::copy_", "aten::_to_copy", "aten::to", "aten::clone", "aten::contiguous"})


@lru_cache(maxsize=1 << 14)  # the ranks of a job share their names
def role_of(category: str, name: str) -> Role:
    category = category.lower()
    if category in _OPERATORS or category == "user_annotation":
        return host_role(name, is_annotation=category == "user_annotation")
    if category == "python_function":
        return Role.PYTHON
    if category in _RUNTIMES:
        return runtime_role(name)
    if category in _COPIES:
        return Role.MEMORY
    if category == "mtia_ccp_events" and _MTIA_MARKER.match(name):
        return Role.IGNORED
    if category == "mtia_ccp_events" and name.startswith("dma_"):
        return Role.MEMORY
    if category in ("kernel", "mtia_ccp_events"):
        return kernel_role(name)
    return Role.IGNORED


def host_role(name: str, *, is_annotation: bool) -> Role:
    """Of an operator or an annotation."""
    if _STEP.match(name):
        return Role.STEP
    if name == "record_param_comms":
        return Role.COMM_RECORD
    if name.startswith("c10d::"):
        return Role.COMM_CALL
    if _COMM_NOTE.match(name):
        return Role.COMM_NOTE
    if _HOST_COMM.match(name):
        return Role.HOST_COMM
    if is_annotation:
        return Role.ANNOTATION
    return Role.OPERATOR if _NAMESPACED.match(name) and "wait" not in name else Role.WRAPPER


def runtime_role(name: str) -> Role:
    """Of a call to a device's runtime or driver."""
    if _SYNC.search(name):
        return Role.SYNC
    if _LAUNCH.search(name):
        return Role.LAUNCH
    if _COPY_CALL.search(name):
        return Role.COPY_CALL
    if _OTHER_LAUNCH.search(name):
        return Role.OTHER_LAUNCH
    return Role.RUNTIME


def kernel_role(name: str) -> Role:
    return Role.COMM if is_comm_kernel(name) else Role.COMPUTE


@lru_cache(maxsize=1 << 14)
def function_name(kernel: str) -> str:
    """A kernel's name without its return type, template arguments and parameters."""
    return re.split(r"[<(]", kernel.removeprefix("void ").replace("(anonymous namespace)::", ""), maxsplit=1)[0]


def is_comm_kernel(kernel: str) -> bool:
    name = function_name(kernel)
    return bool(_COMM_KERNEL.search(name)) and not _NOT_COMM_KERNEL.search(name)


@lru_cache(maxsize=1 << 14)
def activity_of(role: Role, name: str) -> Activity | None:
    """The activity that an event of this role and name is, if any."""
    if role in (Role.RUNTIME, Role.SYNC):
        return Activity.ALLOCATOR if _ALLOCATOR.fullmatch(name) else None
    if role is Role.OPERATOR and name.startswith(("aten::", "c10d")):
        return None
    if role not in (Role.PYTHON, Role.ANNOTATION, Role.WRAPPER, Role.OPERATOR):
        return None
    patterns = _FRAMES if role is Role.PYTHON else _ANNOTATIONS
    return next((activity for activity, pattern in patterns if pattern.search(name[:SEARCHED_CHARS])), None)


def step_number(name: str) -> int | None:
    found = _STEP.match(name)
    return int(found[1]) if found else None


def is_autograd_node(name: str) -> bool:
    return name.startswith("autograd::engine::")


def is_built_in(operator: str) -> bool:
    return operator.startswith("aten::")


def is_collective_wait(name: str) -> bool:
    return name.endswith("c10d_functional::wait_tensor")


def is_send_recv(kernel: str) -> bool:
    return "SendRecv" in kernel


def gloo_transfer(kind: Kind) -> Kind:
    """The kind of event that gloo's thread shows for a call."""
    return Kind.ALL_REDUCE if kind is Kind.REDUCE_SCATTER else kind


def copies_to_host(name: str) -> bool:
    return "DtoH" in name or "D2H" in name or "D2M" in name


def _category_of(role: Role) -> str:
    if role in (Role.STEP, Role.ANNOTATION, Role.COMM_NOTE, Role.HOST_COMM):
        return "user_annotation"
    if role in (Role.RUNTIME, Role.SYNC, Role.LAUNCH, Role.COPY_CALL, Role.OTHER_LAUNCH):
        return "cuda_runtime"
    if role in (Role.COMPUTE, Role.COMM):
        return "kernel"
    if role is Role.PYTHON:
        return "python_function"
    if role is Role.MEMORY:
        return "gpu_memcpy"
    return "cpu_op"


# By role: today's category, for writing events out again.
CATEGORIES = [_category_of(role) for role in Role]
