"""The `rankwise` command."""

import gc
import io
import os
import sys
from typing import Annotated

import typer

import rankwise
from rankwise.cli import checkpoint, history
from rankwise.cli.analyze import analyze
from rankwise.cli.bench import bench
from rankwise.cli.diff import diff
from rankwise.cli.doctor import doctor
from rankwise.cli.hang import hang
from rankwise.cli.logs import logs
from rankwise.cli.ops import ops
from rankwise.cli.record import record, request
from rankwise.cli.timeline import timeline
from rankwise.cli.what_if import what_if
from rankwise.core.errors import RankwiseError
from rankwise.core.text import printable

# Rich's help pages would double the start-up time.
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings={"allow_interspersed_args": False})(record)
for command in (request, analyze, ops, what_if, diff, timeline, hang, logs, doctor, bench):
    app.command()(command)
app.add_typer(history.app, name="history")
app.add_typer(checkpoint.app, name="checkpoint")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"rankwise {rankwise.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Find what slows a distributed PyTorch job: which ranks, why, and what a fix would gain."""


def main() -> None:
    # Nothing here multiplies matrices, and starting OpenBLAS's threads costs more than the rest of NumPy's import.
    if sys.argv[1:2] != ["record"] and sys.argv[1:3] != ["history", "run"]:  # a job must not inherit it
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="rankwise")
    except RankwiseError as error:
        print("rankwise: " + "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()  # spares the interpreter a last collection over everything
