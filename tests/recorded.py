"""Records a rank, and reads what the recorder wrote with nothing of rankwise's."""

import gzip
import json
import multiprocessing.util


def recorded(rank, loop, folder, options):
    """For `run_ranks`: runs `loop(rank)` under the code that `rankwise record` injects, and waits for its files."""
    from rankwise.capture.injected import Injected
    from rankwise.records.plan import RecordingPlan

    Injected(RecordingPlan(str(folder), **options))._on_world()
    result = loop(rank)
    multiprocessing.util._run_finalizers(100)
    return result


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
