"""The `rankwise` command."""

import gc
import io
import os
import sys
from typing import Annotated, Any

import typer

import rankwise
from rankwise.cli import checkpoint, history
from rankwise.cli.analyze import analyze
from rankwise.cli.bench import bench
from rankwise.cli.diff import diff
from rankwise.cli.doctor import doctor
from rankwise.cli.hang import hang
from rankwise.cli.logs import logs
from rankwise.cli.memory import memory
from rankwise.cli.ops import ops
from rankwise.cli.record import record, request
from rankwise.cli.timeline import timeline
from rankwise.cli.verbs import complain, group, name_of
from rankwise.cli.watch import watch
from rankwise.cli.what_if import what_if
from rankwise.core.errors import RankwiseError

_ABOUT = """Find what slows a distributed PyTorch job: which ranks, why, and what a fix would gain.

The exit status is 0, 1 for a check that fails, or 2 for input that cannot be used.

Examples:
  rankwise record -o traces -- torchrun --nproc-per-node 2 train.py
  rankwise analyze traces
"""
_UsageError: Any = typer.BadParameter.__base__  # Click's in some releases of Typer, and its own in others

_VERBS = (doctor, bench, record, watch, request, analyze, ops, memory, what_if, diff, timeline, hang, logs)


def build_app(first_word: str = "") -> typer.Typer:
    """Typer prepares every option of every verb that it is given, so a call that names its verb gets only that one."""
    named = [verb for verb in _VERBS if name_of(verb) == first_word]
    app = group(_ABOUT, *(named or _VERBS), completion=True)
    app.callback()(_root)
    if not named:
        app.add_typer(history.app, name="history")
        app.add_typer(checkpoint.app, name="checkpoint")
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"rankwise {rankwise.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def _run() -> int:
    app = build_app(*sys.argv[1:2])
    try:
        return app(prog_name="rankwise", standalone_mode=False) or 0
    except _UsageError as error:
        message = error.format_message()
        if message.startswith("Usage:"):  # a group with no verb
            print(message, file=sys.stderr)
        else:
            complain(
                f"{message.removesuffix('.')}{'.' * (not message.endswith(('?', ')')))} See {_asked(error)} --help."
            )
    except RankwiseError as error:
        complain(error)
    except OSError as error:  # as when the output goes to a full disk
        complain(f"Cannot use {error.filename or 'a file or stream'}: {error.strerror or error}.")
        sys.stdout = io.StringIO()  # or Python would try to flush it again at exit
    except MemoryError:
        complain("Out of memory. Give fewer files at once or fewer --workers, or use a larger machine.")
    except (KeyboardInterrupt, typer.Abort):
        return 130
    return 2


def _asked(error: Any) -> str:
    return error.ctx.command_path if error.ctx else "rankwise"


def main() -> None:
    # Nothing here multiplies matrices, and starting OpenBLAS's threads costs more than the rest of NumPy's import.
    starts_a_job = sys.argv[1:2] in (["record"], ["watch"]) or sys.argv[1:3] == ["history", "run"]
    if not starts_a_job:  # which would inherit it
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000, 100)  # a search of the summaries of thousands of ranks takes seconds
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    status = _run()
    gc.freeze()  # spares the interpreter a last collection over everything
    sys.exit(status)
