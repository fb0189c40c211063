"""How recording reports trouble. It logs, since a job may have turned Python's warnings into errors."""

import logging
from functools import lru_cache

_log = logging.getLogger("rankwise")


@lru_cache(maxsize=256)
def warn(text: str) -> None:
    """Says each thing once."""
    _log.warning("rankwise: %s", text)


def reason(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:300]}"
