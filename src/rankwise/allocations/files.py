"""Reads each file in a worker, and finds which rank it belongs to."""

import gc
import multiprocessing
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from rankwise.allocations.fixes import Question
from rankwise.allocations.history import History
from rankwise.allocations.reading.snapshots import NotASnapshotError, UnusableError, read_snapshot
from rankwise.allocations.reading.traces import read_histories
from rankwise.allocations.summary import DeviceSummary, summarise
from rankwise.allocations.watched import read_watched
from rankwise.core.compression import BrokenStreamError, byte_chunks
from rankwise.core.errors import MixedJobsError, RankwiseError
from rankwise.core.files import reason_of
from rankwise.core.pickles import NotPlainError, load_plain_stream
from rankwise.core.text import count, listing
from rankwise.core.urls import without_secrets
from rankwise.inputs.discover import discover
from rankwise.inputs.filenames import is_nsight_file, rank_in_name, run_folder
from rankwise.inputs.pool import in_pool, locally
from rankwise.inputs.sources import Source
from rankwise.records import step_log
from rankwise.traces.errors import NotATraceError
from rankwise.traces.kineto.allocations import read_allocations

MOST_CHARTS = 16
# Loading takes several times a snapshot's size. In a worker, a lack of memory ends in a message.
_LARGE_BYTES = 2 << 20
_PICKLE_START = b"\x80"
_SNAPSHOT_KEYS = re.compile(rb"segments|device_traces|total_size")
_SNAPSHOT_NAME = re.compile(r"(?:snapshot|memory).*\.(?:pickle|pkl)", re.IGNORECASE)
_PICKLE_NAME = re.compile(r"\.(?:pickle|pkl)", re.IGNORECASE)
_MOMENT = re.compile(r"(?:step|iter(?:ation)?|epoch)[-_]?\d+", re.IGNORECASE)
_WINDOW_FOLDER = re.compile(r"(?:iteration|step)_\d+\w*")
_HOW_TO_RECORD = (
    "Run the job under rankwise record --memory, or call torch.cuda.memory._record_memory_history() at its start and "
    "_dump_snapshot() later."
)


class _Read(NamedTuple):
    summaries: tuple[DeviceSummary, ...] = ()
    rank: int | None = None
    world_size: int | None = None
    problem: str | None = None  # a clause that says why it is of no use
    lacks_memory: bool = False  # it is a trace, but was recorded without


@dataclass
class Run:
    by_rank: dict[int, list[DeviceSummary]] = field(default_factory=lambda: defaultdict(list))
    world_size: int = 0
    unread: list[str] = field(default_factory=list)  # the files that should have had memory
    warnings: list[str] = field(default_factory=list)


def read_run(names: list[str], question: Question, workers: int | None) -> Run:
    sources, warnings = discover(names, "memory snapshots or traces")
    step_files = {source.path for source in sources if step_log.NAME.fullmatch(source.path.name)}
    sources = [source for source in sources if source.path not in step_files]
    results = _read_all(sources, question, workers)
    usable = [(source, read) for source, read in zip(sources, results, strict=True) if read.summaries]
    run = Run(world_size=max((read.world_size or 0 for _, read in usable), default=0), warnings=warnings)
    problems = [
        f"{source.name} is left out: {read.problem}."
        for source, read in zip(sources, results, strict=True)
        if read.problem
    ]
    run.warnings += problems
    run.unread = [source.path.name for source, read in zip(sources, results, strict=True) if read.problem]

    ranks = _ranks(usable, run.warnings)
    _check_one_job(
        [(source, rank, read.summaries[0].row.source) for (source, read), rank in zip(usable, ranks, strict=True)]
    )
    for (_, read), rank in zip(usable, ranks, strict=True):
        run.by_rank[rank] += [summary._replace(row=replace(summary.row, rank=rank)) for summary in read.summaries]
    watched = sorted({path.parent.parent for path in step_files})
    if len(watched) > 1:
        raise MixedJobsError(f"{listing([*map(str, watched)], 3)} are separate runs. Name one of them.")
    for folder in watched:
        for rank, summary in read_watched(folder, question.capacity_bytes).items():
            run.by_rank[rank].append(summary)
    if not run.by_rank:
        without = sum(read.lacks_memory for read in results)
        found = [f"{count(without, 'trace')} there had no memory recorded."] if without else problems[:3]
        where = listing([*map(without_secrets, names)], 3)
        raise RankwiseError(" ".join([f"No record of memory is in {where}.", *found, _HOW_TO_RECORD]))
    return run


def _read_all(sources: list[Source], question: Question, workers: int | None) -> list[_Read]:
    """Charts are kept for only the files that matter most, so that memory does not grow with them."""
    named_ranks = len({rank_in_name(source.path) for source in sources} - {None})
    read = partial(_read, question=question, named_ranks=named_ranks)
    is_alone_and_large = len(sources) == 1 and sources[0].size_bytes > _LARGE_BYTES
    if is_alone_and_large and not multiprocessing.current_process().daemon:
        finished = in_pool(read, sources, 1)
    else:
        finished = locally(read, sources, workers)
    results, charted = [_Read()] * len(sources), []

    def interest(position: int) -> tuple[bool, tuple[bool, bool, int]]:
        return max((bool(summary.findings), summary.importance) for summary in results[position].summaries)

    for position, result in finished:
        results[position] = result
        if result.summaries:
            charted.append(position)
        if len(charted) > 4 * MOST_CHARTS:
            charted.remove(least := min(charted, key=interest))
            plain = tuple(summary._replace(chart=None) for summary in results[least].summaries)
            results[least] = results[least]._replace(summaries=plain)
    return results


def _read(source: Source, question: Question, named_ranks: int) -> _Read:
    is_expected = source.expected or bool(_SNAPSHOT_NAME.search(source.path.name))
    if is_nsight_file(source.path):
        return _Read(problem="Nsight Systems does not see PyTorch's allocator" if is_expected else None)
    was_collecting = gc.isenabled()
    gc.disable()  # it would search a snapshot's millions of objects again and again, and find nothing
    try:
        kind, rank, world_size, histories = _histories(source, is_expected)
    except (NotPlainError, UnusableError) as error:
        return _Read(problem=str(error))
    except (NotATraceError, NotASnapshotError, BrokenStreamError) as error:
        is_lost = isinstance(error, BrokenStreamError) or not source.size_bytes
        return _Read(problem=str(error) if is_expected or (is_lost and _PICKLE_NAME.search(source.path.name)) else None)
    except OSError as error:
        return _Read(problem=f"it cannot be read: {reason_of(error)}" if is_expected else None)
    finally:
        if was_collecting:
            gc.enable()
    if not histories:
        return _Read(lacks_memory=True) if kind == "trace" else _Read(problem="it shows no memory on any device")
    ranks = world_size or named_ranks
    return _Read(tuple(summarise(each, kind, source.name, question, ranks) for each in histories), rank, world_size)


def _histories(source: Source, is_expected: bool) -> tuple[str, int | None, int | None, list[History]]:
    with source.open() as file:
        chunks = byte_chunks(file)
        start = next(chunks, b"")
        if start.startswith(_PICKLE_START):
            if not is_expected and not _SNAPSHOT_KEYS.search(start):  # such as a dataset, which is not worth loading
                raise NotASnapshotError("it is no memory snapshot")
            return "snapshot", *read_snapshot(load_plain_stream(chain([start], chunks)))
    with source.open() as file:
        try:
            trace = read_allocations(file)
        except NotATraceError as error:
            raise NotATraceError(
                f"it is no memory snapshot, and no trace either ({error})" if start else "it is empty"
            ) from None
    if trace.has_kernels and {*trace.events, *trace.failures} == {None}:
        raise UnusableError("it runs kernels but allocates only on the host, as when PyTorch's cache is off")
    histories = read_histories(trace)
    for history in histories:
        history.warnings += [
            f"The recording lacks {part} ({why})."
            for part, why in trace.header.absent
            if "tensors" in part or "allocations" in part
        ]
        if trace.stopped:
            history.warnings.append(f"{source.name} was read only in part, so its peak may be higher: {trace.stopped}.")
    return "trace", trace.header.rank, trace.header.world_size, histories


def _ranks(usable: list[tuple[Source, _Read]], warnings: list[str]) -> list[int]:
    """From each file, or else its name. Files that say nothing need names that differ only in a number."""
    told = [
        read.rank if read.rank is not None else (rank_in_name(source.path) or (0, None))[1] for source, read in usable
    ]
    if None not in told or len(usable) == 1:
        return [rank or 0 for rank in told]
    if (
        all(read.summaries[0].row.source == "trace" for _, read in usable)
        and len({source.path.parent for source, _ in usable}) == 1
    ):
        return [rank or 0 for rank in told]  # a trace with no rank is of a job with no process group
    if len({_MOMENT.sub("", str(source.path)) for source, _ in usable}) == 1:
        return [0] * len(usable)  # moments of one process
    if len({re.sub(r"\d+", "0", str(source.path)) for source, _ in usable}) == 1:
        devices = [max(read.summaries, key=lambda summary: summary.row.peak_bytes).row.device for _, read in usable]
        if len(set(devices)) == len(usable) and "cpu" not in devices:
            warnings.append("The files name no rank, so each one's device was taken for it.")
            return [int(device.partition(":")[2]) for device in devices]
        numbers = [[int(digits) for digits in re.findall(r"\d{1,18}", str(source.path))] for source, _ in usable]
        if column := next(
            (each for each in zip(*numbers, strict=False) if sorted(each) == [*range(len(usable))]), None
        ):
            warnings.append("The files name no rank, so the number that counts from 0 in their names was taken for it.")
            return list(column)
    unknown = [source.name for (source, _), rank in zip(usable, told, strict=True) if rank is None]
    raise MixedJobsError(
        f"It is not known which rank or run these are of: {listing(unknown, 4)}. Name one file, put rank0, rank1 and "
        "so on in their names, or compare two runs with --against."
    )


def _check_one_job(files: list[tuple[Source, int, str]]) -> None:
    """A rank may have several files, from several moments, but not in the folders of different runs."""
    folders: dict[tuple[int, str], Path] = {}
    for source, rank, kind in files:
        folder = run_folder(source.path)
        folder = folder.parent if _WINDOW_FOLDER.fullmatch(folder.name) else folder
        if (other := folders.setdefault((rank, kind), folder)) != folder:
            raise MixedJobsError(
                f"Rank {rank} has files in both {other} and {folder}, which seem to be separate runs. Name one, and "
                "give the other to --against to compare them."
            )
