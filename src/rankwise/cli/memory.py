"""`rankwise memory`"""

from typing import Annotated

import typer

import rankwise
from rankwise.cli.options import Html, Json, Verbose, Workers
from rankwise.cli.verbs import write_and_show

_FILES = "Folders, files, globs or URLs of allocator snapshots, of traces with memory, or of what watch wrote."
_AGAINST = "An earlier run to compare with. May be repeated for its files."
_CAPACITY = "A device's size, such as 80GiB, where the files do not give it."
_MICRO_BATCH = "The recorded micro-batch's size, so that others are given as numbers."
_CHECKPOINT = "Replay with this module's activations checkpointed. May be repeated."
_BATCH_SCALE = "Replay with a micro-batch this many times the recorded one."
_SHARD = "Replay with the optimiser's state sharded over N ranks."


def memory(
    files: Annotated[list[str], typer.Argument(metavar="PATH", help=_FILES)],
    as_json: Json = False,
    verbose: Verbose = False,
    html: Html = None,
    against: Annotated[list[str] | None, typer.Option(metavar="PATH", help=_AGAINST)] = None,
    capacity: Annotated[str | None, typer.Option(metavar="SIZE", help=_CAPACITY)] = None,
    micro_batch: Annotated[int | None, typer.Option(metavar="N", help=_MICRO_BATCH)] = None,
    checkpoint: Annotated[list[str] | None, typer.Option(metavar="MODULE", help=_CHECKPOINT)] = None,
    batch_scale: Annotated[float, typer.Option(metavar="FACTOR", help=_BATCH_SCALE)] = 1.0,
    accumulate: Annotated[bool, typer.Option("--accumulate", help="Replay with gradients accumulated.")] = False,
    shard_optimizer: Annotated[int, typer.Option(metavar="N", help=_SHARD)] = 1,
    linear_cross_entropy: Annotated[
        bool, typer.Option("--linear-cross-entropy", help="Replay with the last layer and the loss fused.")
    ] = False,
    workers: Workers = None,
) -> None:
    """Say what holds the memory, and what a fix would save.

    Example: rankwise memory traces --html memory.html
    """
    from rankwise.allocations.report import render

    result = rankwise.memory(
        files,
        against=against or None,
        capacity=capacity,
        micro_batch=micro_batch,
        checkpoint=checkpoint or (),
        batch_scale=batch_scale,
        accumulate=accumulate,
        shard_optimizer=shard_optimizer,
        linear_cross_entropy=linear_cross_entropy,
        workers=workers,
    )
    write_and_show(result, html, None if as_json else render(result, verbose))
