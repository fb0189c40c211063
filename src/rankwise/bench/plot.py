"""A collective benchmark as a picture."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from rankwise.bench.results import Benchmark, sweeps
from rankwise.core.errors import RankwiseError
from rankwise.core.extras import require
from rankwise.core.files import atomic
from rankwise.core.text import numbered


def plot_format(path: str | os.PathLike[str]) -> str:
    """Raises if no such plot can be made, so that a benchmark need not run to find out."""
    if (kind := Path(path).suffix.lower().removeprefix(".")) not in ("png", "svg", "pdf"):
        raise RankwiseError(f"Cannot tell the format of {path}. End its name with .png, .svg or .pdf.")
    require("matplotlib", "plot", "A plot")
    return kind


def write_plot(result: Benchmark, path: str | os.PathLike[str]) -> None:
    kind = plot_format(path)
    from matplotlib.figure import Figure

    figure = Figure((7, 5.5) if result.links else (12, 5), layout="constrained")
    figure.suptitle(f"{result.world_size} ranks, {result.backend}, {result.runner}, {result.clock} clock")
    (_links if result.links else _sweeps)(figure, result)
    with atomic(path) as file:
        figure.savefig(file, format=kind)


def _sweeps(figure: Any, result: Benchmark) -> None:
    latency, bandwidth = figure.subplots(1, 2)
    fits = {(fit.operation, fit.dtype, fit.ranks): fit for fit in result.fits}
    for index, (key, own) in enumerate(sweeps(result.results).items()):
        sizes = np.array([max(each.size_bytes, 1) for each in own])
        style = {"color": f"C{index % 10}", "marker": "os^D"[index // 10 % 4], "markersize": 4}
        latency.plot(sizes, [each.p50_us for each in own], **style)
        latency.fill_between(
            sizes,
            *zip(*((each.p50_us, each.p99_us) for each in own), strict=True),
            color=style["color"],
            alpha=0.12,
            lw=0,
        )
        if fit := fits.get(key):
            latency.plot(
                sizes, fit.latency_us + sizes / 1000 / (fit.algorithm_gb_per_s or np.inf), ":", color=style["color"]
            )
        group = "" if len(key[2]) == result.world_size else f", {numbered('rank', key[2])}"
        bandwidth.plot(sizes, [each.bus_gb_per_s for each in own], label=f"{key[0]}, {key[1]}{group}", **style)
    latency.set(
        xscale="log",
        yscale="log",
        xlabel="Bytes",
        ylabel="Microseconds",
        title="Median latency, shaded up to p99, and the fit",
    )
    bandwidth.set(xscale="log", xlabel="Bytes", ylabel="GB/s", title="Bus bandwidth", ylim=(0, None))
    bandwidth.legend(fontsize="small")


def _links(figure: Any, result: Benchmark) -> None:
    axes, speeds = figure.subplots(), np.full((result.world_size,) * 2, np.nan)
    for link in result.links:
        speeds[link.source, link.target] = link.gb_per_s
    figure.colorbar(axes.imshow(speeds, vmin=0), label="GB/s")
    slow = [link for link in result.links if link.slow]
    axes.scatter([link.target for link in slow], [link.source for link in slow], marker="x", color="red")
    axes.set(xlabel="To rank", ylabel="From rank", title="Each link's bandwidth, with a cross on the slow ones")
    axes.locator_params(integer=True)
