"""Steps that are marked by something other than `ProfilerStep`: an inference server's annotations, or a user's."""

import re
from dataclasses import replace

import numpy as np

from rankwise.core.text import name_matcher
from rankwise.traces.columns import Role, Trace

PREFILL, DECODE, MIXED = "prefill", "decode", "mixed"

# SGLang's, then vLLM's.
_SERVERS = (re.compile(r"step\[[A-Z_]+[ \]]"), re.compile(r"execute_(?:\d+_)?(?:context|new)_\d+"))
_VLLM = re.compile(r"context_(\d{1,9})\(.*_generation_(\d{1,9})\(")
_MARKABLE = (Role.STEP, Role.ANNOTATION, Role.WRAPPER, Role.OPERATOR, Role.PYTHON)


def with_markers(trace: Trace, marker: str | None) -> Trace:
    """The trace with the marked events as its steps. Without a user's marker, `ProfilerStep` comes first."""
    events = trace.events
    if marker is None and trace.step_numbers:
        return trace
    if marker is None:
        candidates = events.has_role(Role.ANNOTATION)
        options = [[bool(pattern.match(name)) for name in events.names] for pattern in _SERVERS]
    else:
        candidates = events.has_role(*_MARKABLE)
        options = [[name == marker for name in events.names], [*map(name_matcher([marker]), events.names)]]
    for wanted in options:
        if (marked := candidates & np.array(wanted, bool)[events.name]).any():
            break
    role = np.where(marked, Role.STEP, np.where(events.role == Role.STEP, Role.ANNOTATION, events.role)).astype(np.int8)
    return replace(trace, events=replace(events, role=role), step_numbers={})


def common_annotations(trace: Trace) -> list[str]:
    counts = np.bincount(trace.events.name[trace.events.role == Role.ANNOTATION])
    return [trace.events.names[name] for name in np.argsort(-counts, kind="stable")[:5].tolist() if counts[name]]


def step_kind(name: str) -> str | None:
    """Whether an inference step is `prefill`, `decode` or `mixed`."""
    if requests := _VLLM.search(name[:500]):
        prefill, decode = int(requests[1]) > 0, int(requests[2]) > 0
    else:
        words = name.lower()
        prefill, decode = (
            any(word in words for word in (*own, "mixed")) for own in (("prefill", "[extend"), ("decode", "verify"))
        )
    return MIXED if prefill and decode else PREFILL if prefill else DECODE if decode else None
