"""Recovers what it can from the text of one event that is not valid JSON.

Patterns pick out the event's name, its other fields and each of its args that parses. A new event is
written from those.
"""

import json
import re
from typing import Any

import msgspec

from rankwise.traces.kineto.events import DECODE_ERRORS, decode_events

LOST = "lost"  # in place of a fault, for an event that is beyond repair

_CONTROL = re.compile(r"[\x00-\x1f]")
_STRAY_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_NOT_FINITE = re.compile(r"(?<=[:\[,])\s*[-+]?(?:inf(?:inity)?|nan)(?=\s*[,\]}])", re.IGNORECASE)
_PHASE = re.compile(r'"ph"\s*:\s*"(.)"')
_ARGS = re.compile(r'"args"\s*:\s*\{')
# A name runs to the quote that comes before the event's next key, whatever quotes it holds.
_NAME = re.compile(r'"name"\s*:\s*"(.*?)"\s*(?:,\s*"(?:ph|cat|pid|tid|ts|dur|args|id)"\s*:|\}\s*$)', re.DOTALL)
_FIELD = re.compile(r'"(cat|pid|tid|ts|dur)"\s*:\s*("[^"\\]{0,200}"|-?\d{1,40}(?:\.\d+)?(?:[eE][-+]?\d+)?)\s*[,}]')
_KEY = re.compile(r'"([\w ()/%.]{1,60})"\s*:\s*')
_VALUE = json.JSONDecoder(parse_constant=lambda _: None)
# Each attempt at a broken value costs time in proportion to the text before it.
_MOST_ARGS_CHARS = 1 << 16
_COLON_REACH_CHARS = 80  # how much white space may lie between a key and its colon


def mend(damaged: bytes) -> tuple[bytes | None, str]:
    """Valid JSON for the event, or None if it is no span or is beyond repair, and what was wrong with it."""
    text = damaged.decode("utf-8", "replace")
    fault = _fault(damaged, text)
    text = _CONTROL.sub(" ", text)
    phases = _PHASE.findall(text)
    if len(phases) != 1:  # none, or the remains of two events that were written over each other
        return None, LOST
    if phases[0] != "X":
        return None, fault
    name = _NAME.search(text)
    rest = text[: name.start()] + text[name.end(1) + 1 :] if name else text  # so that nothing in it passes for a key
    args = _ARGS.search(rest)
    fields: dict[str, str] = {}
    for key, value in _FIELD.findall(rest):
        fields.setdefault(key, value)
    if "ts" not in fields or "dur" not in fields:
        return None, LOST
    fields["name"] = json.dumps(_unescape(name[1]) if name else "unknown")
    fields["args"] = json.dumps(_readable_args(rest[args.end() :]) if args else {})
    mended = ('{"ph":"X",' + ",".join(f'"{key}":{value}' for key, value in fields.items()) + "}").encode()
    try:
        decode_events(b"[" + mended + b"]")
    except DECODE_ERRORS:
        return None, LOST
    return mended, fault


def _fault(damaged: bytes, text: str) -> str:
    name = _NAME.search(text)
    if text.encode() != damaged:
        return "invalid UTF-8"
    if _STRAY_CONTROL.search(text) or (name and _CONTROL.search(name[1])):
        return "control bytes"
    if name and _unescape(name[1]) == name[1] and re.search(r'["\\]', name[1]):
        return "a bare quote or backslash"
    if _NOT_FINITE.search(text):
        return "inf or nan"
    return "a malformed value"


def _unescape(name: str) -> str:
    try:
        return msgspec.json.decode(f'"{name}"', type=str)
    except DECODE_ERRORS:
        return name


def _readable_args(text: str) -> dict[str, Any]:
    """Every key whose value parses. A broken value costs that key alone."""
    text = _NOT_FINITE.sub("null", text[:_MOST_ARGS_CHARS])
    args: dict[str, Any] = {}
    position = 0
    while key := _KEY.search(text, position):
        position = key.end()
        try:
            value, end = _VALUE.raw_decode(text, position)
            msgspec.json.decode(json.dumps(value))  # which is stricter than `json`
        except (ValueError, *DECODE_ERRORS):
            continue
        was_next_key = text[end : end + _COLON_REACH_CHARS].lstrip().startswith(":")  # so the value is missing
        if not was_next_key:
            args[key[1]], position = value, end
    return args
