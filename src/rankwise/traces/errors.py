"""How a reader refuses a file."""


class NotATraceError(Exception):
    """The file holds something other than trace events. The message is a clause that says why, as in "it is empty"."""
