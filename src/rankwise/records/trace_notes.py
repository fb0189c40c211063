"""What a rank knows and PyTorch's profiler does not. It passes from the rank to the packer, beside the raw trace."""

from pathlib import Path
from typing import Any, NamedTuple

NOTES_VERSION = 1  # of the "rankwise" key and the `comms_*` arguments in a packed trace
CALL_MARKER, CLOCK_MARKER = "rankwise.call#", "rankwise.clock#"
# Events that say what a step did: it evaluated the model, or a language model read a prompt or made a token.
EVALUATES, PREFILLS, DECODES = "rankwise.evaluation", "rankwise.prefill", "rankwise.decode"
SYNCHRONIZED_GC = "rankwise.parallel.synchronize_gc"  # the event around each of its collections


class CallNote(NamedTuple):
    number: int
    comms_id: str
    kind: str
    group: str
    size_bytes: int
    peer: int | None
    start_ns: int
    end_ns: int  # 0 where unknown
    thread: int  # the one that saw the end, or 0
    transfers: int  # the most events that gloo shows for it
    dtype: str | None = None
    reduction: str | None = None  # an all-reduce's


class Notes(NamedTuple):
    """Times are on the rank's monotonic clock."""

    facts: dict[str, Any]
    calls: list[CallNote]
    collections: list[tuple[int, int, int]]  # start, end and generation
    clock_ns: list[int]  # by clock marker
    unfinished_step: int | None
    tensors: list[Any] | None = None  # each a `HeldTensor`, from when the window began
    allocation_lines: list[tuple[int, str]] | None = None  # each one's address and source line, in order of time


def unpacked_paths(target: Path) -> tuple[Path, Path]:
    """The raw trace and its notes."""
    return target.with_name(f".{target.name}.raw"), target.with_name(f".{target.name}.notes")
