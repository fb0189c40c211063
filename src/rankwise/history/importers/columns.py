"""What each column of a plain table is, by its heading and its cells.

A column that is taken for a parameter by mistake starts a new series with each new value, and so hides regressions.
That is why dates, runs' ids, row numbers and messages are all told apart here.
"""

import re
import unicodedata
from contextlib import suppress

from rankwise.core.credentials import is_secret
from rankwise.history.importers.metrics import better_of, spelled, unit_of
from rankwise.history.importers.record import HOST, LABELS, PASSES, BadRecordError, has_failed, is_serial_date, moment
from rankwise.history.importers.sheets import EMPTY, is_number

IGNORED = ""
ORIGIN = ("repo", "branch", "commit", "run", "job")
# A column of yes and no. No heading is spelled with a space, so a metric named `success` stays one.
SUCCEEDED, HAS_FAILED = "has succeeded", "has failed"
OUTCOME = ("status", SUCCEEDED, HAS_FAILED, "exit_code", "error_message", "message")
PRIVATE = ("private", "private?", "is_private", "isprivate", "confidential", "visibility")
ABOUT = (*LABELS, *ORIGIN, *OUTCOME, "time", "commit_time", "better", "unit", *PRIVATE, "params")
OF_A_VALUE = ("metric", "value", "samples", "text", "target", "tolerance", "series", "attempt", "run_attempt")
# A spreadsheet saves a truth value in its user's language.
YES = ("true", "yes", "y", "t", "1", "1.0", "wahr", "vrai", "verdadero", "verdadeiro", "vero")
NO = ("false", "no", "n", "f", "0", "0.0", "falsch", "faux", "falso")
PASS_WORDS = (
    *PASSES,
    *("finished", "complete", "successful", "succeed", "good", "valid", "okay", "true", "yes", "y"),
    *("\u2713", "\u2714", "\u2705"),
)
FAILURE_WORDS = ("false", "no", "n", "bad", "invalid", "nok", "ko", "preempted", "\u2717", "\u2718", "\u274c")
COUNT = re.compile(
    r"(?:.+_)?(?:batch|bs|ranks|threads|workers|gpus|nodes|len|length|concurrency)|"
    r"(?:.*(?:batch|world|hidden|block|input|message|image|vocab)_)?size|[mnk]|[tpd]p"
)
_MOST_COLUMNS = 1000
_SYNONYMS = {
    "model": ("name", "benchmark", "test", "model_name", "benchmark_name", "test_name", "case", "command"),
    "device": ("dev",),
    "commit": (
        "sha",
        "head_sha",
        "commit_sha",
        "revision",
        "git_sha",
        "git_commit",
        "git_hash",
        "commit_hash",
        "commit_id",
    ),
    "time": ("date", "timestamp", "datetime"),
    "better": ("direction",),
    "unit": ("units",),
    "metric": ("metric_name",),
    "value": ("actual",),
    "exit_code": ("exitcode", "exit_status", "return_code", "returncode", "retcode"),
    "message": ("msg", "reason", "failure_reason", "status_message", "stderr"),
}
_REMARK = re.compile(
    r"(?:note|comment|remark)s?|description|row_nr|row_number|level_0|#|no\.|unnamed:_\d+|"
    r"iteration|repetition|seed|trial|uuid|pid|"
    r"(?:.+_)?(?:run|build|job|workflow|pipeline|trial|experiment|session)_?(?:id|number|no|url|link)|"
    r"run_?name|artifact_ur[il]|tags\.mlflow\..+|"
    r"(?:log|output|out|trace|result)s?_?(?:file|path|dir|url)|logs?"
)
_SETTING = re.compile(rf"param_.+|(?:.+_)?(?:version|request_rate)|{COUNT.pattern}")
_SCATTER = re.compile(r"(?:.+_)?(?:std|stddev|stdev|sd|var|min|max|mean|median|p\d+|ci|err|error|iterations|rounds)")
_SUCCESS = re.compile(r"(?:is_|was_)?(?:success|successful|succeeded|passed|pass|ok|valid|finished|completed|done)\??")
_FAILURE = re.compile(r"(?:is_|has_)?(?:fail|failed|failure|error|crashed|oom|timed_out)\??")
_ERROR_TEXT = re.compile(r"err|error|error_(?:message|msg|text|type)|exception|traceback|failure")
_OF_A_MOMENT = re.compile(
    r"(?:.*_)?(?:date|datetime|timestamp)(?:_utc)?|.+ed_(?:at|on)|run_at|ts|started|finished|created|updated|when|"
    r"start|end|(?:start|end|finish|creation)_?time"
)
_OF_WHAT_IS_TESTED = re.compile(r"release|checkpoint|ckpt|snapshot|model|data(?:set)?(?:_|$)|cutoff|version")
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:tember)?|oct(?:ober)?|"
    r"nov(?:ember)?|dec(?:ember)?)\.?"
)
_DATE = re.compile(
    rf"(?:19|20)\d\d([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(?:19|20)\d\d|[0-3]?\d/[0-3]?\d/[23]\d|"
    rf"\d\d?[ -]{_MONTH}[ -]\d\d|"
    rf"(?:[a-z]+,? )?(?:{_MONTH} +\d\d?|\d\d? {_MONTH})\b",
    re.IGNORECASE,
)
_CLOCK = re.compile(r"\d\d?:\d\d")
_NEW_IN_EACH_RUN = re.compile(r"20\d{6}[-_T]\d{4,6}Z?|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


def column_names(headings: list[str], rows: list[list[str]]) -> list[str]:
    """In our own spelling, and IGNORED for a column that says nothing about a result."""
    if len(headings) > _MOST_COLUMNS:
        raise BadRecordError(f"it passes the limit of {_MOST_COLUMNS:,} columns")
    columns = [[row[at] for row in rows if row[at:] and row[at]] for at in range(len(headings))]
    names = [_spelled(heading) for heading in headings]
    if "time" in names:
        at = names.index("time")
        names[at] = _meaning_of_time(names, columns, at)
    for name, others in _SYNONYMS.items():
        _rename_first(names, others, name)
    # `state` may be a setting, and `result` a figure.
    outcomes = [name for name, cells in zip(names, columns, strict=True) if any(map(_is_an_outcome, set(cells)))]
    if "metric" in names:
        _rename_first(names, ("result", "outcome"), "value")
    _rename_first(names, [name for name in ("result", "outcome", "state") if name in outcomes], "status")
    for at, cells in enumerate(columns):
        meaning = _meaning(names, at, cells)
        names[at] = IGNORED if meaning != names[at] and meaning in names else meaning
    if twice := next((name for at, name in enumerate(names) if name and name in names[:at]), None):
        raise BadRecordError(f"two columns are named {twice}. Rename one")
    return names


def _is_an_outcome(cell: str) -> bool:
    return cell.lower() in (*PASS_WORDS, *FAILURE_WORDS) or has_failed("", cell)


def _spelled(heading: str) -> str:
    heading = unicodedata.normalize("NFKC", heading)
    name = re.sub(r"[\s-]+", "_", re.sub(r"\s*[(\[].*", "", heading).lower())
    bracket = re.search(r"[(\[](.*)[)\]]", heading)
    return f"{name}({spelled(bracket[1])})" if bracket else name


def _rename_first(names: list[str], candidates: list[str] | tuple[str, ...], name: str) -> None:
    if name not in names and (found := next((each for each in candidates if each in names), None)):
        names[names.index(found)] = name


def _meaning_of_time(names: list[str], columns: list[list[str]], at: int) -> str:
    """It may be when the benchmark ran, or how long it took."""
    cells = columns[at]
    if cells and all(_CLOCK.match(cell) for cell in cells) and "date" in names:
        return IGNORED
    if not any(re.fullmatch(r"\d{0,7}([.,]\d*)?", cell) for cell in cells):
        return "time"
    others = [name for name, own in zip(names, columns, strict=True) if name != "time" and measures(name, own, False)]
    if others and all(map(is_serial_date, cells)):
        raise BadRecordError(
            f"time is {cells[0]}, which may be a spreadsheet's date or a duration. Name that column date, or elapsed"
        )
    return "elapsed"


def _meaning(names: list[str], at: int, cells: list[str]) -> str:
    name, cells = names[at], [cell for cell in cells if cell.lower() not in (*EMPTY, "nan")]
    lowered, has_words = {cell.lower() for cell in cells}, not all(map(is_number, cells))
    if name == "" or name.startswith("unnamed:"):
        # pandas gives its index no heading. It holds row numbers, or what the frame was indexed by.
        if not cells or is_number(cells[0]) or _DATE.match(cells[0]):
            return IGNORED
        return "model" if "model" not in names else f"column_{at + 1}"
    if lowered <= {*YES, *NO} and _SUCCESS.fullmatch(name):
        return SUCCEEDED
    if _SUCCESS.fullmatch(name) and all(map(_is_an_outcome, cells)) and "status" not in names:
        return "status"
    if name.partition("(")[0] == "private":  # as in `Private (y/n)`
        return "private" if "private" not in names[:at] + names[at + 1 :] else "private?"
    if lowered <= {*YES, *NO} and has_words and _FAILURE.fullmatch(name):  # as a number it may be a count
        return HAS_FAILED
    if _ERROR_TEXT.fullmatch(name) and all(map(_is_a_message, lowered - {"0"})) and (has_words or not cells):
        return "error_message"
    if name == "rc" and all(cell.lstrip("-").isdecimal() for cell in cells):
        return "exit_code"
    if name in ("index", "idx", "row") and not has_words:  # as a word it is a setting, such as a kind of search index
        return IGNORED
    if name in ("x", "id") and at == 0 and _counts_the_rows(cells):  # R's name for an index, and anyone's
        return IGNORED
    if name in (*ABOUT, *OF_A_VALUE) or _SETTING.fullmatch(name):
        return name
    if _REMARK.fullmatch(name) or (cells and all(map(_NEW_IN_EACH_RUN.fullmatch, cells))):
        return IGNORED
    if cells and _holds_moments(name, cells):
        return "time" if all(map(_is_clear_moment, cells)) else IGNORED
    return name


def _is_a_message(cell: str) -> bool:
    """And no error of measurement, such as 2% or inf."""
    return not re.fullmatch(r"\W{0,3}(?:[\d.,e+-]+|inf) ?\S{0,3}", cell)


def _counts_the_rows(cells: list[str]) -> bool:
    return any(cells == [str(first + at) for at in range(len(cells))] for first in (0, 1))


def _holds_moments(name: str, cells: list[str]) -> bool:
    if _OF_WHAT_IS_TESTED.search(name):
        return False
    if all(map(_DATE.match, cells)):
        # Dates alone that differ within a file may be settings.
        return bool(_OF_A_MOMENT.fullmatch(name)) or len(set(cells)) == 1 or all(map(_CLOCK.search, cells))
    return bool(_OF_A_MOMENT.fullmatch(name.partition("(")[0])) and all(
        _CLOCK.match(cell) or _is_clear_moment(cell) for cell in cells
    )


def _is_clear_moment(cell: str) -> bool:
    with suppress(BadRecordError):
        return moment(cell) is not None
    return False


def measures(name: str, cells: list[str], long: bool) -> bool:
    """By the heading where that tells, so that a column is the same thing in a file in which everything failed."""
    if name in (*ABOUT, "text", IGNORED) or _REMARK.fullmatch(name) or _SETTING.fullmatch(name) or HOST.fullmatch(name):
        return False
    if unit_of(name) or better_of(name, "") or _SCATTER.fullmatch(name):
        return True
    if any(is_secret(name, cell) for cell in cells[:100]):
        return False
    numbers = [each for each in cells if is_number(each)]
    if long:
        return not all(each.isdecimal() for each in numbers)
    return bool(numbers) or any(has_failed("", each) for each in cells)
