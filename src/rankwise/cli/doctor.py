"""`rankwise doctor`"""

from typing import Annotated

import typer

from rankwise.cli.options import Json, Verbose

_SAVED = "The saved JSON of many nodes, to compare. Without it, this node is examined."


def doctor(
    saved: Annotated[list[str] | None, typer.Argument(metavar="FILE", help=_SAVED)] = None,
    as_json: Json = False,
    verbose: Verbose = False,
    gpus: Annotated[int | None, typer.Option(metavar="N", help="How many GPUs there should be.")] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long a vendor's tool may take.")] = 20,
    root: Annotated[str, typer.Option(metavar="DIR", help="Where the host's /sys and /proc are.")] = "/",
) -> None:
    """Check that this node is fit for a distributed job. Exits with 1 if a check fails.

    Example: rankwise doctor --gpus 8
    """
    from rankwise.core.terminal import show
    from rankwise.node import examine
    from rankwise.node.report import render, render_comparison

    if saved:
        from rankwise.node.saved import compare_nodes

        comparison = compare_nodes(saved)
        show(comparison, None if as_json else render_comparison(comparison, verbose))
        raise typer.Exit(int(bool(comparison.failing_hosts)))
    result = examine(gpus=gpus, timeout_s=timeout, root=root)
    show(result, None if as_json else render(result, verbose))
    raise typer.Exit(int(result.status == "fail"))
