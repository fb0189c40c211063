"""Makes a large job out of a small one, by repeating its traces in time and across ranks. For speed and memory only."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from isal import igzip

_COUNTERS = {"ts": 0, "correlation": 10**7, "External id": 10**7, "id": 10**7, "Seq": 10**4}
_NUMBER = re.compile(rf'("(?:{"|".join(_COUNTERS)})": ?|ProfilerStep#)([0-9]+)')


def read(path: Path) -> str:
    data = path.read_bytes()
    return (igzip.decompress(data) if data[:2] == b"\x1f\x8b" else data).decode()


def repeated(text: str, times: int, period_us: int) -> Iterator[str]:
    """The events array and what follows it, in the file's own layout."""
    opening, closing = re.search(r'"traceEvents": ?\[', text), text.rindex("]")
    pieces = _NUMBER.split(text[opening.end() : closing])
    steps = len(set(re.findall(r"ProfilerStep#[0-9]+", text)))
    strides = [(_COUNTERS | {"ts": period_us}).get(key.strip('": '), steps) for key in pieces[1::3]]
    numbers = [int(number) for number in pieces[2::3]]
    yield opening[0]
    for turn in range(times):
        pieces[2::3] = [str(number + turn * stride) for number, stride in zip(numbers, strides, strict=True)]
        yield "," * bool(turn) + "".join(pieces)
    yield text[closing:]


def grow(source: Path, folder: Path, ranks: int, times: int) -> Path:
    """The source's collectives must name no groups, as those would not grow."""
    texts = [read(path) for path in sorted(source.glob("*.json*"))]
    spans = [event for event in json.loads(texts[0])["traceEvents"] if event.get("ph") == "X"]
    period_us = int(1.5 * (max(each["ts"] + each["dur"] for each in spans) - min(each["ts"] for each in spans)))
    folder.mkdir(parents=True)
    for index, text in enumerate(texts[:ranks]):
        body = b"".join(igzip.compress(part.encode(), 2) for part in repeated(text, times, period_us))
        for rank in range(index, ranks, len(texts)):
            header = json.dumps({"distributedInfo": {"backend": "nccl", "rank": rank, "world_size": ranks}})
            (folder / f"rank{rank}_trace.json.gz").write_bytes(igzip.compress(f"{header[:-1]}, ".encode()) + body)
    return folder


if __name__ == "__main__":
    import argparse

    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in (("source", Path), ("folder", Path), ("ranks", int), ("times", int)):
        parser.add_argument(name, type=kind)
    grow(**vars(parser.parse_args()))
