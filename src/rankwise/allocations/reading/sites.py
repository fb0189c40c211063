"""Tells from a stack what the program was doing.

A stack is read from the outside in, and the innermost frame that says something decides. So an optimiser's closure
that runs the model is a forward pass, and a module that is called during the backward pass is a recomputation.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec

from rankwise.allocations.history import Phase, Site
from rankwise.core.stacks import is_own_file, short_frame, source_line
from rankwise.core.text import printable
from rankwise.records.memory_notes import Category, HeldTensor
from rankwise.traces.vocabulary import SEARCHED_CHARS

_MOST_BYTES = 2**50


class Frame(NamedTuple):
    """A function of Python's or, with no file, an operator, an annotation or a module's call."""

    name: str
    file: str = ""
    line: int = 0
    module: str = ""  # the module that is called here


# These are searched in `file:name`.
_BACKWARD = re.compile(
    r"^:autograd::engine|torch/(?:_tensor|autograd/\w+)\.py:(?:backward|grad|_engine_run_backward)$"
    r"|:(?:backward|_pre_backward|post_backward|unpack_hook|_root_post_backward_final_callback)$|^:FSDP::\w+_backward"
)
_FORWARD = re.compile(r":(?:forward|_call_impl|training_step|(?:wrap_)?closure)$")
_OPTIMIZER = re.compile(r"^:Optimizer\.step|(?:^|/)optim/(?!lr_sched)|clip_grad|:optimizer[._]step$")
_HOLDS = (
    (
        Category.PARAMETERS,
        re.compile(
            r"torch/nn/modules/\w+\.py:(?:__init__|_apply|to|to_empty|cuda)$|:from_pretrained$|/_fully_shard\.py:fully"
            r"|/_fsdp_param\.py:(?:_init_sharded_param|init_all_gather_outputs|alloc_storage)"
            r"|/_flat_param\.py:(?:_alloc_padded_unsharded|flatten_tensors|_get_shard)|^:FSDP::all_gather_copy_out"
        ),
    ),
    (
        Category.COMMUNICATION,
        re.compile(
            r"torch/distributed/(?:distributed_c10d|_functional_collectives)\.py|torch/nn/parallel/distributed\.py"
            r"|/_fsdp_collectives\.py:foreach_(?:all_gather|reduce)$|^:FSDP::(?:all_gather|post_backward_reduce)\b"
            r"|/pipelining/stage\.py:(?:_make_tensor_from_meta|_prepare_\w+_infra)|^:(?:_?c10d\w*::|gloo:|nccl:)"
        ),
    ),
    (Category.TEMPORARIES, re.compile(r":_(?:multi|single)_tensor_adam")),
    (Category.OTHER, re.compile(r"^:cuBLAS workspace")),
)
_TAKES_GRADIENTS = re.compile(r"AccumulateGrad|^:FSDP::post_backward_reduce|_fsdp_collectives\.py:foreach_reduce")
_LOSS = re.compile(r"(?:^:aten::|functional\.py:)(?:cross_entropy|_?log_softmax|nll_loss)")
_SHARDED = re.compile(r"^:FSDP::|/fsdp/|zero_redundancy|ZeroRedundancy|deepspeed/runtime/zero|distrib_optimizer")
_PIPELINE = re.compile(r"/pipelining/|/pipeline_parallel/|deepspeed/runtime/pipe|^:(?:Forward|Backward) \d")
_LINEAR = re.compile(r"torch/nn/modules/linear\.py:forward")


class _Meaning(NamedTuple):
    phase: Phase | None
    holds: Category | None
    is_own: bool
    operator: str
    flags: tuple[bool, bool, bool, bool]  # the last four fields of `Site`


@lru_cache(maxsize=1 << 14)
def _meaning(file: str, name: str) -> _Meaning:
    text = f"{file[-SEARCHED_CHARS:]}:{name[:SEARCHED_CHARS]}"
    phases = ((Phase.BACKWARD, _BACKWARD), (Phase.FORWARD, _FORWARD), (Phase.OPTIMIZER, _OPTIMIZER))
    is_operator = not file and "::" in name and not name.startswith(("autograd::", "torch::autograd", "FSDP::"))
    return _Meaning(
        phase=next((phase for phase, pattern in phases if pattern.search(text)), None),
        holds=next((category for category, pattern in _HOLDS if pattern.search(text)), None),
        is_own=bool(file) and is_own_file(file),
        operator="aten::linear" if _LINEAR.search(text) else name if is_operator else "",
        flags=(
            bool(_TAKES_GRADIENTS.search(text)),
            bool(_LOSS.search(text)),
            bool(_SHARDED.search(text)),
            bool(_PIPELINE.search(text)),
        ),
    )


def site_of(stack: Sequence[Frame], has_lines: bool) -> Site:
    """`stack` has the outermost frame first. Without `has_lines`, a frame's line is where its function begins."""
    phase, holds, line, operator = Phase.NONE, None, "", ""
    modules, frames, flags = [], [], []
    for frame in stack:
        meaning = _meaning(frame.file, frame.name)
        entered = Phase.FORWARD if frame.module else meaning.phase
        if entered is Phase.FORWARD and phase in (Phase.BACKWARD, Phase.RECOMPUTE):
            entered = Phase.RECOMPUTE
        phase = phase if entered is None else entered
        if meaning.holds or meaning.is_own or entered in (Phase.FORWARD, Phase.BACKWARD):
            holds = meaning.holds
        if frame.module:
            modules.append(frame.module)
        if meaning.is_own:
            line = shown(
                source_line(frame.file, frame.line if has_lines else frame.line and f"{frame.line}+", frame.name)
            )
            frames.append(short_frame(line if has_lines else shown(source_line(frame.file, 0, frame.name))))
            operator = ""
        elif frame.module:
            frames.append(frame.module)
        operator = operator or shown(meaning.operator)
        flags.append(meaning.flags)
    return Site(phase, holds, line, operator, tuple(modules), tuple(frames), *map(any, zip(*flags, strict=True)))


def shown(text: str) -> str:
    return printable(text[-SEARCHED_CHARS:])


def held_tensors(listed: object) -> list[HeldTensor] | None:
    """A census from a file, or None if there is none that can be used."""
    try:
        tensors = msgspec.convert(listed, list[HeldTensor])
    except msgspec.ValidationError:
        return None
    return [tensor for tensor in tensors if 0 < tensor.size_bytes < _MOST_BYTES and 0 <= tensor.address < 2**63]


def site_of_tensor(tensor: HeldTensor) -> Site:
    modules = tuple(filter(None, shown(tensor.modules).split("/")))
    return Site(holds=tensor.category, modules=modules, frames=modules)


class Sites(dict[Site, int]):
    """Numbers the distinct sites of a history."""

    def __init__(self) -> None:
        super().__init__({Site(): 0})

    def __missing__(self, site: Site) -> int:
        self[site] = number = len(self)
        return number
