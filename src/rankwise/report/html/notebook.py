"""A result's text and tables as plain HTML, which every notebook shows, even one that is not trusted."""

from collections.abc import Iterable
from html import escape

from rankwise.core.terminal import Block, Text, TextTable
from rankwise.core.text import printable


def _safe(text: str) -> str:
    return escape(printable(text)).replace("$", "<span>$</span>")  # or notebooks would read mathematics into it


def fragment(blocks: Iterable[Block]) -> str:
    elements = [_table(block) if isinstance(block, TextTable) else _text(block) for block in blocks]
    return "<div>" + "\n".join(elements) + "</div>"


def _text(block: Text) -> str:
    if block.bold:
        return f"<h3>{_safe(block.text)}</h3>"
    indent = 1.5 if block.label.startswith(" ") else 0.0
    return f'<p style="margin: 0.3em 0 0.3em {indent}em"><b>{_safe(block.label)}</b>{_safe(block.text)}</p>'


def _table(table: TextTable) -> str:
    alignments = ["left" if heading.startswith("<") else "right" for heading in table.headings]
    headings = [heading.removeprefix("<") for heading in table.headings]
    rows = [_row("th", headings, alignments), *(_row("td", cells, alignments) for cells in table.rows)]
    return f"<details><summary>{_safe(table.title)}</summary><table>{''.join(rows)}</table></details>"


def _row(tag: str, cells: Iterable[str], alignments: list[str]) -> str:
    elements = [
        f'<{tag} style="text-align: {alignment}">{_safe(cell)}</{tag}>'
        for alignment, cell in zip(alignments, cells, strict=True)
    ]
    return f"<tr>{''.join(elements)}</tr>"
