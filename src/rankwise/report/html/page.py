"""Puts styles, scripts, data and a body into one file."""

import base64
import hashlib
import re
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from importlib.resources.abc import Traversable

from rankwise.core.terminal import to_json
from rankwise.core.text import capitalised, printable

_MOST_WARNINGS, _LONGEST_WARNING = 500, 1000
_LONGEST_HEADLINE = 70
_CLAUSE = re.compile(r", which (?=takes )")
# A lead may also open with the name of an event, such as aten::mm, whose case must stay.
_OUR_OPENING = re.compile(r"(?:an?|each|every|its?|no|one|only|ranks?|steps?|the|their|they) ")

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
<h1 class="{size}">{headline}</h1>
<p class="lead">{lead}</p>
<noscript><p>The charts and tables of this page need JavaScript.</p></noscript>
</main>
<div id="tip" role="status" hidden></div>
<div id="cursor" hidden></div>
<script id="data" type="application/json">{data}</script>
<script>{script}</script>
</body>
</html>
"""


def _asset(name: str | Traversable) -> str:
    return (files(__package__).joinpath(name) if isinstance(name, str) else name).read_text("utf-8")


def _headline_and_lead(verdict: str) -> tuple[str, str]:
    """Splits the verdict at its first colon or full stop or, if that leaves too much, at a comma before that."""
    verdict = printable(verdict)
    end = min((position for mark in (": ", ". ") if (position := verdict.find(mark)) > 0), default=len(verdict))
    headline, lead = verdict[:end].rstrip("."), verdict[end + 2 :]
    if len(headline) > _LONGEST_HEADLINE and (clause := _CLAUSE.search(headline)):
        return headline[: clause.start()], f"It {verdict[clause.end() :]}"
    return headline, capitalised(lead) if _OUR_OPENING.match(lead) else lead


def _prose(text: str) -> str:
    """As `prose` in common.js."""
    return re.sub("`([^`]+)`", r"<code>\1</code>", re.sub(r"(?<=\d) us\b", " µs", escape(text)))


def warnings_data(verdict: str, warnings: Sequence[str]) -> dict[str, object]:
    unsaid = [warning for warning in warnings if warning not in verdict]
    return {
        "warnings": [warning[:_LONGEST_WARNING] for warning in unsaid[:_MOST_WARNINGS]],
        "more_warnings": max(len(unsaid) - _MOST_WARNINGS, 0),
    }


def _chart_library() -> str:
    """It takes its locale from the browser, whose setting on a bare Linux host is one that it cannot parse."""
    source = _asset("vendor/uPlot.iife.min.js")
    return f'const uPlot = ((navigator) => {{\n{source}\nreturn uPlot;\n}})({{ language: "en" }});'


def page(verdict: str, data: object, scripts: tuple[str | Traversable, ...], loads_data: bool = False) -> bytes:
    """Text from traces reaches the page only escaped or as JSON, which the scripts insert as text."""
    has_charts = "charts.js" in scripts
    library = [f"/* {_asset('vendor/LICENSE')} */", _chart_library()] if has_charts else []
    script = "\n".join(['"use strict";', *library, *map(_asset, ("common.js", "table.js", *scripts))])
    headline, lead = _headline_and_lead(verdict)
    return _PAGE.format(
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        trust=" 'strict-dynamic'" if loads_data else "",  # lets the script load further ones, which hold the data
        title=escape(f"rankwise: {headline}"),
        style=(_asset("vendor/uPlot.min.css") if has_charts else "") + _asset("page.css"),
        size="long" if len(headline) > _LONGEST_HEADLINE else "",
        headline=_prose(headline),
        lead=_prose(lead),
        data=to_json(data, compact=True).replace("<", "\\u003c"),  # so that no text can close the element
        script=script,
    ).encode()
