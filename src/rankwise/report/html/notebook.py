"""A result's text and tables as plain HTML, which every notebook shows, even one that is not trusted."""

from collections.abc import Iterable
from html import escape

from rankwise.core.terminal import Block, Text, TextTable
from rankwise.core.text import printable


def _safe(text: str) -> str:
    return escape(printable(text)).replace("$", "<span>$</span>")  # or notebooks would read mathematics into it


def fragment(blocks: Iterable[Block]) -> str:
    return (
        "<div>" + "\n".join(_table(each) if isinstance(each, TextTable) else _text(each) for each in blocks) + "</div>"
    )


def _text(block: Text) -> str:
    if block.bold:
        return f"<h3>{_safe(block.text)}</h3>"
    indent = 1.5 * block.label.startswith(" ")
    return f'<p style="margin: 0.3em 0 0.3em {indent}em"><b>{_safe(block.label)}</b>{_safe(block.text)}</p>'


def _table(table: TextTable) -> str:
    sides = ["left" if heading.startswith("<") else "right" for heading in table.headings]

    def row(tag: str, cells: Iterable[str]) -> str:
        return (
            "<tr>"
            + "".join(
                f'<{tag} style="text-align: {side}">{_safe(cell)}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )
            + "</tr>"
        )

    rows = [
        row("th", (heading.removeprefix("<") for heading in table.headings)),
        *(row("td", each) for each in table.rows),
    ]
    return f"<details><summary>{_safe(table.title)}</summary><table>{''.join(rows)}</table></details>"
