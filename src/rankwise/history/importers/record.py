"""One metric of one run of one benchmark, and the checks on its parts."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from statistics import median
from typing import Any, NamedTuple, TypeVar

import msgspec

from rankwise.history.importers.metrics import better_of, unit_of

OK, FAILED, SKIPPED = "ok", "failed", "skipped"
# With `metric` and `params`, these tell one series from another.
LABELS = ("suite", "model", "backend", "mode", "dtype", "device", "arch")
MOST_RESULTS, LONGEST_NAME, LONGEST_TEXT = 1_000_000, 2000, 2000
HOST = re.compile(
    r"(?:.+_)?(?:host|hostname|hostnames|host_name|node|nodename|node_name|server|machine|runner)", re.IGNORECASE
)
PASSES = ("pass", "passed", "pass_due_to_skip", "eager_variation", "ok", "success", "succeeded", "done", "completed")
_FAILS = re.compile(r"(?<![a-z])(fail|oom\b|crash|kill|abort|segfault)|error\b|exception|time.?.?out|out.?of.?memory")
_Item = TypeVar("_Item")
# A spreadsheet counts days from here. A number between these two is a date from 2015 to 2044.
_SERIAL_EPOCH, _EARLIEST_SERIAL, _LATEST_SERIAL = datetime(1899, 12, 30, tzinfo=UTC), 42_005, 52_963
TOO_MANY = f"the file passes the limit of {MOST_RESULTS:,} results. Split it"


class BadRecordError(Exception):
    """Its message completes `FILE, line N: ...`."""


class Result(msgspec.Struct, kw_only=True):
    """An empty label or None means that the file does not say."""

    metric: str
    suite: str = ""
    model: str = ""
    backend: str = ""
    mode: str = ""
    dtype: str = ""
    device: str = ""
    arch: str = ""  # the model of GPU, CPU or phone
    params: dict[str, str] = {}
    value: float | None = None
    samples: list[float] = []
    unit: str = ""
    better: str | None = None  # "lower" or "higher"
    status: str = OK
    text: str | None = None
    target: float | None = None
    tolerance: float | None = None  # the share by which it may change
    repo: str | None = None
    branch: str | None = None
    commit: str | None = None
    commit_time: datetime | None = None
    run: str | None = None
    job: str | None = None
    run_attempt: int | None = None
    time: datetime | None = None
    hosts: list[str] = []
    machine: dict[str, str] = {}
    conditions: dict[str, str] = {}  # a change in these is called a change of machine, but starts no series
    details: dict[str, dict[str, float]] = {}  # microseconds a step, by table and name
    extra: dict[str, Any] = {}
    private: bool = False
    line: int = 1


class ImportedFile(NamedTuple):
    format: str
    results: list[Result]
    problems: list[tuple[int, str]]  # by line
    model: str = ""  # for results that name none, if the user does not either
    notes: tuple[str, ...] = ()  # each completes `In FILE, ...`


def read_each(
    format: str, items: Iterable[tuple[int, _Item]], convert: Callable[[_Item], Iterable[Result]], model: str = ""
) -> ImportedFile:
    """A bad record costs only itself."""
    reading = ImportedFile(format, [], [], model)
    for line, item in items:
        try:
            reading.results.extend([msgspec.structs.replace(each, line=line) for each in convert(item)])
        except (BadRecordError, msgspec.ValidationError, UnicodeError) as error:
            reading.problems.append((line, str(error).replace("`$.", "`").rstrip(".")))
        if len(reading.results) + len(reading.problems) > MOST_RESULTS:
            return ImportedFile(format, [], [(line, TOO_MANY)])
    return reading


def measured(metric: str, samples: Iterable[object], value: object = None, **fields: Any) -> Result:
    """Numbers, or one word such as `pass`. The value is the median unless it is given."""
    if not metric.strip():
        raise BadRecordError("the metric has no name")
    fields["unit"] = fields.get("unit") or unit_of(metric)
    fields["better"] = fields.get("better") or better_of(metric, fields["unit"])
    result, given = Result(metric=metric.strip(), **fields), list(samples)
    if result.status != OK:
        return result
    given = [each for each in given if str(each).strip().lower() not in ("", "n/a", "none", "null")]
    if given and all(isinstance(each, str) and not _is_number(each) for each in given):
        words = [str(each).strip()[:LONGEST_TEXT] for each in given]
        result.text = next((each for each in words if has_failed(metric, each)), words[0])
        result.status = FAILED if has_failed(metric, result.text) else OK
        return result
    numbers = [number(each, metric) for each in given]
    if not numbers and value is None:
        raise BadRecordError(f"{metric} has no value")
    result.samples = list(filter(math.isfinite, numbers))
    own = number(value, metric) if value is not None else median(result.samples or numbers[:1])
    if math.isfinite(own):
        result.value = own
    else:
        result.status, result.text = FAILED, str(own)
    return result


def has_failed(metric: str, word: str) -> bool:
    word = word.lower()
    return word not in PASSES and (metric.lower() == "accuracy" or bool(_FAILS.search(word)))


def _is_number(text: str) -> bool:
    with suppress(ValueError):
        float(text)
        return True
    return False


def number(value: object, what: str) -> float:
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return float(value)
    raise BadRecordError(f"{what} must be a number, not {str(value)[:40]!r}")


def optional(value: object, what: str) -> float | None:
    """Producers write 0 or nothing for what they do not have."""
    found = None if value in (None, "") else number(value, what)
    return found if found and math.isfinite(found) else None


def moment(value: object) -> datetime | None:
    """ISO 8601, Unix seconds or milliseconds, or a spreadsheet's number of days. A time with no zone is UTC."""
    if value in (None, "", 0):
        return None
    text = str(value).strip()
    if is_serial_date(text):
        return _SERIAL_EPOCH + timedelta(seconds=round(float(text.replace(",", ".")) * 86_400))
    with suppress(ValueError, OverflowError, OSError):
        if re.fullmatch(r"\d{9,13}(\.\d*)?", text):
            return datetime.fromtimestamp(float(text) / (1000 if float(text) > 1e11 else 1), UTC)
        found = datetime.fromisoformat(re.sub(r"^(\d{4})/(\d\d)/", r"\1-\2-", text))
        return found.astimezone(UTC) if found.tzinfo else found.replace(tzinfo=UTC)
    raise BadRecordError(f"the time {text[:40]!r} is not clear. Write it as 2026-01-31 or 2026-01-31T14:30:00Z")


def is_serial_date(text: str) -> bool:
    found = re.fullmatch(r"([0-9]{5})(?:[.,][0-9]*)?", text)
    return found is not None and _EARLIEST_SERIAL <= int(found[1]) < _LATEST_SERIAL


def label(value: object) -> str:
    """One spelling for what producers write in several: 1 and 1.0, true and True."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    text = "" if value is None else str(value).strip()
    return text.lower() if text in ("True", "False") else text


def is_private(value: object) -> bool:
    """Anything but a clear no."""
    return label(value).lower() not in ("", "0", "0.0", "false", "f", "no", "n", "public")


def labels(values: Iterable[tuple[str, object]]) -> Iterator[tuple[str, str]]:
    return ((name, label(value)) for name, value in values if isinstance(value, str | int | float) and label(value))


def params_of(text: str) -> dict[str, str]:
    """From `batch_size=8, ranks=2`, as they are stored."""
    return dict(pair.partition("=")[::2] for pair in re.split(r", (?=[^,=]+=)", text) if pair)


def direction(word: object) -> str | None:
    text = label(word).lower()
    if text and not text.startswith(("low", "small", "less", "high", "large", "more", "big")):
        raise BadRecordError(f"better must be lower or higher, not {text[:40]!r}")
    return ("lower" if text.startswith(("low", "small", "less")) else "higher") if text else None
