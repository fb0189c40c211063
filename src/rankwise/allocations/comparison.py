"""Sets one run's memory beside another's."""

from collections import Counter
from collections.abc import Iterable, Mapping

from rankwise.allocations.detectors import CATEGORY_NAMES
from rankwise.allocations.job import fullest
from rankwise.allocations.results import Change, Comparison, RankMemory, Share
from rankwise.core.errors import RankwiseError
from rankwise.core.stacks import short_frame
from rankwise.core.text import percent, size
from rankwise.records.memory_notes import Category

_SAME = 0.001  # of the peak


def compare(before_rows: list[RankMemory], after_rows: list[RankMemory]) -> Comparison:
    before, after = fullest(before_rows), fullest(after_rows)
    if (before.source == "steps") != (after.source == "steps"):
        raise RankwiseError(
            "One run has peaks, and the other only readings between steps. Record both in the same way."
        )
    by_category = _changes(
        {str(name): held for name, held in before.by_category.items()},
        {str(name): held for name, held in after.by_category.items()},
    )
    before_ranks, after_ranks = ({row.rank: row.peak_bytes for row in rows} for rows in (before_rows, after_rows))
    return Comparison(
        summary=_summary(before.peak_bytes, after.peak_bytes, by_category),
        before_peak_bytes=before.peak_bytes,
        after_peak_bytes=after.peak_bytes,
        by_rank=tuple(
            Change(str(rank), before_ranks[rank], held) for rank, held in after_ranks.items() if rank in before_ranks
        ),
        by_category=by_category,
        by_module=_changes(_sizes(before.by_module), _sizes(after.by_module)),
        by_line=_changes(_sizes(before.by_line, is_line=True), _sizes(after.by_line, is_line=True)),
    )


def _sizes(shares: Iterable[Share], is_line: bool = False) -> Counter[str]:
    """Two runs may be from different folders."""
    sizes: Counter[str] = Counter()
    for share in shares:
        sizes[short_frame(share.name) if is_line else share.name] += share.size_bytes
    return sizes


def _changes(before: Mapping[str, int], after: Mapping[str, int]) -> tuple[Change, ...]:
    changes = (Change(name, before.get(name, 0), after.get(name, 0)) for name in {**before, **after})
    changed = (change for change in changes if change.before_bytes != change.after_bytes)
    return tuple(sorted(changed, key=lambda change: -abs(change.after_bytes - change.before_bytes)))


def _summary(before_bytes: int, after_bytes: int, by_category: tuple[Change, ...]) -> str:
    growth = after_bytes - before_bytes
    if abs(growth) <= _SAME * before_bytes:
        return f"The peak is the same in both runs, at {size(after_bytes)}."
    share = f" ({percent(abs(growth) / before_bytes)})" if before_bytes else ""
    span = f"from {size(before_bytes)} to {size(after_bytes)}"
    summary = f"The peak {'rose' if growth > 0 else 'fell'} by {size(abs(growth))}{share}, {span}."
    most = next((change for change in by_category if (change.after_bytes > change.before_bytes) == (growth > 0)), None)
    if most is None or most.name == Category.UNATTRIBUTED:
        return summary
    name = CATEGORY_NAMES[Category(most.name)]
    return f"{summary} The largest change is in {name}, from {size(most.before_bytes)} to {size(most.after_bytes)}."
