"""Turns a rank's raw trace into the one that is kept: stamped, minified and compressed.

It runs in a process of its own, streams the file twice, and keeps each number's digits as they were written.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import deflate
import msgspec
from msgspec import Raw

from rankwise.capture.stamps import Stamper
from rankwise.core.compression import text_chunks
from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic
from rankwise.records.memory_notes import LINE_ARGUMENT, HeldTensor
from rankwise.records.trace_notes import CALL_MARKER, CLOCK_MARKER, CallNote, Notes, unpacked_paths
from rankwise.traces.kineto.events import Span
from rankwise.traces.kineto.splitter import EventStream
from rankwise.traces.vocabulary import is_comm_kernel

# On a transformer's step, libdeflate's level 11 gives 17.9 times at 4 MB/s, and level 9 gives 17.1 at 24. zlib's best
# is 15.9. A trace that would take minutes gets the quicker one.
_LEVEL, _QUICK_LEVEL, _QUICK_FROM_BYTES = 11, 9, 100 << 20
_MEMBER_BYTES = 16 << 20
# What repeats comes first and the digits last, so that one match covers the former.
_ORDER = ("ph", "cat", "pid", "tid", "args", "name", "dur", "ts")
_COLLECTOR_THREAD = 1 << 30  # no real thread has such an id

_Event = dict[str, Any]
_decode = msgspec.json.Decoder(list[dict[str, Raw]]).decode
_decode_args = msgspec.json.Decoder(dict[str, Raw]).decode


def pack(raw: Path, notes: Notes, target: Path) -> None:
    stamper = Stamper(notes)
    with raw.open("rb") as file:
        stream = EventStream(text_chunks(file))
        for batch in stream:
            for event in batch.events:
                if type(event) is Span:
                    stamper.add(event)
    if not stream.closed:
        raise RankwiseError("PyTorch's export ends early, as it does on a full disk.")
    header = json.loads((stream.before + b'"traceEvents":[]' + stream.after).decode(errors="replace"), strict=False)
    del header["traceEvents"]
    header |= {"traceName": target.name, "rankwise": notes.facts | _tensors(notes, stamper)}
    level = _LEVEL if raw.stat().st_size < _QUICK_FROM_BYTES else _QUICK_LEVEL
    with atomic(target) as out:
        text, separator = bytearray(json.dumps(header, separators=(",", ":"))[:-1].encode() + b',"traceEvents":['), b""
        for events in _events(raw, notes, stamper):
            if events:
                text += separator + _minified(events)
                separator = b","
            if len(text) > _MEMBER_BYTES:
                out.write(deflate.gzip_compress(text, level))
                text.clear()
        out.write(deflate.gzip_compress(text + b"]}", level))


def _tensors(notes: Notes, stamper: Stamper) -> dict[str, Any]:
    """The census, with its times moved from the rank's clock to the trace's."""
    if notes.tensors is None or (offset_us := stamper.offset_us) is None:
        return {}
    tensors = [HeldTensor(*tensor) for tensor in notes.tensors]
    moved = [tensor._replace(freed_us=tensor.freed_us and round(tensor.freed_us + offset_us, 3)) for tensor in tensors]
    return {"tensors": moved}


def _minified(events: list[_Event]) -> bytes:
    ordered = [{key: event[key] for key in _ORDER if key in event} | event for event in events]
    text = msgspec.json.format(msgspec.json.encode(ordered), indent=-1)[1:-1]
    return text if text.isascii() else text.decode(errors="replace").encode()


def _events(raw: Path, notes: Notes, stamper: Stamper) -> Iterator[list[_Event]]:
    stamps, foreign_steps, position = stamper.stamps(), stamper.foreign_steps(), -1
    by_external_id: dict[bytes, CallNote] = {}
    lines_by_address: dict[int, list[str]] = defaultdict(list)  # the earliest last
    for address, line in reversed(notes.allocation_lines or ()):
        lines_by_address[address].append(line)
    unfinished = f"ProfilerStep#{notes.unfinished_step}"
    with raw.open("rb") as file:
        for batch in EventStream(text_chunks(file)):
            kept: list[_Event] = []
            for typed, event in zip(batch.events, _decode(batch.text), strict=True):
                if type(typed) is Span:
                    position += 1
                    if typed.name.startswith((CALL_MARKER, CLOCK_MARKER)) or position in foreign_steps:
                        continue
                    if typed.name == unfinished:  # it holds whatever the job did after its last step
                        event["name"] = Raw(b'"after the last step"')
                    if position in stamps or (typed.cat == "kernel" and is_comm_kernel(typed.name)):
                        _stamp(event, stamps.get(position), by_external_id)
                elif lines_by_address and bytes(event.get("name", b"")) == b'"[memory]"':
                    _add_line(event, lines_by_address)
                kept.append(event)
            yield kept
    yield list(_collections(notes, stamper))


def _stamp(event: _Event, note: CallNote | None, by_external_id: dict[bytes, CallNote]) -> None:
    """A kernel has the External id of the host event that launched it, and host events come first in the file."""
    args: dict[str, Any] = _decode_args(event.get("args", b"{}"))
    external_id = bytes(args.get("External id", b""))
    if note and external_id:
        by_external_id[external_id] = note
    if note := note or by_external_id.get(external_id):
        args |= {"comms_kind": note.kind, "comms_group": note.group, "comms_size_bytes": note.size_bytes}
        args |= {"comms_dtype": note.dtype, "comms_reduction": note.reduction} if note.reduction else {}
        event["args"] = args | ({} if note.peer is None else {"comms_peer": note.peer}) | {"comms_id": note.comms_id}


def _add_line(event: _Event, lines_by_address: dict[int, list[str]]) -> None:
    args = msgspec.json.decode(event["args"])
    lines = lines_by_address.get(args.get("Addr"))
    if args.get("Bytes", 0) > 0 and lines and (line := lines.pop()):
        event["args"] = args | {LINE_ARGUMENT: line}


def _collections(notes: Notes, stamper: Stamper) -> Iterator[_Event]:
    """A collection stops every Python thread, so they have a row of their own."""
    if not notes.collections or (offset_us := stamper.offset_us) is None:
        return
    row = {"pid": stamper.process, "tid": _COLLECTOR_THREAD}
    yield {"ph": "M", "name": "thread_name", **row, "args": {"name": "garbage collector"}}
    for start_ns, end_ns, generation in notes.collections:
        times = {"ts": round(start_ns / 1000 + offset_us, 3), "dur": (end_ns - start_ns) / 1000}
        yield {
            "ph": "X",
            "cat": "python_function",
            "name": "Python GC",
            **row,
            **times,
            "args": {"generation": generation},
        }


def main(name: str) -> None:
    target = Path(name)
    raw, notes_path = unpacked_paths(target)
    try:
        notes = Notes(**json.loads(notes_path.read_bytes()))
        pack(raw, notes._replace(calls=[CallNote(*call) for call in notes.calls]), target)
        raw.unlink()
    except Exception as error:
        kept = target.with_suffix("")
        with suppress(OSError):
            raw.replace(kept)
        rest = f" PyTorch's own export is kept as {kept}." if kept.exists() else ""
        print(f"rankwise: Cannot finish {target}. {error}{rest} The job goes on.", file=sys.stderr)
    finally:
        with suppress(OSError):
            notes_path.unlink()
