"""Sorts kernels and operators into families, by name."""

import re
from enum import StrEnum
from functools import lru_cache

from rankwise.traces.vocabulary import function_name


class Family(StrEnum):
    GEMM = "gemm"
    ATTENTION = "attention"
    CONVOLUTION = "convolution"
    NORM = "norm"
    ELEMENTWISE = "elementwise"
    LAYOUT = "layout_change"
    COPY = "copy"
    COMMUNICATION = "communication"
    OTHER = "other"


_SEARCHED_CHARS = 300  # with its template arguments, a kernel's name can run far longer

ARITHMETIC = (Family.GEMM, Family.ATTENTION, Family.CONVOLUTION)

POINTWISE = re.compile(
    r"aten::(?:add|sub|rsub|mul|div|neg|abs|exp|log|pow|sqrt|rsqrt|reciprocal|sin|cos|tanh|sigmoid|erf|relu|leaky_relu"
    r"|gelu|silu|elu|hardtanh|hardswish|threshold|clamp|clamp_min|clamp_max|maximum|minimum|where|masked_fill|lerp"
    r"|addcmul|addcdiv|eq|ne|lt|le|gt|ge|native_dropout|_softmax|_log_softmax)(?:_backward(?:_data)?)?_?$"
)

# These are for names in lower case, which is three times as quick as ignoring the case.
# The first match wins. A convolution may be an implicit GEMM, and a transposed convolution changes no layout.
_PATTERNS = [
    (family, re.compile(pattern))
    for family, pattern in (
        (
            Family.LAYOUT,
            r"^(?!.*(?:conv|gemm|triton_)).*(?:transpose|permute)|nc(?:d?hw)to|n(?:d?hw)cto|tensortransform",
        ),
        (Family.ELEMENTWISE, r"^triton_poi|elementwise_kernel|multi_tensor_apply"),
        (
            Family.ATTENTION,
            r"attention|attn|fmha|flash_?(?:fwd|bwd)|sdpa|mha_|_mla_|batch(?:prefill|decode)|^reduce_segments$",
        ),
        (
            Family.CONVOLUTION,
            r"conv(?!er)|[dw]grad|fprop|winograd|igemm_(?:fwd|bwd|wrw)|scudnn|im2col|col2im|bwd_weight",
        ),
        (Family.NORM, r"(?:layer|rms|batch|group|instance)_?norm|::bn_[fb]w|gammabeta|rowwisemoments"),
        (
            Family.GEMM,
            r"gemm|gemv|^cijk_|nvjet|matmul|(?:^|_|::)(?:add|b|badd?b)?mm(?:_|$)|splitkreduce|marlin|linear$"
            r"|^fused_moe_kernel|lora_(?:shrink|expand)",
        ),
        (Family.COPY, r"copy|memcpy|memset|fillbuffer|::cat$|::clone$"),
        (Family.ELEMENTWISE, r"elementwise|act_and_mul|silu|gelu|relu|swiglu|rotary|dropout|subtensorop"),
    )
]

# The experts' routing and products. The last is how TensorRT-LLM names its batched products.
_EXPERTS = re.compile(
    r"moe|expert|routing|_matmul_ogs|_finalize_matmul|bitmatrix|topk_?(?:gating|softmax|sigmoid|forward)|grouped_?topk"
    r"|group(?:ed)?_?(?:gemm|mm|problemshape)|^bmm_\w+_t\d+x\d+",
    re.IGNORECASE,
)
_SAMPLING = re.compile(r"argmax|(?<!up)(?<!down)(?<!grid_)sampl|multinomial|top_?[kp]_?(?:renorm|mask)", re.IGNORECASE)


@lru_cache(maxsize=1 << 14)
def is_expert_kernel(name: str) -> bool:
    """Whether it belongs to a mixture of experts, whatever its family."""
    return bool(_EXPERTS.search(name[:_SEARCHED_CHARS]))


def is_sampling_kernel(name: str) -> bool:
    return bool(_SAMPLING.search(name[:_SEARCHED_CHARS]))


@lru_cache(maxsize=1 << 14)
def family_of(name: str) -> Family:
    if "direct_copy" in name:
        return Family.COPY
    # What a generic launcher such as `cutlass::Kernel<...>` runs is in its template arguments.
    for text in (function_name(name), name):
        searched = text[:_SEARCHED_CHARS].lower()
        for family, pattern in _PATTERNS:
            if pattern.search(searched):
                return family
    return Family.ELEMENTWISE if POINTWISE.match(name) else Family.OTHER
