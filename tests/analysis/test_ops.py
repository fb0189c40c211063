import json
from itertools import count

import pytest

import rankwise
from rankwise.analysis.ops.peaks import choose_peaks
from tests.handmade import finding, kernel, launch, save, span, trace

H100 = [{"name": "NVIDIA H100 80GB HBM3"}]
BF16 = "c10::BFloat16"


class Program:
    """Operators launched 10 us apart, whose kernels run back to back, and a sync that ends each step."""

    def __init__(self):
        self.events, self.host, self.device, self.began, self.ids = [], 0, 0, 0, count(1)

    def run(self, operator, name, length, shapes=None, dtype=BF16, call="cudaLaunchKernel"):
        inputs = {"Input Dims": shapes, "Input type": [dtype] * len(shapes)} if shapes else {}
        correlation, start = next(self.ids), max(self.device + 1, self.host + 8)
        self.events += [span("cpu_op", operator, self.host, 9, **inputs)] * bool(operator)
        self.events += [launch(self.host + 2, correlation, call), kernel(name, start, length, correlation=correlation)]
        self.host, self.device = self.host + 10, start + length
        return self

    def gemm(self, m, k, n, tflops, dtype=BF16):
        return self.run("aten::mm", "nvjet_tst", 2 * m * k * n / tflops / 1e6, [[m, k], [k, n]], dtype)

    def sync(self, pause=0):
        length = self.device + 3 - self.host
        self.events += [
            span("python_function", "train.py(7): log", self.host, length),
            span("cpu_op", "aten::item", self.host, length),
        ]
        self.events.append(span("cuda_runtime", "cudaStreamSynchronize", self.host + 1, length - 2))
        self.host += length + pause
        return self

    def end(self, name):
        self.sync().events.append(span("user_annotation", name, self.began, self.host - self.began))
        self.began = self.host


def recorded(tmp_path, body, steps=3, devices=H100):
    program = Program()
    for number in range(steps):
        body(program)
        program.end(f"ProfilerStep#{number}")
    return save(tmp_path / "trace.json", trace(program.events, deviceProperties=devices))


def test_rates_roofs_and_utilisation(tmp_path, cli):
    path = recorded(tmp_path, lambda each: each.gemm(8192, 8192, 8192, 494.75).gemm(8, 8192, 8192, 13.4))
    result = rankwise.ops(path)
    big, thin = result.operators
    assert (big.tflops, big.bound, big.peak_share) == (pytest.approx(494.75), "compute", pytest.approx(0.5))
    assert (thin.bound, thin.peak_share) == ("memory", pytest.approx(0.5, abs=0.01))
    assert result.utilization.share == pytest.approx(0.48, abs=0.01)
    assert rankwise.ops(path, peak_tflops=494.75).operators[0].peak_share == pytest.approx(1)
    assert rankwise.ops(path, device="mi300x").peaks.gb_per_s == 5300
    assert rankwise.ops(path, sort="gbps").operators[0] == thin
    first = json.loads(cli("ops", path, "--json").stdout)["operators"][0]
    assert [first[key] for key in ("name", "shapes", "count", "device_us")] == [
        "aten::mm",
        [[8192] * 2] * 2,
        3,
        big.device_us,
    ]
    assert "8192x8192 8192x8192" in cli("ops", path, "-v", "--match", "NVJET").stdout


@pytest.mark.parametrize(
    ("operator", "shapes", "dtype", "flops"),
    [
        ("aten::_scaled_mm", [[64, 128], [128, 32], [], []], "c10::Float8_e4m3fn", 2 * 64 * 128 * 32),
        ("aten::_grouped_mm", [[64, 128], [4, 128, 32], [4]], BF16, 2 * 64 * 128 * 32),
        ("aten::_grouped_mm", [[128, 64], [64, 32], [4]], BF16, 2 * 64 * 128 * 32),
        ("aten::_scaled_grouped_mm", [[4, 64, 128], [4, 128, 32]], "c10::Float8_e4m3fn", 8 * 64 * 128 * 32),
        ("aten::_flash_attention_forward", [[2, 100, 8, 64], [2, 50, 2, 64], [2, 50, 2, 64]], BF16, 4 * 16 * 5000 * 64),
        ("aten::_flash_attention_forward", [[200, 8, 64]] * 3, BF16, None),
        ("aten::mm", [[3, 4], [5, 6]], BF16, None),
        ("aten::mm", [[[1]], "x"], BF16, None),
        ("aten::cudnn_convolution", [[1, 3, 9, 9], [4, 3, 3, 3]], BF16, None),
    ],
)
def test_flops_are_given_only_where_the_inputs_settle_them(tmp_path, operator, shapes, dtype, flops):
    (found,) = rankwise.ops(recorded(tmp_path, lambda each: each.run(operator, "k", 10, shapes, dtype))).operators
    assert found.tflops == (flops and pytest.approx(flops / 1e7, rel=1e-4))


def test_graphs_are_split_by_kernel_and_the_rest_is_owned_up_to(tmp_path):
    def body(program):
        program.run("", "flash_fwd_kernel", 300, call="cudaGraphLaunch").run("", "mine", 100).run(
            "aten::add", "add", 100
        )

    result = rankwise.ops(recorded(tmp_path, body, devices=[]))
    rows = [(each.name, each.origin, each.family) for each in result.operators]
    assert rows == [
        ("flash_fwd_kernel", "graph", "attention"),
        ("aten::add", "operator", "elementwise"),
        ("mine", "unattributed", "other"),
    ]
    assert (result.device_us, result.graph_us, result.unattributed_us) == (1500, 900, 300)
    assert "record_shapes=True" in result.warnings[0]


def test_idle_time_leads_to_the_line_behind_the_sync(tmp_path):
    host = rankwise.ops(
        recorded(tmp_path, lambda each: each.gemm(4096, 4096, 4096, 100).sync(500).run("aten::add", "add", 50))
    ).host
    assert (host.syncs[0].operator, host.syncs[0].source, host.syncs[0].count) == ("aten::item", "train.py(7): log", 6)
    assert host.idle_us["host_sync"] == pytest.approx(3 * 505 + 2 * 5, abs=0.1)
    assert (host.launch_delay_median_us, host.queue_depth_max) == (6, 0)


@pytest.mark.parametrize(
    ("kind", "slow", "mended"),
    [
        ("slow_gemm", lambda p: p.gemm(8192, 4096, 8200, 300), lambda p: p.gemm(8192, 4096, 8200, 600)),
        ("stray_fp32", lambda p: p.gemm(4096, 4096, 4096, 50, "float"), lambda p: p.gemm(4096, 4096, 4096, 600)),
        ("layout_changes", lambda p: p.run("aten::conv", "cudnn::ops::nchwToNhwcKernel<float>", 700), lambda p: p),
        (
            "tiny_kernels",
            lambda p: [p.run("aten::add", "add", 9.5) for _ in range(40)],
            lambda p: p.run("aten::add", "add", 9.5),
        ),
    ],
)
def test_kernel_findings_gain_what_a_rerun_gains(tmp_path, kind, slow, mended):
    before, after = (
        rankwise.analyze(recorded(tmp_path, lambda program, more=more: more(program.gemm(8192, 4096, 8192, 600))))
        for more in (slow, mended)
    )
    assert finding(before, kind).gain_us == pytest.approx(before.step_us - after.step_us, rel=0.03)
    assert finding(after, kind) is None


def test_a_small_gemm_is_not_held_to_a_large_one(tmp_path):
    path = recorded(tmp_path, lambda each: each.gemm(8192, 8192, 8192, 600).gemm(16, 8192, 65536, 20))
    assert finding(rankwise.analyze(path), "slow_gemm") is None


@pytest.mark.parametrize(
    ("prefill", "decode", "marker"),
    [
        ("step[EXTEND bs=2 toks=900]", "step[DECODE bs=32]", None),
        ("execute_context_2(900)_generation_0(0)", "execute_context_0(0)_generation_32(32)", None),
        ("my prefill loop", "my decode loop", "my*loop"),
    ],
)
def test_prefill_and_decode_are_kept_apart(tmp_path, prefill, decode, marker):
    program = Program()
    for name, length in ((prefill, 9000), (decode, 200), (decode, 200)):
        program.run("aten::mm", "gemm", length).end(name)
    path = save(tmp_path / "trace.json", trace(program.events))
    result = rankwise.analyze(path, step_marker=marker)
    assert [(each.name, each.steps, each.step_us) for each in result.step_kinds] == [
        ("prefill", 1, 9011),
        ("decode", 2, 211),
    ]
    rows = rankwise.ops(path, step_marker=marker).operators
    assert [(each.step_kind, each.device_us) for each in rows] == [("prefill", 9000), ("decode", 400)]
    assert rankwise.ops(path, step_marker=marker, phase="decode").device_us == 400


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--rank 9", "Choose among ranks 0-3"),
        ("--sort colour", "Choose from time"),
        ("--device abacus", "--peak-tflops"),
        ("--peak-tflops nan", "positive"),
        ("--step-marker nope", "commonest annotations are enumerate(DataLoader)"),
    ],
)
def test_bad_options_say_what_would_do(cli, healthy, option, message):
    result = cli("ops", healthy, *option.split())
    assert (result.returncode, message in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("name", "gibibytes", "bf16", "gb_per_s"),
    [
        ("NVIDIA A800-SXM4-80GB", 79, 312, 2039),
        ("NVIDIA H800", 79, 989.5, 3350),
        ("NVIDIA H800 PCIe", 79, 756.5, 2048),
        ("NVIDIA H20", 95, 148, 4000),
        ("NVIDIA H20-3e", 140, 148, 4800),
        ("NVIDIA H200", 140, 989.5, 4800),
        ("NVIDIA GH200 480GB", 95, 989.5, 4000),
        ("NVIDIA GH200 144G HBM3e", 142, 989.5, 4900),
        ("NVIDIA GB200", 184, 2500, 8000),
        ("NVIDIA B200", 178, 2250, 8000),
        ("NVIDIA L40S", 44, 362, 864),
        ("AMD Instinct MI250X", 64, 191.5, 1600),
        ("AMD Instinct MI325X", 256, 1307.4, 6000),
        ("AMD Instinct MI355X", 288, 2500, 8000),
    ],
)
def test_a_device_gets_its_own_peaks(name, gibibytes, bf16, gb_per_s):
    peaks = choose_peaks(name, gibibytes << 30, device=None, tflops=None, gb_per_s=None)
    assert (peaks.tflops["bf16"], peaks.gb_per_s) == (bf16, gb_per_s)
    assert "fp64" not in peaks.tflops or "H800" not in name


@pytest.mark.parametrize("name", ["NVIDIA L40", "NVIDIA H100 NVL", "AMD Instinct MI250X/MI250", "AMD Instinct MI250"])
def test_a_variant_with_other_peaks_gets_none(name):
    assert choose_peaks(name, 64 << 30, device=None, tflops=None, gb_per_s=None) is None
