"""How a reader refuses a file."""

from rankwise.core.files import reason_of
from rankwise.inputs.sources import Source


class NotATraceError(Exception):
    """The file holds something other than trace events. The message is a clause that says why, as in "it is empty"."""


class DamagedTraceError(NotATraceError):
    """The file is a profiler's, and still cannot be read. That is worth a warning even if the user did not name it."""


def why_unreadable(source: Source, error: Exception) -> str:
    """A clause for an error in reading the source. One that is not the file's or its store's is raised again."""
    if isinstance(error, NotATraceError):
        return str(error)
    if isinstance(error, OSError):
        return reason_of(error)
    if source.filesystem is None:
        raise error
    return f"its store gave {type(error).__name__}"  # each store has errors of its own
