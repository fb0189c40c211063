"""Reads saved benchmarks, ours or those of nccl-tests."""

import re

from rankwise.bench.nccl_tests import read_nccl_tests
from rankwise.bench.results import FORMAT, VERSION, Benchmark, Measurement
from rankwise.core.errors import RankwiseError
from rankwise.core.text import listing
from rankwise.inputs.discover import Paths, discover, listed
from rankwise.inputs.saved import saved_results, saved_text


def read_benchmarks(paths: Paths) -> tuple[list[Measurement], set[str], list[str]]:
    """The measurements, the backends that they ran on, and warnings."""
    sources, warnings = discover(listed(paths), "benchmark results")
    measurements, backends = [], set()
    for source in sources:
        text = saved_text(source)
        ours = saved_results(text, source.name, FORMAT, VERSION, Benchmark)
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
