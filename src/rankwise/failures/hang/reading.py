"""Finds and reads the files that say where each rank of a stuck job was."""

import re
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from rankwise.core.compression import BrokenStreamError, text_chunks
from rankwise.core.errors import RankwiseError
from rankwise.core.files import reason_of
from rankwise.core.text import count, listing
from rankwise.failures.hang.dumps import looks_like_dump, read_dump
from rankwise.failures.hang.heartbeats import from_heartbeats, of_latest_run
from rankwise.failures.hang.records import read_records
from rankwise.failures.hang.state import RankState
from rankwise.inputs.filenames import rank_in_name
from rankwise.inputs.pool import locally
from rankwise.inputs.sources import Source
from rankwise.records import step_log
from rankwise.records.by_rank import RankFiles, by_rank, of_one_run
from rankwise.records.log_reader import LogHeader, LogStream
from rankwise.records.run_folder import LOG_NAME

MOST_DUMP_BYTES = 512 << 20  # 2,000 entries with their stacks take about 2 MB
_LAST_NUMBER = re.compile(r"(?<!\d)(\d{1,6})((?:\.[A-Za-z]+)*)$")


class Found(NamedTuple):
    states: list[RankState]
    highest_rank: int  # of those with a file, usable or not
    warnings: list[str]


def from_records(sources: list[Source]) -> Found:
    """A rank with no collective records, or with only an earlier run's, is known by its heartbeat."""
    files = by_rank(sources)
    newest = [each.logs[-1] for each in files.values()]
    read = partial(_read_records, files={each.logs[-1].name: each for each in files.values()})
    results = dict(locally(read, newest))
    warnings, headers, states = [], {}, {}
    for at, result in sorted(results.items()):
        if isinstance(result, str):
            warnings.append(f"{newest[at].name} cannot be used: {result}.")
            continue
        header, state, damaged = result
        headers[state.rank], states[state.rank] = header, state
        if damaged:
            warnings.append(f"{newest[at].name} has {count(damaged, 'damaged passage')}, left out.")
    kept, notes = of_one_run(headers) if headers else ([], [])
    found = [states[rank] for rank in kept]
    beats, problems = from_heartbeats(sources)
    if beats:
        found = of_latest_run(beats + found)
    return Found(found, max((state.rank for state in found), default=0), warnings + notes + problems)


def _read_records(newest: Source, files: dict[str, RankFiles]) -> tuple[LogHeader, RankState, int] | str:
    """The number is of the passages that could not be read."""
    logs, tail = files[newest.name]
    try:
        with ExitStack() as stack:
            # The older log is needed only just after it was set aside.
            wanted = logs if newest.size_bytes < 1 << 20 else logs[-1:]
            streams = [LogStream(stack.enter_context(log.open()), log.name) for log in wanted]
            batches = (batch for stream in streams for batch in stream)
            found = read_records(batches, tail and stack.enter_context(tail.open()))
    except (OSError, ValueError) as error:
        return reason_of(error)
    return (*found, sum(stream.damaged for stream in streams)) if found else "it has no header"


def from_dumps(sources: list[Source]) -> Found:
    """A dump's rank is only in its name. A file that is named like the dumps and is none counts as a failed one."""
    candidates = [source for source in sources if not _is_ours(source.path.name)]
    results = dict(locally(_read_dump, candidates))
    series = {_series(candidates[at]) for at, each in results.items() if each is not None}
    chosen = [(source, results[at]) for at, source in enumerate(candidates) if _series(source) in series]
    owners: dict[int, list[tuple[Source, RankState]]] = defaultdict(list)
    warnings, highest = [], 0
    for source, result in chosen:
        if (rank := _rank(source)) is None:
            warnings.append(f"{source.name} has no rank in its name. End the name with it, as in dump_3.")
            continue
        highest = max(highest, rank)
        if isinstance(result, RankState):
            owners[rank].append((source, result))
        else:
            warnings.append(
                f"{source.name} cannot be used: {result or ('it is no dump' if source.size_bytes else 'it is empty')}."
            )
    return Found([_merged(rank, owners[rank]) for rank in sorted(owners)], highest, warnings)


def _is_ours(name: str) -> bool:
    return bool(LOG_NAME.fullmatch(name) or step_log.NAME.fullmatch(name))


def _merged(rank: int, own: list[tuple[Source, RankState]]) -> RankState:
    """A rank may have been dumped both as a pickle and as JSON."""
    if len({tuple(call.start_ns for call in state.calls) for _, state in own}) > 1:
        names = listing([source.name for source, _ in own], 3)
        raise RankwiseError(
            f"Rank {rank} has different dumps: {names}. Name one set, with its folder or a quoted glob."
        )
    return own[0][1]


def _rank(source: Source) -> int | None:
    if (place := rank_in_name(source.path)) is not None:
        return place[1]
    found = _LAST_NUMBER.search(source.path.name)
    return int(found[1]) if found else None


def _series(source: Source) -> str:
    return re.sub(r"\d+", "#", source.path.name.lower())


def _read_dump(source: Source) -> RankState | str | None:
    """None for a file of another kind."""
    data = bytearray()
    try:
        with source.open() as file:
            for chunk in text_chunks(file):
                if not data and not looks_like_dump(chunk[:4096]):
                    return None
                data += chunk
                if len(data) > MOST_DUMP_BYTES:
                    return f"it is over the limit of {MOST_DUMP_BYTES >> 20} MiB"
        return read_dump(bytes(data), _rank(source) or 0)
    except OSError as error:
        return reason_of(error)
    except (ValueError, BrokenStreamError) as error:
        return str(error) if data else None
