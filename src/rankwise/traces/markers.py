"""Steps that are marked by something other than `ProfilerStep`: an inference server's annotations, or a user's."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankwise.core.arrays import Mask
from rankwise.core.text import name_matcher
from rankwise.traces.columns import Events, Role, Trace
from rankwise.traces.vocabulary import SEARCHED_CHARS, step_number

PREFILL, DECODE, MIXED = "prefill", "decode", "mixed"

# SGLang's, then vLLM's.
_SERVER_STEPS = (re.compile(r"step\[[A-Z_]+[ \]]"), re.compile(r"execute_(?:\d+_)?(?:context|new)_\d+"))
# vLLM counts the step's requests of each kind. Other names are searched for these words.
_VLLM_REQUESTS = re.compile(r"context_(\d{1,9})\(.*_generation_(\d{1,9})\(")
# The counts in vLLM's `context_2(700)_generation_5(5)`, which may have `sq` before the tokens, and in SGLang's.
_VLLM_BATCH = re.compile(r"context_(\d{1,9})\((?:sq)?(\d{1,9}).*_generation_(\d{1,9})\((?:sq)?(\d{1,9})")
_SGLANG_BATCH = re.compile(r"\[([A-Z_]+) bs=(\d{1,9})(?: toks=(\d{1,9}))?")
_PREFILL_WORDS = ("prefill", "[extend", "mixed")
_DECODE_WORDS = ("decode", "verify", "mixed")
_MOST_SUGGESTED = 5
_MARKABLE = (Role.STEP, Role.ANNOTATION, Role.WRAPPER, Role.OPERATOR, Role.PYTHON)


class Batch(NamedTuple):
    """What an inference step works on. Each is 0 where its annotation does not say."""

    requests: int = 0
    tokens: int = 0


def batch_of(name: str) -> Batch:
    if found := _VLLM_BATCH.search(name[:SEARCHED_CHARS]):
        new_requests, new_tokens, running_requests, running_tokens = map(int, found.groups())
        return Batch(new_requests + running_requests, new_tokens + running_tokens)
    if found := _SGLANG_BATCH.search(name[:SEARCHED_CHARS]):
        mode, requests, tokens = found[1], int(found[2]), int(found[3] or 0)
        # A plain decode gives each request one token. How many a speculative step gives is not recorded.
        return Batch(requests, requests if mode == "DECODE" else tokens)
    return Batch()


def step_numbers(events: Events) -> dict[int, int]:
    """By name: the number of each `ProfilerStep` annotation."""
    names = set(events.name[events.role == Role.STEP].tolist())
    return {name: step_number(events.names[name]) or 0 for name in names}


def with_markers(trace: Trace, marker: str | None) -> Trace:
    """The trace with the marked events as its steps. Without a user's marker, `ProfilerStep` comes first."""
    events = trace.events
    if marker is None and trace.step_numbers:
        return trace
    marked = _marked_events(events, marker)
    role = events.role.astype(np.int8)  # a copy
    role[role == Role.STEP] = Role.ANNOTATION
    role[marked] = Role.STEP
    return replace(trace, events=replace(events, role=role), step_numbers={})


def _marked_events(events: Events, marker: str | None) -> Mask:
    """Tries ways of matching names in turn, and keeps the first that marks any event."""
    if marker is None:
        candidates = events.has_role(Role.ANNOTATION)
        matches = [[bool(pattern.match(name)) for name in events.names] for pattern in _SERVER_STEPS]
    else:
        candidates = events.has_role(*_MARKABLE)
        exactly = [name == marker for name in events.names]
        as_pattern = list(map(name_matcher([marker]), events.names))
        matches = [exactly, as_pattern]
    for by_name in matches:
        marked = candidates & np.array(by_name, bool)[events.name]
        if marked.any():
            break
    return marked


def common_annotations(trace: Trace) -> list[str]:
    """The commonest few, to suggest as markers."""
    counts = np.bincount(trace.events.name[trace.events.role == Role.ANNOTATION])
    commonest = np.argsort(-counts, kind="stable")[:_MOST_SUGGESTED]
    return [trace.events.names[name] for name in commonest.tolist() if counts[name]]


def step_kind(name: str) -> str | None:
    """Whether an inference step is `prefill`, `decode` or `mixed`."""
    if requests := _VLLM_REQUESTS.search(name[:SEARCHED_CHARS]):
        prefill, decode = int(requests[1]) > 0, int(requests[2]) > 0
    else:
        prefill = any(word in name.lower() for word in _PREFILL_WORDS)
        decode = any(word in name.lower() for word in _DECODE_WORDS)
    if prefill and decode:
        return MIXED
    if prefill:
        return PREFILL
    return DECODE if decode else None
