"""Which operator is in which category. In-place, `out=` and foreach variants follow."""

import math

import torch

from rankwise.parallel.rules.algebra import Category, Declaration, OpCall

_LINEAR, _ADDITIVE, _SCALED = Category.LINEAR, Category.ADDITIVE, Category.SCALAR_MULTIPLICATIVE
_INCREASING, _DECREASING = Category.MONOTONE_INCREASING, Category.MONOTONE_DECREASING


def _alpha(call: OpCall) -> float:
    return call["alpha"] if "alpha" in call.names else 1


def _casts_to_float(call: OpCall) -> bool:
    source, target = call.tensors[0].dtype, call.get("dtype") or call.tensors[0].dtype
    return source == target or (source.is_floating_point and target.is_floating_point)


def _casts_to_number(call: OpCall) -> bool:
    """An integer's sum could overflow on the way, but its order cannot."""
    return not call.tensors[0].dtype.is_floating_point and (call.get("dtype") or torch.bool).is_floating_point


def _each(names: str, *declarations: Declaration) -> dict[str, list[Declaration]]:
    return {name: list(declarations) for name in names.split()}


# Gradients are linear in the incoming gradient.
_BACKWARD = (
    "threshold_backward gelu_backward silu_backward tanh_backward sigmoid_backward native_dropout_backward "
    "leaky_relu_backward elu_backward hardtanh_backward hardsigmoid_backward hardswish_backward softplus_backward "
    "mish_backward"
)
_RISING = "asinh atan ceil erf exp exp2 expm1 floor hardsigmoid relu round sigmoid sign sinh tanh trunc"
TABLE: dict[str, list[Declaration]] = {
    **_each("clone deg2rad rad2deg", Declaration(Category.PARTIAL_PRESERVING)),
    "_to_copy": [
        Declaration(Category.PARTIAL_PRESERVING, when=_casts_to_float),
        Declaration(_INCREASING, when=_casts_to_number),
        Declaration(_LINEAR, when=_casts_to_number),
    ],
    "add": [Declaration(_ADDITIVE, factors=lambda call: (1, _alpha(call)))],
    "sub": [Declaration(_ADDITIVE, factors=lambda call: (1, -_alpha(call)))],
    "rsub": [Declaration(_ADDITIVE, factors=lambda call: (-_alpha(call), 1))],
    "mul": [Declaration(Category.MULTIPLICATIVE)],
    "div": [Declaration(_SCALED, when=lambda call: call[1] != 0)],
    "neg": [Declaration(_SCALED, factors=lambda _: (-1,))],
    "pow": [Declaration(Category.POWER)],
    "sqrt": [Declaration(Category.POWER, factors=lambda _: (0.5,))],
    **_each(_BACKWARD, Declaration(_LINEAR)),
    **_each("tril triu", Declaration(Category.PARTIAL_PRESERVING)),
    "where": [Declaration(_LINEAR, (1, 2)), Declaration(Category.MONOTONE_BINARY, (1, 2))],
    "masked_fill": [Declaration(_LINEAR, (0, 2)), Declaration(_INCREASING)],
    "fill": [Declaration(_LINEAR, (0, 1)), Declaration(_INCREASING)],
    "lerp": [Declaration(_LINEAR, (0, 1))],
    "addcmul": [Declaration(_LINEAR, (0, 1)), Declaration(_LINEAR, (0, 2))],
    "addcdiv": [Declaration(_LINEAR, (0, 1))],
    **_each(f"{_RISING} clamp hardtanh log_sigmoid_forward", Declaration(_INCREASING)),
    "leaky_relu": [Declaration(_INCREASING, when=lambda call: 0 < call[1] < math.inf)],
    "elu": [Declaration(_INCREASING, when=lambda call: call[1] > 0 and call[2] > 0 and call[3] > 0)],
    # It steps down at its threshold, by less than a float32 can show from 20 on.
    "softplus": [Declaration(_INCREASING, when=lambda call: call[1] > 0 and call[2] >= 20)],
    "threshold": [Declaration(_INCREASING, when=lambda call: call[2] <= call[1])],
    "hardshrink": [Declaration(_INCREASING, when=lambda call: call[1] >= 0)],
    "erfc": [Declaration(_DECREASING)],
    **_each("maximum clamp_min", Declaration(Category.MONOTONE_BINARY, joins="max")),
    **_each("minimum clamp_max", Declaration(Category.MONOTONE_BINARY, joins="min")),
    **_each("logaddexp logaddexp2", Declaration(Category.MONOTONE_BINARY)),
    # PyTorch lets partial values through these, and is wrong for infinities or outside their domains.
    **_each(
        "nan_to_num special_modified_bessel_i1 special_modified_bessel_k0 special_modified_bessel_k1 "
        "special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1 special_xlog1py",
        Declaration(Category.POINTWISE),
    ),
}
# The last dimensions that an operator needs whole.
WHOLE_DIMENSIONS = {"tril": 2, "triu": 2}
