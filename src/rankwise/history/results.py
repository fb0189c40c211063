"""What the history functions return. `--json` prints these same fields under the same names."""

from dataclasses import dataclass
from enum import StrEnum

from rankwise.core.confidence import Confidence

SCHEMA = 1


@dataclass(frozen=True)
class Problem:
    file: str
    line: int | None
    message: str  # names the file and the line


@dataclass(frozen=True)
class AddedFile:
    file: str
    format: str
    results: int
    failures: int  # among the results
    new: bool  # false if the store had them already
    commits: tuple[str, ...]


@dataclass(frozen=True)
class Added:
    schema: int
    verdict: str
    added: int  # new results
    files: tuple[AddedFile, ...]
    problems: tuple[Problem, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Series:
    id: str
    suite: str
    model: str
    backend: str
    mode: str
    dtype: str
    device: str
    arch: str
    params: str
    metric: str
    unit: str
    better: str | None
    tolerance: float | None


class EventKind(StrEnum):
    REGRESSION = "regression"
    IMPROVEMENT = "improvement"
    FAILURE = "failure"
    STOPPED = "stopped"
    MACHINE = "machine"
    CHANGE = "change"  # of a metric with no known better direction


@dataclass(frozen=True)
class Event:
    """It began after `last_commit_before`, and no later than `commit`. For a series that stopped, that is its last."""

    id: str
    kind: EventKind
    series: Series
    commit: str
    last_commit_before: str | None
    confidence: Confidence
    before: float | None = None
    after: float | None = None
    change_share: float | None = None  # None from a level of 0
    now: float | None = None  # the latest level
    results_since: int = 0
    note: str = ""


@dataclass(frozen=True)
class Check:
    schema: int
    verdict: str
    branch: str | None
    commit: str  # the latest
    series: int
    too_short: int  # series with too few commits to show a change
    regressions: tuple[Event, ...]  # open ones, and series that began to fail
    suspects: tuple[Event, ...]  # worse, but not yet beyond doubt
    improvements: tuple[Event, ...]
    stopped: tuple[Event, ...]
    machine_changes: tuple[Event, ...]
    other_changes: tuple[Event, ...]
    fixed: tuple[Event, ...]
    accepted: tuple[Event, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class TimeChange:
    """A kernel's, operator's, collective's or finding's time a step. None where that side does not list it."""

    kind: str
    name: str
    base_us: float | None
    head_us: float | None
    change_us: float


@dataclass(frozen=True)
class SeriesDifference:
    kind: EventKind
    series: Series
    base: float
    head: float
    change_share: float | None
    confidence: Confidence
    note: str
    parts: tuple[TimeChange, ...]


@dataclass(frozen=True)
class ModelFailure:
    model: str
    text: str


@dataclass(frozen=True)
class BaseAndHeadValue:
    base: float
    head: float
    models: int


@dataclass(frozen=True)
class Comparison:
    """Every aggregate covers only the models that both sides ran."""

    schema: int
    verdict: str
    base: str
    head: str
    worse: bool  # a new failure, or a regression of medium confidence or more
    series: int
    models: int
    relative_speed: float | None  # of head to base: the geomean over the models that pass on both
    geomean_speedup: BaseAndHeadValue | None  # of the metric `speedup`, over the same models
    pass_rate: BaseAndHeadValue | None
    regressions: tuple[SeriesDifference, ...]
    improvements: tuple[SeriesDifference, ...]
    other_changes: tuple[SeriesDifference, ...]
    new_failures: tuple[ModelFailure, ...]
    flaky_failures: tuple[ModelFailure, ...]
    existing_failures: tuple[ModelFailure, ...]
    fixed_failures: tuple[ModelFailure, ...]
    only_base: tuple[str, ...]
    only_head: tuple[str, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Outcome:
    id: str
    status: str  # "ok", "failed", "timeout", "interrupted", "not_run", or "unfit" for this machine
    attempts: int = 0
    seconds: float = 0.0
    results: int = 0
    reason: str = ""
    log: str | None = None


@dataclass(frozen=True)
class SuiteRun:
    schema: int
    verdict: str
    passed: bool
    jobs: tuple[Outcome, ...]
