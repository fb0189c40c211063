"""What an NVTX range's text means.

Under `emit_nvtx`, PyTorch writes each operator and each `record_function` as, for example,
`aten::mm, seq = 7, op_id = 31, sizes = [[8, 4], [4, 2]], input_op_ids = [(29,0), (0,-1)]`. Any part after the name may
be missing. Any other range is an annotation.
"""

import re
from typing import NamedTuple

from rankwise.traces.columns import Role
from rankwise.traces.values import whole_number
from rankwise.traces.vocabulary import host_role

# NVTX does not tell an operator from a `record_function`. An operator's name is like `aten::mm`, with no remark.
_OPERATOR = re.compile(
    r"[a-z_]\w*(?:::\w+)+$|autograd::engine::|triton_\w+$|Compiled(?:Function|FxGraph)|\w+Backward\d*$"
)
# What Nsight's `--pytorch=functions-trace` calls them, and what PyTorch's own annotations do.
_OPTIMIZER_STEP = re.compile(r"torch\.optim\.(\w+)\.step")
_BACKWARD = "torch.autograd.backward"
_SEQUENCE_LIMIT = 10**18


class RangeText(NamedTuple):
    name: str
    sequence: int  # autograd's, or -1
    shapes: str  # as JSON, or empty


def parse_range(text: str) -> RangeText:
    text, _, shapes = text.partition(", input_op_ids = ")[0].partition(", sizes = ")
    name, _, sequence = text.partition(", op_id = ")[0].partition(", seq = ")
    number = whole_number(sequence, _SEQUENCE_LIMIT) if sequence else None
    return RangeText(name, -1 if number is None else number, shapes)


def name_and_role(name: str, *, is_differentiated: bool) -> tuple[str, Role]:
    """The name as PyTorch's profiler would have it."""
    if optimizer := _OPTIMIZER_STEP.fullmatch(name):
        name = f"Optimizer.step#{optimizer[1]}.step"
    elif name == _BACKWARD:
        name = "backward"
    return name, host_role(name, is_annotation=not (is_differentiated or _OPERATOR.match(name)))
