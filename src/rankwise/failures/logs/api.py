"""`rankwise.logs`: reads the logs, and has their first cause chosen."""

import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from rankwise.core.compression import BrokenStreamError, Opener, text_chunks
from rankwise.core.confidence import Confidence
from rankwise.core.errors import RankwiseError
from rankwise.core.files import reason_of
from rankwise.core.text import listing
from rankwise.core.urls import without_secrets
from rankwise.failures.logs.first_cause import first_cause
from rankwise.failures.logs.jobs import into_jobs
from rankwise.failures.logs.matches import matched_log
from rankwise.failures.logs.results import SCHEMA, LogFailure
from rankwise.failures.logs.rules import Retry, RuleSet, built_in_rules, read_rules
from rankwise.failures.logs.scan import Scan, scan
from rankwise.inputs.discover import Paths, discover, listed

# gzip cannot pass 1,032 times, and a log that repeats one line comes close.
_MOST_LOG_EXPANSION = 20_000


def logs(path: Paths, *, rules: Paths = (), one_job: bool = False) -> LogFailure:
    """Find the line that explains a failed job or CI run, and whether a retry is likely to help.

    `path` is log files, folders or globs, or `-` for standard input. `rules` names TOML files whose rules come before
    the built-in ones. Logs of several jobs get an answer for each, in `jobs`, unless `one_job` is true.
    """
    rule_set = RuleSet([*(rule for name in listed(rules) for rule in read_rules(name)), *built_in_rules()])
    names = listed(path)
    streams = [name for name in names if name == "-" or Path(name).is_fifo()]
    files = [name for name in names if name not in streams]
    sources, warnings = discover(files, "logs") if files or not streams else ([], [])
    openers: dict[str, Opener] = {name: partial(_open_stream, name) for name in streams}
    openers |= {each.name: each.open for each in sources}
    scans: dict[str, Scan] = {}
    for name, opener in openers.items():
        try:
            with opener() as file:
                chunks = text_chunks(file, _MOST_LOG_EXPANSION)
                first = next(chunks, b"")
                if not _is_binary(first, name):
                    scans[name] = scan(chain([first], chunks), rule_set)
                elif name in names:
                    warnings.append(f"{name} is not text, and is passed over. Unpack it if it is an archive.")
        except (OSError, BrokenStreamError) as error:
            warnings.append(f"{name} cannot be read: {reason_of(error)}.")
    warnings += [f"{name} was read only in part: {each.broken}." for name, each in scans.items() if each.broken]
    if not scans:
        raise RankwiseError(
            f"No log to read in {listing([*map(without_secrets, names)], 3)}. {' '.join(warnings[:3])}".strip()
        )
    read = [matched_log(name, found, rule_set) for name, found in scans.items()]
    answers = [
        first_cause(job, rule_set.rules)
        for job in ([read] if one_job else into_jobs(read, named={str(Path(name)) for name in names}))
    ]
    return replace(answers[0] if len(answers) == 1 else _of_several(answers), warnings=tuple(warnings))


def _of_several(answers: list[LogFailure]) -> LogFailure:
    failed = sum(answer.cause is not None for answer in answers)
    return LogFailure(
        schema=SCHEMA,
        verdict=f"These logs are of {len(answers):,} jobs, and a failure shows in {failed:,} of them.",
        cause=None,
        confidence=Confidence.LOW,
        retry=Retry.UNKNOWN,
        advice="If they are all of one job, say so with --one-job.",
        lines=sum(answer.lines for answer in answers),
        files=tuple(dict.fromkeys(name for answer in answers for name in answer.files)),
        jobs=tuple(answers),
    )


def _open_stream(name: str) -> AbstractContextManager[BinaryIO]:
    return nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb")


def _is_binary(start: bytes, name: str) -> bool:
    """A log on a network file system may hold runs of zeros, so those alone do not tell."""
    packed = start.startswith((b"PK\x03\x04", b"\x80", b"\x7fELF", b"\xfd7zXZ", b"BZh9", b"PAR1", b"\x89PNG"))
    recorded = name.endswith(
        (".tail", ".steps", "_trace.json.gz", "_collectives.jsonl.gz", ".safetensors", ".py", ".sh", ".toml")
    )
    return packed or recorded
