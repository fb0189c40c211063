"""Devices' published peaks: dense TFLOP/s by dtype, and memory bandwidth in GB/s."""

import math
import re
from dataclasses import replace

from rankwise.analysis.ops.results import Peaks
from rankwise.core.errors import RankwiseError
from rankwise.core.text import listing

ANY_DTYPE = "any"
# Only this much of a device's name is searched, since a trace may hold any text there.
_LONGEST_NAME = 200
# A peak below this counts as zero.
_SMALLEST_PEAK = 1e-6

_TORCH = "the maker's data sheet, as tabulated in PyTorch 2.13 (torch/_inductor/analysis/device_info.py)"
_SHEETS = "the maker's data sheet, as tabulated in github.com/astroC86/gpu-datasheet"
_VIEWER = "the maker's data sheet, as tabulated in github.com/hahnyuan/LLM-Viewer"
_PROF = "the maker's figures, as tabulated in github.com/citsjtu2020/LLM-Prof"
_TITAN = "the maker's figures, as tabulated in torchtitan and in other public tables"
_ROOFLINE = "the maker's figures, as tabulated in github.com/feifeibear/LLMRoofline"
_GARDEN = "the maker's data sheet, as tabulated at glennklockwood.com/garden/processors/B200"
_VERDA = "the maker's figures, as tabulated at verda.com/blog/gb300-nvl72-architecture"

_A100 = {"bf16": 312, "fp16": 312, "tf32": 156, "fp32": 19.5, "fp64": 19.5, "int8": 624}
_H100 = {"bf16": 989.5, "fp16": 989.5, "tf32": 494.5, "fp32": 67, "fp64": 67, "fp8": 1979, "int8": 1979}
# The H800 is an H100 with its fp64 cut down, by an amount on which the tables disagree.
_H800 = {dtype: rate for dtype, rate in _H100.items() if dtype != "fp64"}
_H20 = {"bf16": 148, "fp16": 148, "fp8": 296, "int8": 296}
_GB = {"bf16": 2500, "fp16": 2500, "tf32": 1250, "fp8": 5000}
_MI300X = {"fp16": 1307.4, "fp32": 163.4, "tf32": 653.7, "fp64": 163.4}


def _instinct(*, fp16: float, fp32: float, tf32: float | None, fp64: float) -> dict[str, float]:
    rates = {"bf16": fp16, "fp16": fp16, "fp8": 2 * fp16, "int8": 2 * fp16, "fp32": fp32, "fp64": fp64}
    if tf32:
        rates["tf32"] = tf32
    return rates


# An A800 is an A100 with slower links, so it has the same peaks.
# The first pattern that matches a device's name wins. A variant with other peaks must not match.
_DEVICES = [
    (r"\bv100\b.*pcie", Peaks("V100 PCIe", {"fp16": 112, "fp32": 14}, 900, _VIEWER)),
    (r"\bv100\b", Peaks("V100 SXM2", {"fp16": 125, "fp32": 15.7, "fp64": 7.8}, 900, "the maker's published figures")),
    (r"\ba[18]00\b.*40 ?gb", Peaks("A100 40GB", dict(_A100), 1555, _VIEWER)),
    (r"\ba[18]00\b.*pcie", Peaks("A100 80GB PCIe", dict(_A100), 1940, _SHEETS)),
    (r"\ba[18]00\b", Peaks("A100 80GB SXM", dict(_A100), 2039, _TORCH)),
    (r"\bh[18]00\b.*pcie", Peaks("H100 PCIe", {"bf16": 756.5, "fp16": 756.5, "int8": 1513}, 2048, _VIEWER)),
    (r"\bh100\b(?!.*nvl)", Peaks("H100 SXM", dict(_H100), 3350, _TORCH)),
    (r"\bh800\b(?!.*nvl)", Peaks("H800 SXM", _H800, 3350, _PROF)),
    (r"\bh20\b(?:-3e|.* 1[34]\d ?gb)", Peaks("H20 141GB", dict(_H20), 4800, _PROF)),
    (r"\bh20\b", Peaks("H20 96GB", dict(_H20), 4000, _PROF)),
    (r"\bgh200\b.*\b14\d ?g", Peaks("GH200 144GB", dict(_H100), 4900, _ROOFLINE)),
    (r"\bgh200\b", Peaks("GH200 96GB", dict(_H100), 4000, _ROOFLINE)),
    (r"\bl40s\b", Peaks("L40S", {"bf16": 362, "fp16": 362}, 864, _ROOFLINE)),
    (r"\bh200\b(?!.*nvl)", Peaks("H200 SXM", dict(_H100), 4800, _SHEETS)),
    (r"\bb200\b", Peaks("B200", {"bf16": 2250, "fp16": 2250, "fp8": 4500, "int8": 4500}, 8000, _PROF)),
    (r"\bgb200\b", Peaks("GB200", {**_GB, "int8": 5000}, 8000, _GARDEN)),
    (r"\bgb300\b", Peaks("GB300", dict(_GB), 8000, _VERDA)),
    # Each of an MI250X's two dies is a device. Where the driver's name also fits the slower MI250, there is no telling.
    (r"mi250x(?! ?/)", Peaks("MI250X (one die)", {"bf16": 191.5, "fp16": 191.5}, 1600, _TITAN)),
    (r"mi210", Peaks("MI210", {"bf16": 181, "fp16": 181, "fp32": 45.3, "fp64": 45.3, "int8": 181}, 1600, _TORCH)),
    (r"mi300a", Peaks("MI300A", _instinct(fp16=980.6, fp32=122.6, tf32=490.3, fp64=122.6), 5300, _TORCH)),
    (r"mi300x", Peaks("MI300X", _instinct(**_MI300X), 5300, _TORCH)),
    (r"mi325x", Peaks("MI325X", _instinct(**_MI300X), 6000, _TITAN)),
    (r"mi350x", Peaks("MI350X", _instinct(fp16=2309.6, fp32=144.2, tf32=None, fp64=72.1), 8000, _TORCH)),
    (r"mi355x", Peaks("MI355X", {"bf16": 2500, "fp16": 2500, "fp8": 5000, "int8": 5000}, 8000, _TITAN)),
]


def _published(name: str) -> Peaks | None:
    if "mig" in name.lower():  # a slice of a device has a slice of its peaks
        return None
    for pattern, peaks in _DEVICES:
        if re.search(pattern, name[:_LONGEST_NAME], re.IGNORECASE):
            return peaks
    return None


def _name_with_memory(name: str, memory_bytes: int) -> str:
    """Memory tells some variants apart. A 40 GB device may report a size that rounds to 39."""
    return f"{name} {memory_bytes / 2**30:.0f}GB".replace(" 39GB", " 40GB")


def choose_peaks(
    recorded: str, memory_bytes: int, *, device: str | None, tflops: float | None, gb_per_s: float | None
) -> Peaks | None:
    """For the device that the user names, or else the trace, with the user's own figures on top."""
    for what, value in (("TFLOP/s", tflops), ("GB/s", gb_per_s)):
        if value is not None and not (math.isfinite(value) and value >= _SMALLEST_PEAK):
            raise RankwiseError(f"The peak {what} must be a positive number, not {value}.")
    peaks = _published(device or _name_with_memory(recorded, memory_bytes))
    if device and peaks is None:
        known = listing([published.device for _, published in _DEVICES], len(_DEVICES))
        raise RankwiseError(f"No peaks are known for {device}. Give --peak-tflops and --peak-gbps, or one of {known}.")
    if tflops is None and gb_per_s is None:
        return peaks
    source = f"your figures, and otherwise {peaks.source}" if peaks else "your figures"
    peaks = peaks or Peaks(device=recorded or "this device", tflops={}, gb_per_s=None, source="")
    rates = {ANY_DTYPE: tflops} if tflops else peaks.tflops
    return replace(peaks, tflops=rates, gb_per_s=gb_per_s or peaks.gb_per_s, source=source)


def peak_tflops(peaks: Peaks | None, dtype: str | None) -> float | None:
    if peaks is None:
        return None
    return peaks.tflops.get(ANY_DTYPE) or peaks.tflops.get(dtype or "")
