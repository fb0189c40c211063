"""How far an answer can be trusted."""

from enum import Enum


class Confidence(str, Enum):  # noqa: UP042 (a job may run Python 3.10, which has no StrEnum)
    HIGH = "high"
    MEDIUM = "medium"
    LOW = "low"

    __str__ = str.__str__
