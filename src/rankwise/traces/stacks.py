"""What the Python frames and annotations above an operator say about it."""

import re
import sys
from functools import lru_cache

from rankwise.core.text import short_name
from rankwise.traces.vocabulary import SEARCHED_CHARS

MODULE_PREFIX = "nn.Module: "
_MOST_PLACE_CHARS = 100
_FRAME = re.compile(r"(.+?)\.py\(\d+\): ")
_PLACED_FRAME = re.compile(r"(?:.*/)?([^/]+\.py)\((\d+)\): (.+)")
_LIBRARY_FOLDER = re.compile(r"(?:site|dist)-packages/|/lib/python3\.\d+/(?!site|dist)")
_FRAMEWORK_PACKAGES = sys.stdlib_module_names | {"torch", "triton", "typing_extensions"}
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
    if not name.startswith(MODULE_PREFIX):
        return None
    return re.sub(r"_\d+$", "", name.removeprefix(MODULE_PREFIX))


def function_and_place(name: str) -> str | None:
    """`load (data.py:12)` from `app/data.py(12): load`. None for a built-in or a module's frame."""
    found = _PLACED_FRAME.fullmatch(name[:SEARCHED_CHARS])
    if not found:
        return None
    file, line, function = found.groups()
    return short_name(f"{function} ({file}:{line})", _MOST_PLACE_CHARS)


def is_waiting_call(name: str) -> bool:
    """Whether a frame is of a function that, by its name, waits for something else."""
    return bool(_WAITING_CALL.search(name[:SEARCHED_CHARS]))


def is_user_frame(name: str) -> bool:
    """Whether a frame is outside PyTorch and the standard library."""
    found = _FRAME.match(name[:SEARCHED_CHARS])
    if not found or name.startswith("<"):
        return False
    import_path = _LIBRARY_FOLDER.split(found[1])[-1]
    package = import_path.partition("/")[0]
    return package not in _FRAMEWORK_PACKAGES


@lru_cache(maxsize=1 << 14)
def is_optimizer(name: str) -> bool:
    return bool(_OPTIMIZER.search(name[:SEARCHED_CHARS]))


def is_backward(name: str) -> bool:
    return not name.startswith("nn.Module") and bool(_BACKWARD.search(name[:SEARCHED_CHARS]))


@lru_cache(maxsize=1 << 14)
def computes_gradients(name: str) -> bool:
    """Looser than `is_backward`: also an operator or a kernel that only a backward pass runs."""
    return bool(_GRADIENTS.search(name[:SEARCHED_CHARS]))


def updates_weights(name: str) -> bool:
    return is_optimizer(name) and "zero_grad" not in name


def is_graph_launch(name: str) -> bool:
    return "GraphLaunch" in name
