"""Whether a row of a plain table is of a run that passed, by whichever of its columns say."""

import re
import unicodedata

from rankwise.formats.results.columns import HAS_FAILED, NO, SUCCEEDED, YES
from rankwise.formats.results.record import FAILED, OK, PASSES, SKIPPED, BadRecordError, has_failed

_PASSED = (
    *PASSES,
    *("finished", "complete", "successful", "succeed", "good", "valid", "okay", "true", "yes", "y"),
    *("0", "0.0", "200", "\u2713", "\u2714", "\u2705"),
)
_FAILED = ("false", "no", "n", "bad", "invalid", "nok", "ko", "preempted", "\u2717", "\u2718", "\u274c")
_NOT_RUN = re.compile(r"skip|pending|queued|running|in.progress|cancel|not.(?:run|started)|disabled")
_NO_ERROR = ("", "-", "none", "null", "nan", "n/a", "na", "0", *NO, *_PASSED)


def outcome_of(cells: dict[str, str], has_values: bool) -> tuple[str, str]:
    """Its status, and the words for one that is not a pass. `has_values` is whether it has a number other than 0."""
    status, said = _status(cells["status"], has_values), cells["status"]
    if status == OK:
        if cells[SUCCEEDED].lower() in NO or cells[HAS_FAILED].lower() in YES:
            status, said = FAILED, "it did not succeed"
        elif cells["exit_code"] not in ("", "0", "0.0"):
            status, said = FAILED, f"exit status {cells['exit_code']}"
        elif cells["error_message"].lower() not in _NO_ERROR and not (cells["status"] or cells[SUCCEEDED]):
            status = FAILED
    return status, cells["text"] or cells["error_message"] or cells["message"] or said


def _status(cell: str, has_values: bool) -> str:
    word = unicodedata.normalize("NFKC", cell).lower().strip(" .!\ufe0f")
    if word in ("", *_PASSED) or word.removesuffix(" successfully") in _PASSED:
        return OK
    if _NOT_RUN.match(word):
        return SKIPPED
    if word in _FAILED or has_failed("", word) or not has_values or (word.lstrip("-").isdecimal() and word != "1"):
        return FAILED
    raise BadRecordError(
        f"the status {cell[:40]!r} may be a pass or a failure. Write ok or failed, or name the column success or "
        "exit_code"
    )
