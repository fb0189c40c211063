"""Damages traces at random. For a long search, run: python -m tests.fuzzing FIRST_SEED COUNT"""

import gzip
import io
import json
import random
import sys
import tempfile
import traceback
import warnings
from functools import cache
from pathlib import Path

import rankwise
from rankwise.core import compression
from rankwise.core.terminal import to_json
from rankwise.traces.kineto.reader import read_trace
from tests.handmade import kernel, save, span, trace
from tests.simulator import Job, write_traces

SPLINTERS = [
    *(bytes([byte]) for byte in b'"\\{}[],:\n\x00\xff'),
    b"}]",
    b"}]}",
    b'},{"ph":',
    b"NaN",
    b"-",
    b"1e999",
    b"9" * 40,
    b"\\u",
    b"\\ud800",
]
ODD_VALUES = [
    None,
    "",
    "x",
    -1,
    0,
    0.5,
    2**31,
    2**63,
    10**30,
    1e300,
    [],
    {},
    [[]],
    True,
    "[0, ...]",
    "ProfilerStep#1",
    "kernel",
    "gloo:send",
]


def splinter_one_event(seed):
    """Bytes inserted into, or cut out of, one event may cost it and its neighbours, and nothing else."""
    draw = random.Random(seed)
    events = [span("cpu_op", f"op{index}", 1000 + 10 * index, 5, dims=[[1, 2], {"a": "]"}]) for index in range(30)]
    text = json.dumps(trace([*events, kernel("last", 2000, 1)], 3, 8), indent=draw.choice([None, 1])).encode()
    victim = draw.randrange(2, 27)
    at = draw.randrange(text.index(b'"op%d"' % victim), text.index(b'"op%d"' % (victim + 1)))
    text = text[:at] + b"".join(draw.choices(SPLINTERS, k=draw.randrange(3))) + text[at + draw.choice([0, 0, 1, 9]) :]
    usual, compression.CHUNK_BYTES = compression.CHUNK_BYTES, draw.choice([50, 700, 1 << 18])
    try:
        read = read_trace(io.BytesIO(text))
    finally:
        compression.CHUNK_BYTES = usual
    found = {read.events.names[name] for name in read.events.name.tolist()}
    lost = {f"op{index}" for index in range(30) if index not in (victim, victim + 1)} - found
    assert (lost, "last" in found, read.header.rank) == (set(), True, 3), text[at - 60 : at + 60]


@cache
def _jobs():
    with tempfile.TemporaryDirectory() as folder:
        write_traces(Job(dp=2, pp=2, layers=1, steps=3), folder)
        sets = (Path(folder), Path(__file__).parents[1] / "examples" / "slow_loader")
        return [[gzip.decompress(path.read_bytes()) for path in sorted(each.glob("*.gz"))] for each in sets]


def spoil_a_job(seed):
    """Odd values anywhere in a job end in a result that can be written out, or in a message.

    Returns the result, or None if the job was refused.
    """
    draw = random.Random(seed)
    ranks = [json.loads(text) for text in _jobs()[draw.random() < 0.15]][: draw.choice([1, 2, 4, 4])]
    for content in ranks:
        events = content["traceEvents"]
        if draw.random() < 0.25:
            share, category = draw.choice([0.02, 0.5, 0.95]), draw.choice(events).get("cat")
            events[:] = [
                each for each in events if (draw.random() < share if seed % 2 else each.get("cat") != category)
            ] or events
        for _ in range(draw.choice([0, 1, 5, 40])):
            event = draw.choice(events)
            holder = draw.choice([event] * 9 + [event.get("args")] * 9 + [content["distributedInfo"]])
            if holder and isinstance(holder, dict):
                holder[draw.choice(list(holder))] = draw.choice(ODD_VALUES)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        folder = Path(scratch)
        for rank, content in enumerate(ranks):
            save(folder / "job" / f"rank{rank}.json", content)
        options = {"cache": False, "workers": 1}
        try:
            result = rankwise.analyze(folder / "job", job=1, **options)
        except rankwise.RankwiseError as error:
            assert str(error).endswith(".")
            return None
        assert json.loads(to_json(result))["verdict"].endswith(".")
        result._repr_html_()
        result.write_html(folder / "report.html")
        result.write_timeline(folder / "merged.json")
        result.export(folder, "csv")
        rankwise.diff(folder / "job", folder / "job", before_job=1, after_job=1, **options)._repr_html_()
        return result


if __name__ == "__main__":
    first, number = map(int, sys.argv[1:])
    for attempt, seeds in ((splinter_one_event, 20 * number), (spoil_a_job, number)):
        for seed in range(first, first + seeds):
            try:
                attempt(seed)
            except Exception as error:
                place = [frame for frame in traceback.extract_tb(error.__traceback__) if "numpy" not in frame.filename][
                    -1
                ]
                print(f"{attempt.__name__}({seed}) {Path(place.filename).name}:{place.lineno} {error!r}"[:260])
