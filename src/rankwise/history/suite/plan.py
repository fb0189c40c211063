"""Reads a suite's TOML, and expands its matrix into jobs."""

import itertools
import math
import os
import re
import shlex
from collections.abc import Mapping
from typing import Annotated, NamedTuple

import msgspec

from rankwise.core.errors import RankwiseError
from rankwise.core.text import count, listing
from rankwise.core.toml import read_toml
from rankwise.node.results import Inventory

VERSION, MOST_JOBS = 1, 10_000
_MOST_ON_GITHUB = 256
_PLACEHOLDER = re.compile(r"\{\{(\w+)\}\}|(?<!\$)\{(\w+)\}")
_ALWAYS = ("output", "python")
_SINGULAR = {"models": "model", "dtypes": "dtype", "devices": "device", "backends": "backend", "modes": "mode"}
# ROCm's PyTorch calls its GPUs cuda too.
_VENDORS = {"cuda": ("nvidia", "amd"), "rocm": ("amd",), "xpu": ("intel",), "mps": ("apple",)}
_Value = str | int | float | bool
_Matrix = dict[str, list[_Value] | _Value]
_Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e7)]
_Retries = Annotated[int, msgspec.Meta(ge=0, le=10)]


class _Benchmark(msgspec.Struct, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    command: str | list[_Value]
    results: str = "{output}"
    matrix: _Matrix = {}
    exclude: list[dict[str, _Value]] = []
    env: dict[str, _Value] = {}
    timeout_s: _Seconds | None = None
    retries: _Retries | None = None


class _Suite(msgspec.Struct, forbid_unknown_fields=True):
    benchmark: Annotated[list[_Benchmark], msgspec.Meta(min_length=1)]
    version: int = VERSION
    name: str = ""
    matrix: _Matrix = {}
    exclude: list[dict[str, _Value]] = []
    env: dict[str, _Value] = {}
    timeout_s: _Seconds = 3600
    retries: _Retries = 1
    fail_fast: bool = False


class SuiteJob(NamedTuple):
    id: str
    suite: str
    benchmark: str
    values: dict[str, str]
    command: list[str]
    results: str
    env: dict[str, str]
    timeout_s: float
    retries: int


class SuitePlan(NamedTuple):
    jobs: list[SuiteJob]
    fail_fast: bool


def _text(value: _Value) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def filled(text: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda found: f"{{{found[1]}}}" if found[1] else values[found[2]], text)


def read_plan(path: str) -> SuitePlan:
    keys = (*_Suite.__struct_fields__, *_Benchmark.__struct_fields__)
    suite = read_toml(path, _Suite, VERSION, keys, "rankwise history run --help shows a suite.")
    jobs: dict[str, SuiteJob] = {}
    for benchmark in suite.benchmark:
        for job in _expand(suite, benchmark, f"{path}, benchmark {benchmark.name}", MOST_JOBS - len(jobs)):
            if jobs.setdefault(job.id, job) is not job:
                raise RankwiseError(f"{path} has the job {job.id} twice. Rename a benchmark, or drop a repeated value.")
    _check_exclusions(suite, path)
    if not jobs:
        raise RankwiseError(f"The matrix of {path} is empty. Check its lists and what it excludes.")
    return SuitePlan(list(jobs.values()), suite.fail_fast)


def _axes(suite: _Suite, own: _Benchmark) -> dict[str, list[str]]:
    return {
        _SINGULAR.get(name, name): list(map(_text, values if isinstance(values, list) else [values]))
        for name, values in (*suite.matrix.items(), *own.matrix.items())
    }


def _check_exclusions(suite: _Suite, path: str) -> None:
    """A misspelt one would exclude nothing, and the job that it was meant to keep out would run."""
    known = {("benchmark", each.name) for each in suite.benchmark}
    known |= {(name, value) for each in suite.benchmark for name, own in _axes(suite, each).items() for value in own}
    for exclusion in (*suite.exclude, *(each for own in suite.benchmark for each in own.exclude)):
        for name, value in exclusion.items():
            if (name, _text(value)) not in known:
                values = listing(sorted(each for axis, each in known if axis == name))
                has = f"{name} {_text(value)!r} to exclude, only {values}" if values else f"{name} to exclude"
                raise RankwiseError(f"{path}: the matrix has no {has}. Correct that exclusion, or drop it.")


def _expand(suite: _Suite, own: _Benchmark, where: str, room: int) -> list[SuiteJob]:
    axes = _axes(suite, own)
    if math.prod(map(len, axes.values())) > room:
        raise RankwiseError(f"{where}: the matrix passes the limit of {MOST_JOBS:,} jobs. Split the suite.")
    if not all(re.fullmatch("[1-9][0-9]{0,6}", each) for each in axes.get("ranks", ())):
        raise RankwiseError(f"{where}: ranks must be whole numbers from 1, not {listing(axes['ranks'])}.")
    try:
        command = shlex.split(own.command) if isinstance(own.command, str) else list(map(str, own.command))
    except ValueError as error:
        raise RankwiseError(f"{where}: the command cannot be split: {error}. Write it as a list.") from None
    if not command or (isinstance(own.command, str) and {"|", ">", "&&", ";"} & set(command)):
        raise RankwiseError(f'{where}: the command must be one program. For a shell, write ["sh", "-c", "..."].')
    env = {name: _text(value) for name, value in (suite.env | own.env).items()}
    used = {found[2] for text in (*command, own.results, *env.values()) for found in _PLACEHOLDER.finditer(text)}
    excluded = [{name: _text(value) for name, value in each.items()} for each in (*suite.exclude, *own.exclude)]
    if unknown := used - {None, *_ALWAYS, *axes}:
        raise RankwiseError(
            f"{where}: the matrix has no {listing(sorted(unknown))}. Add it there, or write {{{{name}}}} for plain "
            "braces."
        )
    cells = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return [
        SuiteJob(
            id="-".join([own.name, *values.values()]),
            suite="/".join(filter(None, (suite.name, own.name))),
            benchmark=own.name,
            values=values,
            command=command,
            results=own.results,
            env=env,
            timeout_s=own.timeout_s or suite.timeout_s,
            retries=suite.retries if own.retries is None else own.retries,
        )
        for values in cells
        if not any(each.items() <= (values | {"benchmark": own.name}).items() for each in excluded)
    ]


def unfit(job: SuiteJob, machine: Inventory) -> str:
    """Why it cannot run here. A device that the inventory cannot see is given the benefit of the doubt."""
    device, ranks = job.values.get("device", "cpu").partition(":")[0].lower(), int(job.values.get("ranks", 1))
    if device in _VENDORS:
        gpus = sum(each.vendor in _VENDORS[device] for each in machine.gpus)
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None and device in ("cuda", "rocm"):
            gpus = min(gpus, len([each for each in visible.split(",") if each.strip() not in ("", "-1")]))
        return f"it needs {count(ranks, f'{device} GPU')}, and this machine has {gpus}" * (ranks > gpus)
    cores = machine.cores or ranks
    return f"it needs {ranks} cores, and this machine has {cores}" * (device == "cpu" and ranks > cores)


def github_matrix(jobs: list[SuiteJob]) -> dict[str, list[dict[str, str]]]:
    if len(jobs) > _MOST_ON_GITHUB:
        raise RankwiseError(
            f"GitHub runs up to {_MOST_ON_GITHUB} jobs of a matrix, and there are {len(jobs)}. Use --only."
        )
    return {"include": [job.values | {"id": job.id, "benchmark": job.benchmark} for job in jobs]}
