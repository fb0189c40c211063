"""Prints a result as JSON or as wrapped text and tables. Text from traces is never interpreted."""

import os
import shutil
import signal
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from rankwise.core.text import printable

_WIDEST = 120


class Text(NamedTuple):
    text: str = ""
    label: str = ""  # stands before the first line, and indents the rest
    bold: bool = False


class TextTable(NamedTuple):
    title: str
    headings: Sequence[str]  # a leading "<" aligns the column left
    rows: Sequence[Sequence[str]]


Block = Text | TextTable


def to_json(result: object, compact: bool = False) -> str:
    plain = msgspec.to_builtins(result, str_keys=True)
    try:
        text = msgspec.json.format(msgspec.json.encode(plain), indent=-1 if compact else 1)
        if text.isascii():
            return text.decode()
    except UnicodeEncodeError:  # a file name that is not UTF-8
        pass
    import json  # escapes the rest, so that the output is right in any encoding

    return json.dumps(plain, separators=(",", ":")) if compact else json.dumps(plain, indent=1)


def end_quietly_with_the_pipe() -> None:
    if hasattr(signal, "SIGPIPE"):  # so that `| head` does not look like a failed check
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)


def show_verbatim(text: str) -> None:
    end_quietly_with_the_pipe()
    print(text, flush=True)


def show(result: object, blocks: Iterable[Block] | None) -> None:
    """With no blocks, prints the result as JSON."""
    end_quietly_with_the_pipe()
    if blocks is None:
        print(to_json(result), flush=True)
        return
    terminal = sys.stdout.isatty()
    width = min(max(shutil.get_terminal_size().columns, 40), _WIDEST) if terminal else _WIDEST
    styled = terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    for block in blocks:
        if isinstance(block, TextTable):
            lines, bold = _table(block, width), 2  # the blank line and the title
        else:
            lines = _text(block, width)
            bold = len(lines) if block.bold else 0
        print("\n".join(f"\x1b[1m{line}\x1b[0m" if styled and at < bold else line for at, line in enumerate(lines)))
    sys.stdout.flush()


def show_verdict(verdict: str, as_json: bool, **fields: object) -> None:
    """For a verb whose result is one sentence."""
    show({"schema": 1, "verdict": verdict, **fields}, None if as_json else [Text(verdict, bold=True)])


def warning_blocks(warnings: Sequence[str], most: int | None) -> list[Block]:
    shown = warnings if most is None or len(warnings) <= most + 1 else warnings[:most]
    blocks: list[Block] = [Text(warning, "Warning: ") for warning in shown]
    if len(shown) < len(warnings):
        blocks.append(Text(f"{len(warnings) - len(shown):,} more warnings are shown with --verbose."))
    return [Text(), *blocks] if blocks else []


def _text(block: Text, width: int) -> list[str]:
    indents = {"initial_indent": block.label, "subsequent_indent": " " * len(block.label)}
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False, **indents)  # type: ignore[arg-type]
    return wrapper.wrap(printable(block.text)) or [""]


def _table(table: TextTable, width: int) -> list[str]:
    left = [heading.startswith("<") for heading in table.headings]
    rows = [[heading.removeprefix("<") for heading in table.headings], *([*map(printable, row)] for row in table.rows)]
    filled = [index for index in range(len(left)) if any(row[index] not in ("", "-") for row in rows[1:])]
    left, rows = [left[index] for index in filled], [[row[index] for index in filled] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths = [min(each, width) for each in widths]
    while sum(widths) + 2 * len(widths) > width:
        widest = max(range(len(widths)), key=lambda index: (left[index], widths[index]))
        if not left[widest] or widths[widest] <= 20:
            break
        widths[widest] -= 1

    def cell(text: str, index: int) -> str:
        text = text if len(text) <= widths[index] else text[: widths[index] - 3] + "..."
        return text.ljust(widths[index]) if left[index] else text.rjust(widths[index])

    return ["", printable(table.title), *("  " + "  ".join(map(cell, row, range(len(row)))).rstrip() for row in rows)]
