"""How recording reports trouble. It logs, since a job may have turned Python's warnings into errors."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

_log = logging.getLogger("rankwise")

# What this process's recording lacks, each with the reason. Its traces and its log carry this to the report.
absent: dict[str, str] = {}


@lru_cache(maxsize=256)
def warn(text: str) -> None:
    """Says each thing once."""
    _log.warning("rankwise: %s", text)


def note_absent(part: str, error: BaseException) -> None:
    if part not in absent:
        absent[part] = reason(error)
        warn(f"The recording will lack {part} ({absent[part]}). The job goes on.")


@contextmanager
def optional(part: str) -> Iterator[None]:
    """Around the use of a private API, which a later PyTorch may change. If that fails, only `part` is lost."""
    try:
        yield
    except Exception as error:
        note_absent(part, error)


def reason(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:300]}"


swallowed: list[BaseException] = []  # what ended the job's function, and was caught by its launcher


def cause_of_exit(error: BaseException | None) -> BaseException | None:
    """None if the process ends well. `mp.spawn` catches a rank's exception, and exits with 1 instead."""
    if isinstance(error, SystemExit):
        error = error.__context__ if error.code else None
    return error or next(iter(swallowed), None)


def failure_in(error: BaseException | None) -> str | None:
    cause = cause_of_exit(error)
    return None if cause is None else reason(cause).removesuffix(": ")
