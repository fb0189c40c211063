"""Compiles every configuration of the Triton kernels ahead of time, with no GPU, and fails if one spills.

    python -m benchmarks.compile_kernels [--largest]

The launches are the real ones, on tensors with no memory, so Triton specialises them as it would on a device: once with
widths that are multiples of 16, and once with odd ones.
"""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
from collections import Counter
from multiprocessing import Pool

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from rankwise.kernels.entropy import gpu as entropy
from rankwise.kernels.grouped import gpu as grouped
from rankwise.kernels.norm import gpu as norm

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
SHARED_BYTES = 64 << 10  # gfx942's, the least of the three
LAUNCHES = []


def record(kernel, _grid, *arguments, **constants):
    if isinstance(kernel, triton.runtime.Autotuner):
        configs = grouped.fitting(kernel.configs, dict(zip(kernel.arg_names, arguments, strict=False)))
        LAUNCHES.extend((kernel.fn, arguments, constants | each.all_kwargs()) for each in configs)
    else:
        LAUNCHES.append((kernel, arguments, constants))


def collect(largest):
    norm.launch = entropy.launch = grouped.launch = record
    torch.set_default_device("meta")
    wide, rows = torch.float32, 64
    dtypes = [torch.bfloat16] if largest else [wide, torch.bfloat16, torch.float16]
    for dtype, less in itertools.product(dtypes, [0] if largest else [0, 1]):
        widths = [*(each[0] for each in norm.TILES), 2 * norm.TILES[-1][0]][-2 if largest else 0 :]
        for width, out, centred in itertools.product(
            widths, {dtype} if largest else dict.fromkeys((dtype, wide)), (True, False)[: 2 - largest]
        ):
            x, y = (torch.empty(rows, width - less, dtype=own) for own in (dtype, out))
            scale, statistics = torch.empty(width - less), torch.empty(rows, 2)
            norm.forward(x, scale, scale if centred else None, y, statistics, 1e-6, False)
            norm.backward(y, x, scale, statistics, x, centred, False)
        for (columns, _), weighted, smoothing in list(itertools.product(entropy.TILES, (False, True), (0.0, 0.1)))[
            -1 if largest else 0 :
        ]:
            logits, each_row = torch.empty(rows, 4 * columns - less, dtype=dtype), torch.empty(rows)
            common = (logits, each_row.long(), each_row if weighted else None, each_row, smoothing, each_row, each_row)
            entropy.forward(*common)
            entropy.backward(*common, logits)
        x, weights = torch.empty(rows, 512 - less, dtype=dtype), torch.empty(4, 512 - less, 512 - less, dtype=dtype)
        for precision in ("ieee", "tf32")[: 1 + (dtype == wide)]:
            grouped._precision = lambda _, own=precision: own
            for own in (weights, weights.mT)[: 2 - largest]:
                grouped.product(x, own, torch.empty(4), x)
            grouped.outer_sums(x, x, torch.empty(4), weights)
    if largest:
        LAUNCHES[:] = [each for each in LAUNCHES if each[2].get("WIDE", 128) == 128]


def spilled(compiled):
    """Bytes of stack or scratch memory a thread, and its registers."""
    if "amdgcn" in compiled.asm:
        text = compiled.asm["amdgcn"]
        found = [
            int(re.search(rf"\.{name}:\s+(\d+)", text)[1])
            for name in ("private_segment_fixed_size", "vgpr_spill_count", "vgpr_count")
        ]
        return found[0] + 4 * found[1], found[2]
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return sum(int(re.search(rf"{name}:(\d+)", text)[1]) for name in ("STACK", "LOCAL")), int(
        re.search(r"REG:(\d+)", text)[1]
    )


def build(job):
    (kernel, arguments, constants), name = LAUNCHES[job[0]], job[1]
    constants = constants | grouped.registers("DEEP" in constants and name != "gfx942")
    backend = make_backend(TARGETS[name])
    bound, specialisation, options = create_function_from_signature(kernel.signature, kernel.params, backend)(
        *arguments, **constants
    )
    options, signature, fixed, attributes = kernel._pack_args(backend, constants, bound, specialisation, options)
    compiled = triton.compile(ASTSource(kernel, signature, fixed, attributes), TARGETS[name], vars(options))
    what = f"{kernel.module.split('.')[-2]}.{kernel.__name__} {arguments[0].dtype} {arguments[0].shape[1]} {constants}"
    return name, what, *spilled(compiled), compiled.metadata.shared


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--largest", action="store_true", help="only each kernel's largest tile, in bfloat16")
    collect(parser.parse_args().largest)
    pairs = itertools.product(range(len(LAUNCHES)), TARGETS)
    jobs = [(at, name) for at, name in pairs if name != "gfx942" or LAUNCHES[at][2].get("PRECISION") != "tf32"]
    faults, built, registers = 0, Counter(), Counter()
    with Pool() as pool:
        for name, what, spill, used, shared in pool.imap_unordered(build, jobs):
            built[name], registers[name] = built[name] + 1, max(registers[name], used)
            if spill or shared > SHARED_BYTES:
                faults += 1
                print(f"{name}: {what}: {spill} bytes spilled, {used} registers, {shared} bytes shared", flush=True)
    print(
        f"Triton {triton.__version__}: {faults} of {len(jobs)} spill. Built {dict(built)}; most registers "
        f"{dict(registers)}"
    )
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
