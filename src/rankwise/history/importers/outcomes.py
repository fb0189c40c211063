"""Whether a row of a plain table is of a run that passed, by whichever of its columns say."""

import re
import unicodedata

from rankwise.history.importers.columns import FAILURE_WORDS, HAS_FAILED, NO, PASS_WORDS, SUCCEEDED, YES
from rankwise.history.importers.record import FAILED, OK, SKIPPED, BadRecordError, has_failed
from rankwise.history.importers.sheets import EMPTY

_PASSED = (*PASS_WORDS, "0", "0.0", "200")
_NOT_RUN = re.compile(r"skip|pending|queued|running|in.progress|cancel|not.(?:run|started)|disabled")
_NO_ERROR = (*EMPTY, "nan", "[]", "{}", "no error", "no errors", *NO, *_PASSED)


def outcome_of(cells: dict[str, str], has_values: bool) -> tuple[str, str]:
    """Its status, and the words for one that is not a pass. `has_values` is whether it has a number other than 0."""
    status, said = _status(cells["status"], has_values), cells["status"]
    if status == OK:
        if cells[SUCCEEDED].lower() in NO or cells[HAS_FAILED].lower() in YES:
            status, said = FAILED, "it did not succeed"
        elif cells["exit_code"].lower() not in _NO_ERROR:
            status, said = FAILED, f"exit status {cells['exit_code']}"
        elif (error := cells["error_message"]).lower() not in _NO_ERROR:
            # Beside a pass and a result, it may be only a warning.
            is_said_to_pass = has_values and (cells["status"] or cells[SUCCEEDED].lower() in YES)
            status = OK if is_said_to_pass and not has_failed("", error) else FAILED
    return status, cells["text"] or cells["error_message"] or cells["message"] or said


def _status(cell: str, has_values: bool) -> str:
    word = unicodedata.normalize("NFKC", cell).lower().strip(" .!\ufe0f")
    if word in (*EMPTY, *_PASSED) or word.removesuffix(" successfully") in _PASSED:
        return OK
    if _NOT_RUN.match(word):
        return SKIPPED
    if (
        word in FAILURE_WORDS
        or has_failed("", word)
        or not has_values
        or (word.lstrip("-").isdecimal() and word != "1")
    ):
        return FAILED
    raise BadRecordError(
        f"the status {cell[:40]!r} may be a pass or a failure. Write ok or failed, or name the column success or "
        "exit_code, or begin its heading with param_"
    )
