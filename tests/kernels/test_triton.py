import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import kernel_cases as cases

pytest.importorskip("triton")


def run(module, *arguments, **settings):
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(
        command, env=os.environ | settings, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_in_the_interpreter():
    run("tests.kernel_cases", TRITON_INTERPRET="1", RANKWISE_KERNELS="triton")


def test_the_largest_configurations_compile_without_spills():
    run("benchmarks.compile_kernels", "--largest")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
def test_on_a_gpu():
    device = torch.accelerator.current_accelerator().type
    cases.triton_cases(device, (torch.float32, torch.float16, torch.bfloat16))
    cases.groups(torch.bfloat16, device, [700, 0, 1301, 5], 520, 1000)
    cases.autotuning_keeps_nothing(device)
