"""Reads the output of nccl-tests and rccl-tests, old and new, amid a launcher's prefixes and NCCL's own lines."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rankwise.bench.results import Measurement
from rankwise.core.collectives import Kind, kind_of
from rankwise.core.dtypes import dtype_of, element_bytes
from rankwise.core.errors import RankwiseError

_LONGEST_LINE = 1000
_NUMBER = r"\d[\d.]{0,20}(?:e[-+]?\d+)?"
_TIMING = rf"\s+({_NUMBER})\s+({_NUMBER})\s+({_NUMBER})\s+(N/A|{_NUMBER})"
_ROW = re.compile(
    rf"(?<![\w.])(\d{{1,18}})\s+(\d{{1,18}})\s+([a-z]\w*)(?:\s+([a-z]+))?(?:\s+(-?\d+))?{_TIMING}{_TIMING}"
)
_RANK = re.compile(r"#\s+Rank\s+(\d{1,7}).*? on\s+(\S+)")
_GPU = re.compile(r"device\s+\d+ \[[^\]]{0,30}\] +(.{1,80})")
_PROGRAM = re.compile(r"\b([a-z_]+)_perf\b")


class _Row(NamedTuple):
    size_bytes: int
    elements: int
    dtype: str
    reduces: bool
    rooted: bool
    time_us: float  # this and the next two are the better of in place and out of place
    algorithm: float
    bus: float
    wrong: int | None
    checked_in_place: bool


def read_nccl_tests(text: str, name: str) -> list[Measurement]:
    found: list[Measurement] = []
    program = None
    for section in re.split(r"#\s*nThread", text):
        lines = [line[:_LONGEST_LINE] for line in section.splitlines()]
        if rows := list(_rows(lines)):
            hosts = {int(each[1]): each[2] for line in lines if (each := _RANK.search(line))}
            if not hosts:
                raise RankwiseError(
                    f"{name} lacks the `# Rank` lines that give the number of ranks. Save the whole output."
                )
            heading = next((line for line in lines if "algbw" in line), "")
            operation = _operation(rows, len(hosts), heading, program, name)
            found += [
                Measurement(
                    operation,
                    dtype_of(row.dtype) or row.dtype,
                    tuple(sorted(hosts)),
                    row.size_bytes,
                    row.time_us,
                    row.algorithm,
                    row.bus,
                    hosts=len(set(hosts.values())),
                    wrong=row.wrong,
                )
                for row in rows
                if row.size_bytes and row.time_us
            ]
        program = next(reversed(_PROGRAM.findall(re.sub(r"test concluded.*", "", section))), None)
    return found


def hosts_and_gpu(text: str) -> tuple[list[str], str | None]:
    ranks = [found for line in text.splitlines() if (found := _RANK.search(line[:_LONGEST_LINE]))]
    gpu = next((found[1].strip() for each in ranks if (found := _GPU.search(each.string))), None)
    return sorted({each[2] for each in ranks}), gpu


def _rows(lines: list[str]) -> Iterator[_Row]:
    counts_wrong = any("#wrong" in line for line in lines)  # older versions give the largest error instead
    for line in lines:
        if found := _ROW.search(line):
            size, count, dtype, operator, root, *rest = found.groups()
            try:
                timing = min([float(each) for each in half] for half in (rest[:3], rest[4:7]))
                checked = [int(float(each)) for each in (rest[3], rest[7]) if each != "N/A"]
            except (ValueError, OverflowError):
                continue
            how = (operator not in (None, "none"), root is not None and int(root) >= 0)
            wrong = sum(checked) if checked and counts_wrong else None
            yield _Row(int(size), int(count), dtype, *how, timing[0], timing[1], timing[2], wrong, rest[7] != "N/A")


def _operation(rows: list[_Row], ranks: int, heading: str, program: str | None, name: str) -> str:
    """Older versions do not name the test, so the columns and the ratio of the two bandwidths must."""
    last = max(rows, key=lambda row: row.size_bytes)
    sharded = ranks > 1 and last.elements * (element_bytes(last.dtype) or 1) * ranks == last.size_bytes
    if sharded and last.reduces:
        possible = [Kind.REDUCE_SCATTER.value]
    elif sharded and last.rooted:
        possible = [Kind.GATHER.value, Kind.SCATTER.value]
    elif sharded and "root" not in heading:
        possible = [Kind.ALL_TO_ALL.value if "redop" in heading else Kind.ALL_GATHER.value]
    elif sharded:  # an all-to-all is never checked in place
        gathers = [] if last.wrong is not None and not last.checked_in_place else [Kind.ALL_GATHER.value]
        possible = gathers + ([] if last.checked_in_place else [Kind.ALL_TO_ALL.value])
    elif last.rooted:
        possible = [Kind.REDUCE.value if last.reduces else Kind.BROADCAST.value]
    elif last.bus > 1.1 * last.algorithm or last.checked_in_place:
        possible = [Kind.ALL_REDUCE.value]
    else:
        possible = ["send_recv"] + [Kind.ALL_REDUCE.value] * (ranks <= 2 and last.wrong is None)
    stem = name.replace("\\", "/").rpartition("/")[2]
    hints = [
        "send_recv" if "sendrecv" in re.sub("[^a-z]", "", each.lower()) else kind_of(each).value
        for each in (program or "", stem)
    ]
    if program and hints[0] != Kind.UNKNOWN:
        return hints[0]
    if len(possible) > 1 and hints[1] not in possible:
        raise RankwiseError(f"{name} could be of {' or '.join(possible)}. Put the test's name in the file's name.")
    return possible[0] if len(possible) == 1 else hints[1]
