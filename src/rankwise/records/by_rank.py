"""Sorts the files of collective records by rank and by run."""

from collections.abc import Iterable
from statistics import median_high
from typing import NamedTuple

from rankwise.core.errors import RankwiseError
from rankwise.core.text import numbered
from rankwise.inputs.sources import Source
from rankwise.records.log_reader import LogHeader, LogStream
from rankwise.records.run_folder import LOG_NAME, tail_path

# Ranks open their logs as they join the world, and none gets far without the rest. Their hosts' clocks may be off.
_SAME_RUN_NS = 3600 * 10**9


class RankFiles(NamedTuple):
    logs: list[Source]  # the older first
    tail: Source | None


def by_rank(sources: Iterable[Source]) -> dict[int, RankFiles]:
    by_path = {source.path: source for source in sources}
    found: dict[int, RankFiles] = {}
    for path in sorted(by_path, key=lambda path: ".older" not in path.name):
        if name := LOG_NAME.fullmatch(path.name):
            logs = found.setdefault(int(name[1]), RankFiles([], by_path.get(tail_path(path)))).logs
            if logs and logs[0].path.parent != path.parent:
                raise RankwiseError(
                    f"Rank {name[1]} has records of two runs: {logs[0].name} and {by_path[path].name}. "
                    "Name one run's folder."
                )
            if logs and (".older" in logs[-1].path.name) == (".older" in path.name):
                logs.pop()  # an unzipped copy
            logs.append(by_path[path])
    return dict(sorted(found.items()))


def of_one_run(headers: dict[int, LogHeader]) -> tuple[list[int], list[str]]:
    """The ranks of the main run, and a warning about those that an earlier one left behind."""
    middle_ns = median_high(header.started_ns for header in headers.values())
    kept = sorted(rank for rank, header in headers.items() if abs(header.started_ns - middle_ns) <= _SAME_RUN_NS)
    others = headers.keys() - set(kept)
    return kept, [f"Left out as another run's: the records of {numbered('rank', others)}."] if others else []


def first_header(source: Source) -> LogHeader | None:
    try:
        with source.open() as file:
            return next(
                (each for each in next(iter(LogStream(file, source.name)), []) if type(each) is LogHeader), None
            )
    except OSError:
        return None
