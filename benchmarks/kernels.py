"""Forward plus backward of each kernel, beside eager PyTorch, torch.compile and, on a GPU, Liger-Kernel.

    python -m benchmarks.kernels [--device cuda] [--only rms_norm] [--threads 1]

On a CPU it runs under both of glibc's allocator settings. On a GPU, `pip install liger-kernel` adds that peer. Inputs
and gradients are made beforehand, and the contenders take turns.

Targets: RMSNorm is 3 times as fast as eager and 1.4 times as fast as torch.compile, cross-entropy is twice as fast,
and LayerNorm and the grouped product are no slower. Linear cross-entropy peaks at a quarter of eager's memory or
less. LayerNorm's bfloat16 weight gradient is within 0.3%.
"""

import argparse
import os
import resource
import subprocess
import sys
import time
from importlib.util import find_spec
from statistics import median

import torch
import torch.nn.functional as F

from rankwise import kernels

RETAINED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
SHAPES = {
    "rms_norm": [(1024, 1024), (4096, 4096)],
    "layer_norm": [(1024, 1024), (4096, 4096)],
    "cross_entropy": [(512, 32000)],
    "linear_cross_entropy": [(4096, 512, 32000)],
    "grouped_gemm": [(256, 4, 128, 128), (512, 8, 256, 256), (1024, 64, 256, 512), (4096, 8, 1024, 1024)],
}


def contenders(name, shape, device, dtype):
    """The inputs, and functions of them by who made each."""

    def values(*size):
        return torch.randn(size, device=device, dtype=dtype, requires_grad=True)

    liger = None
    if device != "cpu" and find_spec("liger_kernel"):
        from liger_kernel.transformers import functional as liger
    rows, width = shape[0], shape[-1]
    target = torch.randint(width, (rows,), device=device)
    more = {}
    if name == "rms_norm":
        inputs, eager = [values(*shape), values(width)], lambda x, w: F.rms_norm(x, (width,), w, 1e-6)
        ours, theirs = kernels.rms_norm, lambda x, w: liger.liger_rms_norm(x, w, 1e-6, in_place=False)
    elif name == "layer_norm":
        inputs, eager = [values(*shape), values(width), values(width)], lambda x, w, b: F.layer_norm(x, (width,), w, b)
        ours, theirs = kernels.layer_norm, lambda x, w, b: liger.liger_layer_norm(x, w, b, 1e-5)
    elif name == "cross_entropy":  # Liger's overwrites the logits, which changes no later timing
        inputs, eager = [values(*shape)], lambda x: F.cross_entropy(x, target)
        ours, theirs = lambda x: kernels.cross_entropy(x, target), lambda x: liger.liger_cross_entropy(x, target)
    elif name == "linear_cross_entropy":
        inputs, eager = (
            [values(*shape[:2]), values(width, shape[1])],
            lambda x, w: F.cross_entropy(F.linear(x, w), target),
        )
        inputs[1].data.mul_(0.02)
        ours = lambda x, w: kernels.linear_cross_entropy(x, w, target)  # noqa: E731
        theirs = lambda x, w: liger.liger_fused_linear_cross_entropy(x, w, target)  # noqa: E731
        chunked = torch.nn.LinearCrossEntropyOptions()
        more["F.linear_cross_entropy"] = lambda x, w: F.linear_cross_entropy(x, w, target)
        more["the same, chunked"] = lambda x, w: F.linear_cross_entropy(x, w, target, options=chunked)
    else:  # uneven groups, of which one is empty
        ends = torch.randint(rows, (shape[1] - 2,), generator=torch.Generator().manual_seed(0)).sort().values.tolist()
        offs = torch.tensor([ends[0], *ends, rows], dtype=torch.int32, device=device)
        inputs, eager = [values(rows, shape[2]), values(*shape[1:])], lambda x, w: F.grouped_mm(x, w, offs=offs)
        ours, liger = lambda x, w: kernels.grouped_gemm(x, w, offs), None
    if device != "cpu" or name not in ("linear_cross_entropy", "grouped_gemm"):
        more["compile"] = torch.compile(eager, dynamic=False)
    return inputs, {"rankwise": ours, "eager": eager} | more | ({"Liger": theirs} if liger else {})


def step(function, inputs, grad, device):
    """Seconds, by the device's own clock on a GPU."""
    if device == "cpu":
        began = time.perf_counter()
        torch.autograd.grad(function(*inputs), inputs, grad)
        return time.perf_counter() - began
    began, ended = (torch.Event(device, enable_timing=True) for _ in range(2))
    began.record()
    torch.autograd.grad(function(*inputs), inputs, grad)
    ended.record()
    ended.synchronize()
    return began.elapsed_time(ended) / 1000


def timings(options, dtype):
    for name in options.only or SHAPES:
        for shape in SHAPES[name]:
            inputs, functions = contenders(name, shape, options.device, dtype)
            grad = torch.randn_like(functions["rankwise"](*inputs))
            times, began = {who: [] for who in functions}, None
            while len(times["eager"]) < 4 or (time.perf_counter() - began < 4 and len(times["eager"]) < 300):
                for who, function in functions.items():
                    times[who].append(step(function, inputs, grad, options.device))
                began = began or time.perf_counter()
            ours, *_ = medians = [median(own[1:]) for own in times.values()]
            peers = [f"{who} {own / ours:.2f}x" for who, own in zip(times, medians, strict=True)][1:]
            print(f"  {name} {shape}: {1000 * ours:.2f} ms; against {', '.join(peers)}", flush=True)


def peak(who, options, dtype):
    """Megabytes beyond the inputs, gradients included."""
    for shape in ((64, 32, 100), *SHAPES["linear_cross_entropy"]):  # the first loads the code
        inputs, functions = contenders("linear_cross_entropy", shape, options.device, dtype)
        if options.device == "cpu":
            before = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()  # noqa: SIM115, PTH123
        else:
            torch.accelerator.reset_peak_memory_stats()
            before = torch.accelerator.memory_allocated()
        step(functions[who], inputs, None, options.device)
    on_cpu = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return ((on_cpu if options.device == "cpu" else torch.accelerator.max_memory_allocated()) - before) / 1e6


def layer_norm_error(device):
    x, grad = (torch.randn(4096, 1024, device=device).bfloat16() for _ in range(2))

    def gradient(function, dtype):
        weight = torch.ones(1024, dtype=dtype, device=device, requires_grad=True)
        return torch.autograd.grad(function(x.to(dtype), weight), weight, grad.to(dtype))[0].double()

    true = gradient(lambda x, w: F.layer_norm(x, (1024,), w), torch.float64)
    for who, function in (("rankwise", kernels.layer_norm), ("eager", lambda x, w: F.layer_norm(x, (1024,), w))):
        print(f"  {who}: {(gradient(function, torch.bfloat16) - true).norm() / true.norm():.2%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", action="append", choices=SHAPES)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--part", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    if options.part:
        timings(options, dtype) if options.part == "time" else print(
            f"  {options.part}: {peak(options.part, options, dtype):.0f} MB"
        )
        return

    def part(name, settings):
        subprocess.run(
            [sys.executable, "-m", "benchmarks.kernels", *sys.argv[1:], "--part", name],
            env=os.environ | settings,
            check=True,
        )

    for title, settings in {"default": {}, **({"retained": RETAINED} if options.device == "cpu" else {})}.items():
        print(f"{dtype} on {options.device}, {options.threads} thread(s), {title} allocator", flush=True)
        part("time", settings)
    if "linear_cross_entropy" in (options.only or SHAPES):
        print("Peak memory of linear_cross_entropy", flush=True)
        for who in contenders("linear_cross_entropy", (4, 4, 4), options.device, dtype)[1]:
            part(who, {})
    if "layer_norm" in (options.only or SHAPES):
        print("Error of layer_norm's bfloat16 weight gradient at 4,096 rows")
        layer_norm_error(options.device)


if __name__ == "__main__":
    main()
