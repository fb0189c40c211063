"""Reads the JSON that one of our own commands has printed into a file."""

from typing import TypeVar

import msgspec

from rankwise.core.compression import whole_text
from rankwise.core.documents import Documents
from rankwise.core.errors import RankwiseError
from rankwise.core.text import without_colours
from rankwise.inputs.sources import Source

MOST_BYTES = 256 << 20
_Saved = TypeVar("_Saved")


def saved_text(source: Source) -> str:
    """A launcher's lines around the result may be in any encoding."""
    return without_colours(whole_text(source.open, source.name, MOST_BYTES)).decode(errors="replace")


def saved_results(text: str, name: str, kind: str, version: int, shape: type[_Saved]) -> list[_Saved]:
    """A file may hold several, and a launcher's lines around them."""
    if f'"{kind}"' not in text:
        return []
    found = [document.value for document in Documents(text, amid_text=True) if document.value.get("format") == kind]
    if not found:
        raise RankwiseError(f"{name} is damaged or ends early. Save it again.")
    if any(type(each.get("schema")) is int and each["schema"] > version for each in found):
        raise RankwiseError(f"{name} was written by a later rankwise. Upgrade to read it.")
    try:
        return [msgspec.convert(each, shape, strict=False) for each in found]
    except msgspec.ValidationError as error:
        raise RankwiseError(f"{name} is damaged: {error}. Save it again.") from None
