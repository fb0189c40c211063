"""What the Python frames and annotations above an operator say about it."""

import re
import sys
from functools import lru_cache

from rankwise.core.text import short_name

_FRAME = re.compile(r"(.+?)\.py\(\d+\): ")
_PLACED_FRAME = re.compile(r"(?:.*/)?([^/]+\.py)\((\d+)\): (.+)")
_PLUMBING = sys.stdlib_module_names | {"torch", "triton", "typing_extensions"}
_OPTIMIZER = re.compile(
    r"^Optimizer\.|^torch/optim/|^aten::_fused_(?:adam|sgd|adagrad)|clip_grad"
    r"|^[#\W]*optim(?:i[sz]er)?(?:[._ ]step)?[#\W]*$",
    re.IGNORECASE,
)
_WAITING_CALL = re.compile(r"(?:^<built-in (?:method|function) |\): )_?(?:wait|barrier|poll|acquire)(?![a-z])")
_GRADIENTS = re.compile(r"^autograd::engine::|[Bb]ackward|(?<![a-z])(?:bwd|[dw]grad)")
_BACKWARD = re.compile(r"^autograd::engine::|Backward\d*$|^[#\W]*(?:backward|bwd)(?:[_ ]pass)?[#\W]*$")


def module_class(name: str) -> str | None:
    """`Linear` from `nn.Module: Linear_12`."""
    return re.sub(r"_\d+$", "", name.removeprefix("nn.Module: ")) if name.startswith("nn.Module: ") else None


def function_and_place(name: str) -> str | None:
    """`load (data.py:12)` from `app/data.py(12): load`. None for a built-in or a module's frame."""
    found = _PLACED_FRAME.fullmatch(name[:500])
    return short_name(f"{found[3]} ({found[1]}:{found[2]})", 100) if found else None


def is_waiting_call(name: str) -> bool:
    """Whether a frame is of a function that, by its name, waits for something else."""
    return bool(_WAITING_CALL.search(name[:500]))


def is_user_frame(name: str) -> bool:
    """Whether a frame is outside PyTorch and the standard library."""
    found = _FRAME.match(name[:500])
    if not found or name.startswith("<"):
        return False
    path = re.split(r"(?:site|dist)-packages/|/lib/python3\.\d+/(?!site|dist)", found[1])[-1]
    return path.partition("/")[0] not in _PLUMBING


@lru_cache(maxsize=1 << 14)
def is_optimizer(name: str) -> bool:
    return bool(_OPTIMIZER.search(name[:500]))


def is_backward(name: str) -> bool:
    return not name.startswith("nn.Module") and bool(_BACKWARD.search(name[:500]))


@lru_cache(maxsize=1 << 14)
def computes_gradients(name: str) -> bool:
    """Looser than `is_backward`: also an operator or a kernel that only a backward pass runs."""
    return bool(_GRADIENTS.search(name[:500]))


def updates_weights(name: str) -> bool:
    return is_optimizer(name) and "zero_grad" not in name


def is_graph_launch(name: str) -> bool:
    return "GraphLaunch" in name
