"""`rankwise.memory`"""

import math
import os
import re
from collections.abc import Iterable

from rankwise.allocations.comparison import compare
from rankwise.allocations.files import read_run
from rankwise.allocations.fixes import Question
from rankwise.allocations.job import chosen, diagnose
from rankwise.allocations.peak import Chart
from rankwise.allocations.replay import Plan
from rankwise.allocations.results import MemoryData
from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic
from rankwise.core.text import listing, size
from rankwise.core.urls import without_secrets
from rankwise.inputs.discover import Paths, listed

_SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d{1,9})?)\s*(?:([kmgt])(i)?)?b?\s*", re.IGNORECASE | re.ASCII)
_LEAST_CAPACITY_BYTES = 1e6


class Memory(MemoryData):
    """What `rankwise.memory` returns: the verdict, each rank's peak, the findings and what fixes would save."""

    _charts: dict[int, Chart]  # by rank
    _inputs: list[tuple[str, str]]

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as one page that needs no network."""
        from rankwise.allocations.page import memory_page

        with atomic(path) as file:
            file.write(memory_page(self, self._charts, self._inputs))

    def __repr__(self) -> str:
        return f"<rankwise.Memory: {self.verdict}>"

    def _repr_html_(self) -> str:
        from rankwise.allocations.report import render
        from rankwise.report.html.notebook import fragment

        return fragment(render(self, verbose=False))


def memory(
    path: Paths,
    *,
    against: Paths | None = None,
    capacity: int | str | None = None,
    micro_batch: int | None = None,
    checkpoint: str | Iterable[str] = (),
    batch_scale: float = 1.0,
    accumulate: bool = False,
    shard_optimizer: int = 1,
    linear_cross_entropy: bool = False,
    workers: int | None = None,
) -> Memory:
    """Say what holds a job's memory, why it ran out, and what a fix would save.

    `path` holds allocator snapshots, traces that were recorded with memory, or the records of `watch`. `against` is an
    earlier run to compare it with. `capacity` is a device's size, in bytes or as `"80GiB"`, and `micro_batch` the size
    of the recorded one. The next five options are changes, which are replayed together as the first of `fixes`.
    Raises `RankwiseError` if nothing is usable.
    """
    for name, value in (("micro_batch", micro_batch), ("shard_optimizer", shard_optimizer), ("workers", workers)):
        if value is not None and not (isinstance(value, int) and 1 <= value < 2**31):
            raise RankwiseError(f"--{name.replace('_', '-')} must be a whole number from 1, not {value!r}.")
    if not (isinstance(batch_scale, int | float) and math.isfinite(batch_scale) and 0 < batch_scale <= 1e6):
        raise RankwiseError(f"--batch-scale must be a factor above 0, such as 0.5, not {batch_scale!r}.")
    modules = (checkpoint,) if isinstance(checkpoint, str) else tuple(checkpoint)
    plan = Plan(modules, float(batch_scale), accumulate, shard_optimizer, linear_cross_entropy)
    question = Question(plan, None if capacity is None else _bytes(capacity), micro_batch)

    names = listed(path)
    run, comparison, inputs = read_run(names, question, workers), None, [("From", _label(names))]
    summaries = chosen(run)
    highest = max(summary.row.peak_bytes for summary in summaries)
    if against is not None:
        earlier = read_run(listed(against), Question(), workers)
        before = chosen(earlier)
        comparison = compare([summary.row for summary in before], [summary.row for summary in summaries])
        warnings = dict.fromkeys([*earlier.warnings, *(warning for each in before for warning in each.warnings)])
        run.warnings += [f"In the earlier run: {warning}" for warning in warnings]
        if earlier.by_rank.keys() != run.by_rank.keys():
            run.warnings.append("The two runs do not have the same ranks.")
        inputs.append(("Against", _label(listed(against))))
    if question.capacity_bytes and question.capacity_bytes < highest:
        run.warnings.append(f"The capacity of {size(question.capacity_bytes)} is less than the recorded peak.")
    result = Memory(**vars(diagnose(run, question, comparison)))
    object.__setattr__(
        result, "_charts", {each.row.rank: each.chart for each in summaries if each.chart}
    )  # it is frozen
    object.__setattr__(result, "_inputs", inputs)
    return result


def _label(names: list[str]) -> str:
    return listing([*map(without_secrets, names)], 3)


def _bytes(capacity: int | str) -> int:
    found = _SIZE.fullmatch(str(capacity))
    power = " kmgt".index((found[2] or " ").lower()) if found else 0
    if not found or (number := float(found[1]) * (1024 if found[3] else 1000) ** power) < _LEAST_CAPACITY_BYTES:
        raise RankwiseError(f"--capacity takes a device's size with its unit, such as 80GiB or 24GB, not {capacity!r}.")
    return int(number)
