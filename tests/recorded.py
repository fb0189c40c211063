"""Reads what the recorder wrote, with nothing of rankwise's."""

import gzip
import json


def log_lines(folder, rank, kind="call"):
    with gzip.open(folder / "collectives" / f"rank{rank}_collectives.jsonl.gz") as file:
        return [line for line in map(json.loads, file) if line["type"] == kind]


def trace(folder, rank, iteration="*"):
    (path,) = folder.glob(f"iteration_{iteration}/rank{rank}_trace.json.gz")
    return json.loads(gzip.decompress(path.read_bytes()))


def named(loaded, prefix):
    events = [event for event in loaded["traceEvents"] if event["ph"] == "X" and event["name"].startswith(prefix)]
    return sorted(events, key=lambda event: event["ts"])


def step_numbers(loaded):
    return [int(event["name"].partition("#")[2]) for event in named(loaded, "ProfilerStep#")]
