"""What `rankwise.logs` returns. `--json` prints these same fields under the same names."""

from dataclasses import dataclass

from rankwise.core.confidence import Confidence
from rankwise.failures.logs.rules import Retry, RuleRole

SCHEMA = 1


@dataclass(frozen=True)
class Match:
    rule: str
    category: str
    role: RuleRole
    file: str
    line_number: int  # from 1
    line: str  # without colours and prefixes
    rank: int | None
    local_rank: int | None  # where only that is known
    captures: dict[str, str]  # the pattern's named groups


@dataclass(frozen=True)
class Echo:
    """Another rule's lines."""

    first: Match
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class LogFailure:
    schema: int
    verdict: str
    cause: Match | None  # its role says whether it is a true cause, or only the best that the logs hold
    confidence: Confidence
    retry: Retry
    advice: str
    ranks: tuple[int, ...] = ()  # that have a line of the same rule
    context: tuple[str, ...] = ()  # the lines before the cause or, with none, the last ones
    others: tuple[Echo, ...] = ()
    lines: int = 0
    warnings: tuple[str, ...] = ()
    culprits: tuple[int, ...] = ()  # the ranks that the verdict blames
    files: tuple[str, ...] = ()
    jobs: tuple["LogFailure", ...] = ()  # an answer for each, where the logs are of several
