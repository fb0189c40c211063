"""Puts styles, scripts, data and a body into one file."""

import base64
import hashlib
import re
from html import escape
from importlib.resources import files
from importlib.resources.abc import Traversable

from rankwise.core.terminal import to_json
from rankwise.core.text import printable

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:; \
script-src 'sha256-{digest}'{trust}">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>{style}</style>
</head>
<body>
<header><span class="brand">rankwise</span><nav id="contents"></nav><button id="theme">Light or dark</button></header>
<main id="main">
<h1>{headline}</h1>
<p class="lead">{lead}</p>
<noscript><p>The charts and tables of this page need JavaScript.</p></noscript>
</main>
<div id="tip" role="tooltip" hidden></div>
<script id="data" type="application/json">{data}</script>
<script>{script}</script>
</body>
</html>
"""


def _asset(name: str | Traversable) -> str:
    return (files(__package__).joinpath(name) if isinstance(name, str) else name).read_text("utf-8")


def _headline_and_lead(verdict: str) -> tuple[str, str]:
    """Splits the verdict at its first colon or full stop."""
    breaks = [verdict.find(mark) for mark in (": ", ". ")]
    end = min((position for position in breaks if position > 0), default=len(verdict))
    headline = printable(verdict[:end].rstrip("."))
    lead = re.sub(r"(?<=\d) us\b", " µs", printable(verdict[end + 2 :]))
    return headline, lead[:1].upper() + lead[1:]


def page(verdict: str, data: object, scripts: tuple[str | Traversable, ...], loads_data: bool = False) -> bytes:
    """Text from traces reaches the page only escaped or as JSON, which the scripts insert as text."""
    script = "\n".join(['"use strict";', *map(_asset, ("common.js", "table.js", *scripts))])
    headline, lead = _headline_and_lead(verdict)
    return _PAGE.format(
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        trust=" 'strict-dynamic'" if loads_data else "",  # lets the script load further ones, which hold the data
        title=escape(f"rankwise: {headline}"),
        style=_asset("page.css"),
        headline=escape(headline),
        lead=escape(lead),
        data=to_json(data, compact=True).replace("<", "\\u003c"),  # so that no text can close the element
        script=script,
    ).encode()
