"""`ops` on what the real profiler records of real models, held to PyTorch's own FLOP counter."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.profiler import profile, record_function
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import rankwise


def record(tmp_path, work, **options):
    with profile(record_shapes=True, **options) as profiler:
        work()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    return tmp_path / "trace.json"


def flops(result, family):
    return sum(each.tflops * each.device_us * 1e6 for each in result.operators if each.family == family and each.tflops)


def tensor(*shape):
    return torch.randn(*shape, requires_grad=True)


@pytest.mark.parametrize(
    ("family", "forward"),
    [
        ("gemm", lambda: functional.linear(tensor(4, 30, 64), tensor(48, 64), tensor(48))),
        ("gemm", lambda: tensor(3, 1, 20, 30) @ tensor(5, 30, 10)),
        ("gemm", lambda: torch.baddbmm(tensor(4, 20, 10), tensor(4, 20, 30), tensor(4, 30, 10))),
        ("convolution", lambda: functional.conv2d(tensor(2, 8, 21, 17), tensor(12, 8, 3, 5), None, (2, 1), 1, (1, 2))),
        ("convolution", lambda: functional.conv2d(torch.randn(2, 3, 20, 20), tensor(6, 3, 3, 3), tensor(6))),
        ("convolution", lambda: functional.conv1d(tensor(2, 8, 50), tensor(4, 8, 7), stride=3)),
        ("convolution", lambda: functional.conv3d(tensor(1, 2, 9, 9, 9), tensor(4, 2, 3, 3, 3))),
        ("convolution", lambda: functional.conv_transpose2d(tensor(2, 8, 9, 9), tensor(8, 5, 4, 4), stride=2)),
    ],
)
def test_flops_forward_and_backward(tmp_path, family, forward):
    with FlopCounterMode(display=False) as counter:
        forward().sum().backward()
    result = rankwise.ops(record(tmp_path, lambda: forward().sum().backward()))
    assert flops(result, family) == pytest.approx(counter.get_total_flops(), rel=1e-3)


@pytest.mark.parametrize("causal", [False, True])
def test_attention(tmp_path, causal):
    def work():
        functional.scaled_dot_product_attention(
            *(tensor(2, 4, 64, 32) for _ in range(3)), is_causal=causal
        ).sum().backward()

    forward = 4 * 2 * 4 * 64 * 64 * 32 / (2 if causal else 1)
    assert flops(rankwise.ops(record(tmp_path, work)), "attention") == pytest.approx(3.5 * forward, rel=1e-3)


def test_bytes_of_norms_and_elementwise_operators(tmp_path):
    values, bias = torch.randn(256, 512), torch.randn(512)
    result = rankwise.ops(record(tmp_path, lambda: functional.layer_norm(values + bias, (512,))))
    moved = {each.name: each.gb_per_s * each.device_us * 1000 for each in result.operators if each.gb_per_s}
    assert moved["aten::add"] == pytest.approx(4 * (2 * 256 * 512 + 512), rel=1e-3)
    assert moved["aten::native_layer_norm"] == pytest.approx(4 * 2 * 256 * 512, rel=1e-3)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(40, 40)

    def forward(self, values):
        return self.inner(values).sin()


class Model(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.stem, self.block, self.reentrant = nn.Conv1d(3, 8, 1), Block(), reentrant

    def forward(self, values):
        with record_function("stem"):
            values = self.stem(values)
        return checkpoint(self.block, values, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_phases_modules_and_the_forward_operator(tmp_path, reentrant):
    model = Model(reentrant)
    optimiser = torch.optim.SGD(model.parameters())

    def train():
        model(torch.randn(2, 3, 40)).sum().backward()
        optimiser.step()

    path = record(tmp_path, train, with_stack=True)
    result = rankwise.ops(path)
    assert {each.name for each in result.phases} == {"forward", "backward", "recompute", "optimizer"}
    operators = {each.name: each for each in result.operators}
    assert set(operators["aten::addmm"].phases) == {"forward", "recompute"}
    gradient = operators["aten::convolution_backward"]
    assert (gradient.forward_operator, gradient.module, gradient.annotation) == (
        "aten::convolution",
        "Model/Conv1d",
        "stem",
    )
    assert gradient.source.endswith("): forward")
    assert "test_ops_recorded.py" in gradient.source
    products = rankwise.ops(path, phase="backward", family="gemm").operators
    assert {(each.name, each.forward_operator, each.module[-12:]) for each in products} == {
        ("aten::mm", "aten::addmm", "Block/Linear")
    }
