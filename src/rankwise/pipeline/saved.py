"""Reads saved results: nodes' examinations and benchmarks."""

import json
import re
from typing import Any, TypeVar

import msgspec

from rankwise.core.compression import whole_text
from rankwise.core.errors import RankwiseError
from rankwise.core.text import listing
from rankwise.failures.logs.prefixes import without_colours
from rankwise.formats import benchmark
from rankwise.formats.nccl_tests import read_nccl_tests
from rankwise.inputs.discover import Paths, discover, listed
from rankwise.inputs.sources import Source
from rankwise.node import results as node
from rankwise.node.fleet import compare

MOST_BYTES = 256 << 20
_Saved = TypeVar("_Saved")


def compare_nodes(paths: Paths) -> node.Comparison:
    sources, warnings = discover(listed(paths), "saved examinations")
    found: list[tuple[Source, node.Examination]] = []
    for source in sources:
        try:
            own = _documents(_text(source), source.name, node.FORMAT, node.VERSION, node.Examination)
            warnings += [] if own else [f"{source.name} is not the JSON of rankwise doctor, and is passed over."]
            found += [(source, each) for each in own]
        except RankwiseError as error:
            warnings.append(str(error))
    if len(found) < 2:
        raise RankwiseError(
            f"A comparison needs two nodes or more, and there {'is 1' if found else 'are none'}. "
            f"{''.join(f'{each} ' for each in warnings[:3])}Save each node's with: rankwise doctor --json > "
            "$(hostname).json"
        )
    names = [each.inventory.host for _, each in found]
    if len(set(names)) < len(names):  # as in containers
        names = [f"{name} ({source.name})" for name, (source, _) in zip(names, found, strict=True)]
    if len(set(names)) < len(names):
        names = [f"{name} #{number}" for number, name in enumerate(names, 1)]
    return compare({name: each for name, (_, each) in zip(names, found, strict=True)}, warnings)


def read_benchmarks(paths: Paths) -> tuple[list[benchmark.Measurement], set[str], list[str]]:
    """The measurements, the backends that they ran on, and warnings."""
    sources, warnings = discover(listed(paths), "benchmark results")
    measurements, backends = [], set()
    for source in sources:
        text = _text(source)
        ours = _documents(text, source.name, benchmark.FORMAT, benchmark.VERSION, benchmark.Benchmark)
        own = [row for each in ours for row in each.results] if ours else read_nccl_tests(text, source.name)
        backends |= {each.backend for each in ours} if ours else {"nccl"} if own else set()
        warnings += [] if own else [f"{source.name} holds no measurement of a collective."]
        if any(each.wrong for each in own) or re.search(r"Out of bounds values : \d+ FAILED", text):
            warnings.append(f"The benchmark in {source.name} got wrong results, so its times are in doubt.")
        measurements += [each for each in own if 0 < each.p50_us < 1e12 and each.size_bytes > 0 and each.ranks]
    if not measurements:
        raise RankwiseError(
            f"No measurement in {listing(listed(paths), 3)}. Give the output of nccl-tests, or of rankwise bench "
            "--json, for an operation that moves data."
        )
    return measurements, backends, warnings


def _text(source: Source) -> str:
    """A launcher's lines around the result may be in any encoding."""
    return without_colours(whole_text(source.open, source.name, MOST_BYTES)).decode(errors="replace")


def _documents(text: str, name: str, kind: str, version: int, shape: type[_Saved]) -> list[_Saved]:
    """A file may hold several, and a launcher's lines around them."""
    if f'"{kind}"' not in text:
        return []
    found: list[Any] = []
    opening, position, failures = re.compile(r'\{\s*"'), 0, 0
    while (start := opening.search(text, position)) and failures < 100:
        try:
            plain, position = json.JSONDecoder().raw_decode(text, start.start())
            found += [plain] * (plain.get("format") == kind)
        except (ValueError, RecursionError):
            position, failures = start.end(), failures + 1
    if not found:
        raise RankwiseError(f"{name} is damaged or ends early. Save it again.")
    if any(type(each.get("schema")) is int and each["schema"] > version for each in found):
        raise RankwiseError(f"{name} was written by a later rankwise. Upgrade to read it.")
    try:
        return [msgspec.convert(each, shape, strict=False) for each in found]
    except msgspec.ValidationError as error:
        raise RankwiseError(f"{name} is damaged: {error}. Save it again.") from None
