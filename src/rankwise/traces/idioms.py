"""Runs of PyTorch's operators that one of rankwise's remedies can replace.

A thread's outermost operators and autograd nodes are written as one letter each, and an idiom is a regular expression
over those. Operators have small letters and their backward nodes have capitals. For example,
`x * rsqrt(x.pow(2).mean() + eps) * weight` runs pow, mean, add, rsqrt, mul and mul. That is `puarmm`, an RMS norm.
"""

import re
from collections.abc import Iterator
from enum import IntEnum


class Idiom(IntEnum):
    RMS_NORM = 0
    LAYER_NORM = 1
    CROSS_ENTROPY = 2
    BIAS_ADD = 3  # an all-reduce, and then an add
    GATHERED_MOMENT = 4  # DTensor gathers a whole tensor for its variance
    EARLY_REDUCTION = 5  # DTensor reduces a partial sum that could have passed the operator


OTHER = "_"  # any operator without a letter
PASSED_OVER = " "  # taken out before matching, so that it does not break a run
_OPERATORS = {
    "t": "to type_as",
    "p": "pow square",
    "m": "mul mul_",
    "u": "mean",
    "a": "add add_",
    "s": "sub",
    "r": "rsqrt sqrt",
    "d": "div",
    "v": "var std",
    "q": "rms_norm",
    "c": "cross_entropy_loss",
    "l": "log_softmax",
    "n": "nll_loss_nd",
}
_NODES = {
    "ToCopy": "T",
    "Pow": "P",
    "Mul": "M",
    "Mean": "U",
    "Add": "A",
    "Sub": "S",
    "Rsqrt": "R",
    "Sqrt": "R",
    "Div": "D",
    "Var": "V",
    "Std": "V",
    "NllLoss": "N",
    "LogSoftmax": "L",
}
_LETTERS = {
    **{f"aten::{name}": letter for letter, names in _OPERATORS.items() for name in names.split()},
    **dict.fromkeys(("c10d::allreduce_", "_c10d_functional::all_reduce", "_c10d_functional::all_reduce_"), "g"),
    "_c10d_functional::_wrap_tensor_autograd": PASSED_OVER,
    "autograd::engine::evaluate_function: torch::autograd::AccumulateGrad": PASSED_OVER,
}
_NODE = re.compile(r"autograd::engine::evaluate_function: (\w+)Backward\d$")

# Autograd runs a forward pass's nodes in reverse, so each idiom has a mirror image in capitals.
_PATTERN = re.compile(
    rf"(?!{OTHER})(?:"  # most letters are this one, and ruling it out first is ten times as quick
    r"(?P<LAYER_NORM>t?u[sm]{0,2}(?:[pm]u|v)[sm]{0,2}a?r?a?s?[md]m?a?t?|T?A?[MD][MDARS]{1,6}(?:U[PM]|V)[MS]{0,2}UT?)"
    r"|(?P<RMS_NORM>q|t?[pm]ua?ra?t?[md](?:t{0,2}a?m)?t?|T?(?:MA?T{0,2})?[MD]T?A?RA?U[PM]T?)"
    r"|(?P<CROSS_ENTROPY>c|l.?n|NL)"
    r"|(?P<BIAS_ADD>ga)"
    r")"
)
# These count only with that operator inside. Without it, the norm has one kernel, and the loss has another layout
# or probabilities for its targets.
MUST_HOLD = {"q": "aten::pow", "c": "aten::nll_loss", "n": "aten::nll_loss"}
# A trace with none of these has no idiom.
REQUIRED_OPERATORS = frozenset({"aten::mean", "aten::nll_loss", "_c10d_functional::wait_tensor", "c10d::allreduce_"})

DTENSOR_DISPATCH = "PythonSubclass"
MOMENTS = frozenset({"aten::std", "aten::var"})
# PyTorch reduces a partial sum before these, and the sharding rules need not.
PASS_A_SUM = frozenset(
    f"aten::{name}"
    for name in (
        *("clone", "deg2rad", "rad2deg", "tril", "triu", "where", "masked_fill", "lerp", "addcmul", "addcdiv"),
        *(f"{forward}_backward" for forward in ("threshold", "gelu", "silu", "tanh", "sigmoid", "native_dropout")),
    )
)


def letter_of(name: str) -> str:
    node = _NODE.match(name)
    return _NODES.get(node[1], OTHER) if node else _LETTERS.get(name, OTHER)


def only_allocates(name: str) -> bool:
    """Of the loss's events, the one that fills a fresh tensor with zeros and does next to nothing else."""
    return letter_of(name) == "N"


def idioms_in(letters: str) -> Iterator[tuple[Idiom, int, int]]:
    """Each idiom, with the position of its first letter and the one after its last."""
    for found in _PATTERN.finditer(letters):
        yield Idiom[str(found.lastgroup)], *found.span()
