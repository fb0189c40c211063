"""Puts results back into their series where a file left out a setting because a run failed.

TorchInductor gives a failed run no batch size. So a file with sizes 8 and 64 has two series, and one in which 64
failed has a failure of no size, and a result of a single size that is therefore no parameter. Only the history tells
that the failure is size 64's, and that the result goes on the series of size 8.
"""

import json
from collections import defaultdict
from itertools import product
from typing import NamedTuple

from rankwise.history.importers.metrics import without_unit
from rankwise.history.importers.record import FAILED, LABELS, params_of
from rankwise.history.results import Series


class FiledResults(NamedTuple):
    """The results of one series at one commit that have this status and machine."""

    series: str
    commit_number: int
    status: str
    machine: str


def fuller_series(all_series: list[Series]) -> dict[str, list[Series]]:
    """By a series' id: those of the same metric and model that have its parameters and more."""
    # By labels and metric, and then by the names of the parameters.
    families: dict[tuple[str, ...], dict[frozenset[str], list[Series]]] = defaultdict(lambda: defaultdict(list))
    for series in all_series:
        family = (*(getattr(series, label) for label in LABELS), without_unit(series.metric))
        families[family][frozenset(params_of(series.params))].append(series)
    found: dict[str, list[Series]] = defaultdict(list)
    for by_names in families.values():
        for names, more_names in product(by_names, repeat=2):
            if not names < more_names:
                continue
            id_by_params = {frozenset(params_of(series.params).items()): series.id for series in by_names[names]}
            for fuller in by_names[more_names]:
                shared = frozenset((name, value) for name, value in params_of(fuller.params).items() if name in names)
                if shared in id_by_params:
                    found[id_by_params[shared]].append(fuller)
    return found


def moves(bare: str, fuller: list[Series], entries: list[FiledResults]) -> list[tuple[FiledResults, Series]]:
    """Where the entries of the series `bare` belong. `entries` are its own and those of the `fuller` series."""
    by_commit: dict[int, list[FiledResults]] = defaultdict(list)
    for entry in entries:
        by_commit[entry.commit_number].append(entry)
    by_params = {series.params: series for series in fuller}
    found = []
    ran_before: set[str] = set()  # the ids of the series that ran at the previous commit
    for _, at_commit in sorted(by_commit.items()):
        ran = {entry.series for entry in at_commit if entry.series != bare}
        results = [entry for entry in at_commit if entry.series == bare and entry.status != FAILED]
        failures = [entry for entry in at_commit if entry.series == bare and entry.status == FAILED]
        for entry in results:  # a batch size that is no parameter is kept with the machine's description
            target = by_params.get(f"batch_size={json.loads(entry.machine).get('batch_size')}")
            ran.add(target.id if target else bare)
            if target:
                found.append((entry, target))
        # A failure belongs to the series that have gone missing, unless it ran as a series of its own last time.
        missing = [] if bare in ran_before else [series for series in fuller if series.id in ran_before - ran]
        for entry in failures:
            found += [(entry, target) for target in missing]
            ran |= {target.id for target in missing} or {bare}
        ran_before = ran
    return found
