"""The typed form of a trace event, and the decoders that make it."""

from typing import Any, TypeVar, Union

import msgspec

_Item = TypeVar("_Item")

NO_ARGS = msgspec.Raw(b"{}")
DECODE_ERRORS = (msgspec.MsgspecError, UnicodeError, RecursionError)


class Span(msgspec.Struct, gc=False, tag_field="ph", tag="X"):
    """A complete event. Its args stay text, since few are ever looked at."""

    name: str = ""
    cat: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = float("nan")
    dur: float = 0.0
    args: msgspec.Raw = NO_ARGS


class SpanText(msgspec.Struct, gc=False, tag_field="ph", tag="X"):
    """A span's times as they were written, for those with more digits than a double holds."""

    ts: msgspec.Raw = msgspec.Raw(b"0")
    dur: msgspec.Raw = msgspec.Raw(b"0")


class Instant(msgspec.Struct, gc=False, tag_field="ph", tag="i"):
    name: Any = None
    args: msgspec.Raw = NO_ARGS


# The other phases of the Trace Event Format. An empty struct is the cheapest way to step over one.
_SKIPPED = [
    msgspec.defstruct(f"Phase{ord(phase)}", [], tag_field="ph", tag=phase, gc=False)
    for phase in "BEICbnestfPNODMVvRc()STpF="
]


def _decoder(span: type) -> msgspec.json.Decoder[list[Any]]:
    event: Any = Union[(span, Instant, *_SKIPPED)]
    return msgspec.json.Decoder(list[event], strict=False)  # not strict: Ascend writes times as strings


decode_events = _decoder(Span).decode
decode_times = _decoder(SpanText).decode


def decode_each(decoder: msgspec.json.Decoder[list[_Item]], texts: list[msgspec.Raw], default: _Item) -> list[_Item]:
    """Decodes many events' args in one call. Those that do not fit get the default."""
    try:
        return decoder.decode(b"[" + b",".join(texts) + b"]")
    except DECODE_ERRORS:
        if len(texts) <= 1:
            return [default]
        half = len(texts) // 2  # halving finds the few bad ones in few calls
        return decode_each(decoder, texts[:half], default) + decode_each(decoder, texts[half:], default)
