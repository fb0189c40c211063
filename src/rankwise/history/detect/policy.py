"""How large a change of each metric must be to matter, and which way is better."""

import fnmatch
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from rankwise.core.errors import RankwiseError
from rankwise.history.results import Series

DEFAULT_THRESHOLD = 0.01
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Policy:
    """Both are by a metric's name, in which `*` and `?` are wild. The last that matches counts."""

    thresholds: Mapping[str, float] = field(default_factory=dict)
    better: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for metric, share in self.thresholds.items():
            if not (isinstance(share, int | float) and share >= 0):
                raise RankwiseError(f"The threshold of {metric} must be a share of 0 or more, not {share!r}.")
        for metric, word in self.better.items():
            if word not in ("lower", "higher"):
                raise RankwiseError(f"Better for {metric} is lower or higher, not {word!r}.")

    def explicit_threshold(self, series: Series) -> float | None:
        """The one that the user set, or else the one that came with the results."""
        given = _last_match(self.thresholds, series.metric)
        return series.tolerance if given is None else given

    def threshold(self, series: Series) -> float:
        explicit = self.explicit_threshold(series)
        return DEFAULT_THRESHOLD if explicit is None else explicit

    def worse_sign(self, series: Series) -> int:
        """1 if more is worse, -1 if less is, and 0 if that is unknown."""
        better = _last_match(self.better, series.metric) or series.better
        return {"lower": 1, "higher": -1, None: 0}[better]

    def unused(self, all_series: Iterable[Series]) -> list[str]:
        """A warning for each pattern that matches no metric."""
        metrics = {series.metric for series in all_series}
        return [
            f"No metric is named {pattern}, so its setting has no effect."
            for pattern in {**self.thresholds, **self.better}
            if not any(_matches(pattern, metric) for metric in metrics)
        ]


def _matches(pattern: str, metric: str) -> bool:
    return fnmatch.fnmatchcase(metric.lower(), pattern.lower().replace("[", "[[]"))  # a bracket is not special


def _last_match(settings: Mapping[str, _Value], metric: str) -> _Value | None:
    patterns = [pattern for pattern in settings if _matches(pattern, metric)]
    return settings[patterns[-1]] if patterns else None
