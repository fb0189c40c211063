"""Reads the TOML files that users write: suites, and rules for logs."""

import difflib
import re
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import TypeVar

import msgspec
import re2

from rankwise.core.compression import as_utf8, whole_text
from rankwise.core.errors import RankwiseError

_MOST_BYTES = 1 << 20
# tomllib takes time in the square of a key's parts.
_MOST_KEY_PARTS = 64
_DEEP_KEY = (
    rf"""(?m)(?:^|[\[{{,])[ \t]*(?:(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*\.[ \t]*){{{_MOST_KEY_PARTS}}}"""
)
_Shape = TypeVar("_Shape")


def read_toml(path: str, shape: type[_Shape], version: int, keys: Collection[str], help: str) -> _Shape:
    """`keys` are those of all its tables, and `help` is what to say of a mistake that is no misspelt key."""
    text = as_utf8(whole_text(lambda: Path(path).expanduser().open("rb"), path, _MOST_BYTES), path)
    if deep := re2.search(_DEEP_KEY, text):
        line_number = text.count("\n", 0, deep.start()) + 1
        raise RankwiseError(f"{path}, line {line_number}: a key passes the limit of {_MOST_KEY_PARTS} parts. {help}")
    try:
        plain = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        # Spelt out, since the fault may be a character that does not show.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1].rstrip("\r")[:120] if place else ""
        escape = " Write text with a backslash in 'single quotes'." if "\\" in line else ""
        shown = f" That line is {line!r}." if line else ""
        raise RankwiseError(f"{path} is not valid TOML: {error}.{shown}{escape or f' {help}'}") from None
    if isinstance(plain.get("version"), int) and plain["version"] > version:
        raise RankwiseError(f"{path} is for a later rankwise. Upgrade to use it.")
    try:
        return msgspec.convert(plain, shape)
    except msgspec.ValidationError as error:
        reason = str(error).replace("`$.", "`")
        unknown = re.search(r"unknown field `(.*?)`", reason)
        near = difflib.get_close_matches(unknown[1], keys, 1) if unknown and unknown[1] not in keys else []
        raise RankwiseError(f"{path}: {reason}. {f'Did you mean {near[0]}?' if near else help}") from None
