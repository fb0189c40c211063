"""The Triton kernels against float64, or their speed beside their peers. Arguments: accuracy or speed, and DEVICE."""

import importlib.util
import statistics
import sys
import time
import traceback

import torch
import torch.nn.functional as F

from benchmarks.gpu_check.running import report
from rankwise import kernels
from tests import kernel_cases as cases


def attempt(name, work):
    try:
        report(**{name: work()})
    except Exception:
        report(**{name: {"error": traceback.format_exc(limit=-3)[-1500:]}})


def accuracy(device):
    """Each case compiles its kernels, so the likeliest in use come first."""
    # On a CPU this is Triton's interpreter, which is slow and has a wrong bfloat16.
    dtypes = (torch.bfloat16, torch.float32, torch.float16) if device == "cuda" else (torch.float32,)
    for dtype in dtypes:
        for name, case in {
            "norms": lambda dtype=dtype: cases.norms(dtype, device, (4, 1030)),
            "losses": lambda dtype=dtype: cases.losses(dtype, device, (2, 10, 37), every=False),
            "grouped_gemm": lambda dtype=dtype: cases.groups(dtype, device, [0, 35, 0, 1, 16, 3], 37, 70),
        }.items():
            tolerance = {"within": cases.TOLERANCE[dtype]}
            attempt(f"{name} {str(dtype).removeprefix('torch.')}", lambda case=case, own=tolerance: case() or own)


def forward_and_backward_ms(function, inputs):
    device, times = inputs[0].device, []
    for _ in range(13):
        fresh = [
            value.detach().clone().requires_grad_(value.is_floating_point()) for value in inputs
        ]  # Liger overwrites
        if device.type == "cuda":
            torch.cuda.synchronize()
        began = time.perf_counter()
        output = function(*fresh)
        output.backward(torch.ones_like(output))
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return round(1000 * statistics.median(times[3:]), 4)


def operations(device):
    """By name: the inputs, ours, PyTorch's, and Liger-Kernel's as a function of its module."""
    rows, width, words, dtype = (8192, 4096, 32768, torch.bfloat16) if device == "cuda" else (16, 32, 64, torch.float32)

    def values(*shape):
        return torch.randn(shape, device=device, dtype=dtype)

    x, weight, target = values(rows, width), values(width), torch.randint(words, (rows,), device=device)
    ends = torch.arange(1, 9, device=device, dtype=torch.int32) * (rows // 8)
    return {
        "rms_norm": (
            [x, weight],
            kernels.rms_norm,
            lambda x, weight: F.rms_norm(x, (width,), weight, 1e-6),
            lambda liger: lambda x, weight: liger.liger_rms_norm(x, weight, 1e-6),
        ),
        "cross_entropy": (
            [values(rows, words), target],
            kernels.cross_entropy,
            lambda logits, target: F.cross_entropy(logits.float(), target),
            lambda liger: liger.liger_cross_entropy,
        ),
        "linear_cross_entropy": (
            [x, values(words, width), target],
            kernels.linear_cross_entropy,
            lambda x, head, target: F.cross_entropy(F.linear(x, head).float(), target),
            lambda liger: liger.liger_fused_linear_cross_entropy,
        ),
        "layer_norm": (
            [x, weight, values(width)],
            kernels.layer_norm,
            lambda x, weight, bias: F.layer_norm(x, (width,), weight, bias),
            lambda liger: lambda x, weight, bias: liger.liger_layer_norm(x, weight, bias, 1e-5),
        ),
        "grouped_gemm": (
            [x, values(8, width, width // 4)],
            lambda x, experts: kernels.grouped_gemm(x, experts, ends),
            lambda x, experts: torch.cat([part @ expert for part, expert in zip(x.chunk(8), experts, strict=True)]),
            None,
        ),
    }


def speed(device):
    """Milliseconds for a forward and a backward pass. Compiling is slow, so that peer comes after all the rest."""
    table = operations(device)
    has_liger = device == "cuda" and importlib.util.find_spec("liger_kernel")
    for name, (inputs, ours, eager, from_liger) in table.items():
        for peer, function in {"rankwise": ours, "eager": eager}.items():
            attempt(f"{name} {peer}", lambda function=function, own=inputs: forward_and_backward_ms(function, own))
        if has_liger and from_liger:

            def with_liger(choose=from_liger, inputs=inputs):
                module = importlib.import_module("liger_kernel.transformers.functional")
                return forward_and_backward_ms(choose(module), inputs)

            attempt(f"{name} liger", with_liger)
    for name, (inputs, _, eager, _) in table.items():
        compiled = torch.compile(eager, backend="inductor" if device == "cuda" else "aot_eager")
        attempt(f"{name} compiled", lambda function=compiled, own=inputs: forward_and_backward_ms(function, own))


if __name__ == "__main__":
    {"accuracy": accuracy, "speed": speed}[sys.argv[1]](sys.argv[2])
