"""`rankwise ops`"""

from typing import Annotated

import typer

import rankwise
from rankwise.cli.options import Job, Json, NoCache, Scheduler, StepMarker, Traces, Verbose, Workers, reading

_MATCH = "Keep operators whose name, kernel, module or source holds this. * and ? are wildcards. May be repeated."
_FAMILY = "Keep one family: gemm, attention, convolution, norm, elementwise, layout_change, copy, communication, other."
_CAPTURE = "Traces of the CUDA graphs' capture, which tie their kernels to operators. May be repeated."
_PHASE = "Keep one phase: forward, backward, recompute, optimizer, prefill, decode or mixed."


def ops(
    traces: Traces,
    rank: Annotated[int | None, typer.Option(metavar="N", help="Whose trace to explain. Default: the lowest.")] = None,
    sort: Annotated[str, typer.Option(metavar="BY", help="time, count, tflops, gbps, peak or name.")] = "time",
    match: Annotated[list[str] | None, typer.Option("--match", "--filter", metavar="PATTERN", help=_MATCH)] = None,
    family: Annotated[str | None, typer.Option(metavar="NAME", help=_FAMILY)] = None,
    phase: Annotated[str | None, typer.Option(metavar="NAME", help=_PHASE)] = None,
    top: Annotated[int, typer.Option(metavar="N", min=1, help="Operators to print. JSON has them all.")] = 12,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Use this device's published peaks.")] = None,
    peak_tflops: Annotated[float | None, typer.Option(metavar="RATE", help="Use this peak, for every dtype.")] = None,
    peak_gbps: Annotated[float | None, typer.Option(metavar="RATE", help="Use this memory bandwidth, in GB/s.")] = None,
    capture: Annotated[list[str] | None, typer.Option(metavar="PATH", help=_CAPTURE)] = None,
    step_marker: StepMarker = None,
    as_json: Json = False,
    verbose: Verbose = False,
    job: Job = None,
    workers: Workers = None,
    no_cache: NoCache = False,
    scheduler: Scheduler = None,
) -> None:
    """Split one rank's time by operator, shape, phase and module.

    Example: rankwise ops traces --rank 3 --family gemm
    """
    from rankwise.core.terminal import show
    from rankwise.report.ops import render

    with reading(step_marker, workers, no_cache, scheduler) as options:
        result = rankwise.ops(
            traces,
            rank=rank,
            sort=sort,
            match=match or (),
            family=family,
            phase=phase,
            device=device,
            peak_tflops=peak_tflops,
            peak_gb_per_s=peak_gbps,
            capture=capture or None,
            job=job,
            **options,
        )
    show(result, None if as_json else render(result, top, verbose))
