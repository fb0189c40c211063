"""How a reader refuses a file."""


class NotATraceError(Exception):
    """The file holds something other than trace events. The message is a clause that says why, as in "it is empty"."""


class DamagedTraceError(NotATraceError):
    """The file is a profiler's, and still cannot be read. That is worth a warning even if the user did not name it."""
