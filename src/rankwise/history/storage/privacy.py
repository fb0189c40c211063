"""What must not be shown: credentials in any result, and results that have been made private."""

import re

import duckdb
import pyarrow as pa

from rankwise.core.credentials import HIDDEN, is_secret, message_without_credentials, without_credentials
from rankwise.history.importers.record import LABELS, params_of

PRIVATE_FLEET = r"(?i) ?\(private\)"  # as AWS Device Farm's phones are named
FREE_TEXT = (*LABELS, "params", "metric", "unit", "text", "repo", "branch", "run", "job", "machine")
_INTERNAL_ADDRESS = re.compile(
    r"(?<![\w.-])(?:(?:10|127|192\.168|172\.(?:1[6-9]|2\d|3[01]))(?:\.\d{1,3}){2,3}|"
    r"[\w.-]{1,200}\.(?:internal|local|lan|corp))(?![\w-]|\.\w)"
)


def shown(column: str, text: str) -> str:
    """A column's text as others may see it."""
    if column == "text":
        return _INTERNAL_ADDRESS.sub("HOST", message_without_credentials(text))
    if column == "params" and any(is_secret(*pair) for pair in params_of(text).items()):
        pairs = params_of(text).items()
        text = ", ".join(f"{name}={HIDDEN if is_secret(name, value) else value}" for name, value in pairs)
    return without_credentials(text)


def replacements(connection: duckdb.DuckDBPyConnection, view: str) -> list[str]:
    """SQL for each column of `view` that holds a credential, as a store from before they were kept out may."""
    lists = ", ".join(f"list(DISTINCT {column})" for column in FREE_TEXT)
    (distinct,) = connection.execute(f"SELECT {lists} FROM {view}").fetchall()
    found = []
    for column, texts in zip(FREE_TEXT, distinct, strict=True):
        if changed := {text: clean for text in texts or () if text and (clean := shown(column, text)) != text}:
            connection.register(f"clean_{column}", pa.table({"raw": list(changed), "clean": list(changed.values())}))
            found.append(f"coalesce((SELECT clean FROM clean_{column} WHERE raw = {column}), {column}) AS {column}")
    return found


def public_twins(view: str) -> str:
    """SQL for the `batch` and `position` of each public result that another file has added again as private."""
    same = [
        *(f"regexp_replace({label}, '{PRIVATE_FLEET}', '')" for label in ("device", "arch")),
        *(label for label in LABELS if label not in ("device", "arch")),
        *("params", "metric", "value", "samples", "status", "text", "commit", "run", "job"),
    ]
    return f"""
        WITH near AS (
            SELECT batch, position, private, hash({", ".join(same)}) AS content FROM {view}
            WHERE coalesce(commit, '') IN (SELECT coalesce(commit, '') FROM {view} WHERE private))
        SELECT batch, position FROM near AS public WHERE NOT private AND EXISTS (
            FROM near WHERE near.private AND near.content = public.content AND near.batch != public.batch)
    """
