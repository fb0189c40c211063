"""`rankwise bench`"""

import os
from dataclasses import replace
from typing import Annotated

import typer

import rankwise
from rankwise.bench.plan import OPERATIONS, BenchPlan
from rankwise.cli.options import Json, Verbose
from rankwise.cli.verbs import wrote
from rankwise.core.collectives import MOST_RANKS
from rankwise.core.errors import RankwiseError
from rankwise.core.extras import OLDEST_TORCH, require
from rankwise.core.files import atomic

_RANKS = "Start this many local ranks. Default: torchrun's, else one for each GPU, else 2."
_SIZES = "A sweep or a list, such as 1K:64M or 4K,1M. Default: 1K:16M, and with --pairwise 4M."
_MOST_ITERATIONS = 100_000


def bench(
    ranks: Annotated[int | None, typer.Option(metavar="N", help=_RANKS)] = None,
    backend: Annotated[str | None, typer.Option(metavar="NAME", help="gloo, nccl, rccl or xccl.")] = None,
    ops: Annotated[str, typer.Option(metavar="NAMES", help=f"all, or some of {', '.join(OPERATIONS)}.")] = "all_reduce",
    sizes: Annotated[str | None, typer.Option(metavar="BYTES", help=_SIZES)] = None,
    factor: Annotated[int, typer.Option(metavar="N", help="From one size of a sweep to the next.")] = 4,
    dtypes: Annotated[str, typer.Option(metavar="NAMES", help="Such as fp32,bf16.")] = "fp32",
    group_size: Annotated[int | None, typer.Option(metavar="N", help="Run in subgroups of N, all at once.")] = None,
    group_stride: Annotated[int, typer.Option(metavar="N", help="From one member of a subgroup to the next.")] = 1,
    iterations: Annotated[int | None, typer.Option(metavar="N", help="Timed calls. Default: 50, or 8 a link.")] = None,
    warmup: Annotated[int, typer.Option(metavar="N", help="Calls before those.")] = 5,
    graph: Annotated[bool, typer.Option("--graph", help="Replay each call from a CUDA graph.")] = False,
    pairwise: Annotated[bool, typer.Option("--pairwise", help="Measure each link, to find a slow one.")] = False,
    replay: Annotated[str | None, typer.Option(metavar="TRACES", help="Run a recorded job's collectives.")] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long a rank waits for others.")] = 300,
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="FILE", help="Also save the JSON.")] = None,
    plot: Annotated[str | None, typer.Option(metavar="FILE", help="Also draw a .png, .svg or .pdf.")] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Benchmark collectives through PyTorch. Exits with 1 on a wrong result.

    Examples:
      rankwise bench --ranks 2 --ops all
      torchrun --nproc-per-node 8 -m rankwise bench --pairwise
    """
    from rankwise.bench.cases import RecordedTransfer, parse_dtypes, parse_operations, parse_sizes, replayed, swept
    from rankwise.bench.plot import plot_format, write_plot
    from rankwise.bench.report import render
    from rankwise.core.terminal import show, to_json

    iterations = (8 if pairwise else 50) if iterations is None else iterations
    if not (1 <= iterations <= _MOST_ITERATIONS and 0 <= warmup <= _MOST_ITERATIONS and 0 < timeout < 1e7):
        raise RankwiseError(
            f"Give 1 to {_MOST_ITERATIONS:,} iterations, 0 to as many for the warm-up, and a timeout above 0."
        )
    if pairwise and replay:
        raise RankwiseError("--pairwise and --replay are two different benchmarks. Choose one.")
    chosen = parse_operations(ops), parse_dtypes(dtypes)
    lengths = parse_sizes(sizes or ("4M" if pairwise else "1K:16M"), factor)
    if plot is not None:
        plot_format(plot)
    job = None if replay is None else rankwise.analyze(replay)
    require("torch", "torch", "rankwise bench", OLDEST_TORCH)
    from rankwise.bench.ranks import launch, run

    launched = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "").isdecimal()
    if launched and ranks is not None:
        raise RankwiseError("A launcher has set the ranks already. Leave out --ranks.")
    if launched:
        ranks = int(os.environ["WORLD_SIZE"])
    elif ranks is None:
        ranks = job.world_size if job else 2 if backend == "gloo" else max(run.device_count(run.default_backend()), 2)
    if not 2 <= ranks <= MOST_RANKS:
        raise RankwiseError(f"A collective needs 2 ranks or more, not {ranks}.")
    if graph and ops.lower() == "all":
        chosen[0].remove("barrier")
    if job:
        groups = job.collectives.groups
        transfers = [
            RecordedTransfer(row.kind, groups[row.group].ranks, row.size_bytes, row.count, row.transfer_us)
            for row in job.collectives.bandwidth
        ]
        cases, warnings = replayed(transfers, job.world_size, chosen[1][0], ranks)
    else:
        cases, warnings = swept(*chosen, lengths, ranks, group_size, group_stride), []
    plan = BenchPlan(
        ranks, backend, () if pairwise else cases, iterations, warmup, graph, lengths[-1] if pairwise else None, timeout
    )
    if (result := launch.in_launched_rank(plan) if launched else launch.in_local_ranks(plan)) is None:
        return
    result = replace(result, warnings=(*warnings, *result.warnings))
    try:
        if output is not None:
            with atomic(output) as file:
                file.write(to_json(result).encode() + b"\n")
        if plot is not None:
            write_plot(result, plot)
    finally:
        show(result, None if as_json else render(result, verbose))
    wrote(output, plot)
    raise typer.Exit(int(bool(result.wrong)))
