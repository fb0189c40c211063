"""`rankwise history query`, `export` and `compact`"""

import math
import sys
from typing import Annotated

import typer

from rankwise.cli.history.options import Store, needs_extra
from rankwise.cli.options import Json
from rankwise.core.errors import RankwiseError
from rankwise.core.text import count

_MOST_ROWS = 1000


def query(
    sql: Annotated[str, typer.Argument(metavar="SQL", help="One SELECT over the table `results`, in DuckDB's SQL.")],
    store: Store = None,
    as_json: Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV instead of text.")] = False,
) -> None:
    """Ask the store anything. It sees private results too.

    Example: rankwise history query "SELECT model, metric, value, unit FROM results"
    """
    needs_extra()
    from rankwise.core.terminal import Text, TextTable, end_quietly_with_the_pipe, show
    from rankwise.history import api
    from rankwise.history.render.exporting import write_csv

    table = api.query(sql, store)
    rows = (
        row
        for chunk in table.to_batches(10_000)
        for row in zip(*(each.to_pylist() for each in chunk.columns), strict=True)
    )
    if as_json:
        show([dict(zip(table.column_names, map(_plain, row), strict=True)) for row in rows], None)
    elif as_csv:
        end_quietly_with_the_pipe()
        write_csv(table.column_names, rows, sys.stdout.buffer)
    else:
        cells = [
            ["" if cell is None else str(cell) for cell in row] for row, _ in zip(rows, range(_MOST_ROWS), strict=False)
        ]
        headings = [
            f"{'<' * (not str(each.type).startswith(('int', 'double', 'dec')))}{each.name}" for each in table.schema
        ]
        heading = count(len(table), "row") + f", of which the first {_MOST_ROWS:,}. --csv gives all" * (
            len(table) > len(cells)
        )
        show(None, [TextTable(heading, headings, cells) if any(map(any, cells)) else Text(heading)])


def _plain(cell: object) -> object:
    if isinstance(cell, float):
        return cell if math.isfinite(cell) else None
    if isinstance(cell, list | tuple):
        return [*map(_plain, cell)]
    return float(cell) if type(cell).__name__ == "Decimal" else cell  # type: ignore[arg-type]


def export(
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="FILE", help="Default: print it.")] = None,
    format: Annotated[
        str | None, typer.Option(metavar="v3|csv", help="Default: csv for a .csv file, or else v3.")
    ] = None,
    store: Store = None,
    private: Annotated[bool, typer.Option("--private", help="Include private results and host names.")] = False,
    as_json: Json = False,
) -> None:
    """Write every result as v3 records for PyTorch's database, or as CSV.

    Example: rankwise history export -o results.csv
    """
    needs_extra()
    from rankwise.core.terminal import end_quietly_with_the_pipe, show_verdict
    from rankwise.history import api

    end_quietly_with_the_pipe()
    format = format or ("csv" if (output or "").lower().endswith(".csv") else "v3")
    to_file = output not in (None, "-")
    if as_json and not to_file and format.lower() == "csv":
        raise RankwiseError("CSV and --json cannot both be printed. Give -o FILE for the CSV.")
    written = api.export(str(output) if to_file else sys.stdout.buffer, store, format=format, private=private)
    if to_file:
        show_verdict(f"Wrote {count(written, 'result')} to {output}.", as_json, path=output, results=written)


def compact(store: Store = None, as_json: Json = False) -> None:
    """Merge the store's small files, so that it reads faster. Others may go on using it.

    Example: rankwise history compact --store s3://bucket/history
    """
    needs_extra()
    from rankwise.core.terminal import show_verdict
    from rankwise.history.storage.store import Store as Opened

    before, after = Opened(store).compact()
    verdict = f"Merged {count(before, 'file')} into {after:,}." if after < before else "There is nothing to merge."
    show_verdict(verdict, as_json, files_before=before, files_after=after)
