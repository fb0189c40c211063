"""Tells which tool wrote a file, and reads it."""

import re
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

from rankwise.bench.nccl_tests import hosts_and_gpu, read_nccl_tests
from rankwise.bench.results import FORMAT as BENCH_FORMAT
from rankwise.core.compression import as_utf8
from rankwise.core.documents import Document, Documents, has_json
from rankwise.core.errors import RankwiseError
from rankwise.history.importers import harnesses, ours, pytorch, vllm
from rankwise.history.importers.record import MOST_RESULTS, TOO_MANY, BadRecordError, ImportedFile, read_each
from rankwise.history.importers.tables import read_table

_KEYS_OF_A_RESULT = ('"metric"', '"stats"', '"real_time"')  # of PyTorch's records, pytest-benchmark and Google's
_MOST_CONTAINERS = 16 * MOST_RESULTS  # a v3 record has about 13
_EXPECTED = (
    "It may be PyTorch's v3 or v2 records, the JSON of vLLM, ExecuTorch, pytest-benchmark, Google Benchmark, rankwise "
    "analyze or rankwise bench, the output of nccl-tests, or a CSV with the columns model, metric and value."
)


class UnknownFormatError(RankwiseError):
    """The file does not look like results at all."""


def read_results(data: bytes, name: str) -> ImportedFile:
    """At least one result or one problem."""
    stem = re.sub(r"(\.(jsonl?|[ct]sv|txt|log|gz|zst))+$", "", PurePosixPath(name.replace("\\", "/")).name, flags=re.I)
    if b"nThread" in data and b"algbw" in data:
        reading: ImportedFile | None = _nccl_tests(data.decode(errors="replace"), name)
    else:
        try:
            text = as_utf8(data, name)
        except RankwiseError as error:
            raise UnknownFormatError(str(error)) from None
        try:
            reading = _json(text, stem) if has_json(text) else read_table(text, stem)
        except BadRecordError as error:
            raise RankwiseError(f"{name}: {error}.") from None
    if reading is None:
        raise UnknownFormatError(f"{name} is {'not a known kind of result' if data.strip() else 'empty'}. {_EXPECTED}")
    if not reading.results and not reading.problems:
        raise RankwiseError(f"{name} holds no result. Check that the benchmark ran.")
    return reading


def _nccl_tests(text: str, name: str) -> ImportedFile:
    hosts, gpu = hosts_and_gpu(text)
    fields = {"suite": "nccl-tests", "backend": "nccl", "hosts": hosts, "machine": {"gpu": gpu} if gpu else {}}
    rows = read_nccl_tests(text, name)
    return read_each("nccl-tests", [(1, rows)], lambda own: ours.collectives(own, None, **fields))


def _json(text: str, stem: str) -> ImportedFile | None:
    if max(map(text.count, _KEYS_OF_A_RESULT)) > MOST_RESULTS or text.count("{") + text.count("[") > _MOST_CONTAINERS:
        raise BadRecordError(TOO_MANY)
    documents = Documents(text)
    found = list(islice(documents, MOST_RESULTS + 1))
    if len(found) > MOST_RESULTS:
        raise BadRecordError(TOO_MANY)
    readings, results = [], 0
    for document in found:
        readings.append(reading := _document(documents, document, stem))
        if (results := results + len(reading.results if reading else ())) > MOST_RESULTS:
            raise BadRecordError(TOO_MANY)
    known = next(filter(None, readings), None)
    if known is None and not documents.problems and not any(_may_be_record(document.value) for document in found):
        return None
    whole = ImportedFile(known.format if known else "JSON", [], documents.problems, known.model if known else stem)
    for document, reading in zip(found, readings, strict=True):
        whole.results.extend(reading.results if reading else ())
        whole.problems.extend(reading.problems if reading else [(document.line, "the record has no metric")])
    return whole


def _may_be_record(plain: Any) -> bool:
    return isinstance(plain, dict) and not {"repo", "workflow_id", "benchmark", "head_sha"}.isdisjoint(plain)


def _document(documents: Documents, document: Document, stem: str) -> ImportedFile | None:
    plain, alone = document.value, [document[:2]]
    if not isinstance(plain, dict):
        return None
    if "metric" in plain:
        flat = "ExecuTorch" if "benchmarkModel" in plain else "PyTorch v2"
        return read_each(flat if isinstance(plain["metric"], str) else "PyTorch v3", alone, pytorch.record, stem)
    if isinstance(plain.get("benchmarks"), list):
        from_pytest = "machine_info" in plain or any(
            isinstance(each, dict) and "stats" in each for each in plain["benchmarks"]
        )
        read = harnesses.pytest_benchmark if from_pytest else harnesses.google_benchmark
        return read(plain, documents.within(document, "benchmarks"))
    if plain.get("format") == BENCH_FORMAT:
        return read_each("rankwise bench", alone, ours.bench)
    if {"findings", "world_size", "step_us"} <= plain.keys():
        return read_each("rankwise analyze", alone, ours.analysis, "job")
    if kind := vllm.kind_of(plain):
        return read_each(f"vLLM {kind}", alone, lambda own: vllm.record(own, stem), vllm.model_in(stem))
    return None
