"""Puts results back into their series where a file left out a setting because a run failed.

TorchInductor gives a failed run no batch size. So a file with sizes 8 and 64 has two series, and one in which 64
failed has a failure of no size, and a result of a single size that is therefore no parameter. Only the history tells
that the failure is size 64's, and that the result goes on the series of size 8.
"""

import json
from collections import defaultdict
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


def fuller_series(series: list[Series]) -> dict[str, list[Series]]:
    """By a series' id: those of the same metric and model that have its parameters and more."""
    families: dict[tuple[str, ...], dict[frozenset[str], list[Series]]] = defaultdict(lambda: defaultdict(list))
    for own in series:
        family = (*(getattr(own, label) for label in LABELS), without_unit(own.metric))
        families[family][frozenset(params_of(own.params))].append(own)
    found: dict[str, list[Series]] = defaultdict(list)
    for by_names in families.values():
        for names, others in ((names, others) for names in by_names for others in by_names if names < others):
            by_params = {frozenset(params_of(own.params).items()): own.id for own in by_names[names]}
            for fuller in by_names[others]:
                shared = frozenset(pair for pair in params_of(fuller.params).items() if pair[0] in names)
                if shared in by_params:
                    found[by_params[shared]].append(fuller)
    return found


def moves(bare: str, fuller: list[Series], entries: list[FiledResults]) -> list[tuple[FiledResults, Series]]:
    """Where the entries of the series `bare` belong. `entries` are its own and those of the `fuller` series."""
    by_commit: dict[int, list[FiledResults]] = defaultdict(list)
    for entry in entries:
        by_commit[entry.commit_number].append(entry)
    by_params = {own.params: own for own in fuller}
    found, ran_before = [], set[str]()
    for _, here in sorted(by_commit.items()):
        ran = {entry.series for entry in here if entry.series != bare}
        own_entries = [entry for entry in here if entry.series == bare]
        for entry in (entry for entry in own_entries if entry.status != FAILED):
            target = by_params.get(f"batch_size={json.loads(entry.machine).get('batch_size')}")
            ran.add(target.id if target else bare)
            if target:
                found.append((entry, target))
        # If it ran as a series of its own last time, the failure is its own.
        absent = [own for own in fuller if own.id in ran_before - ran] if bare not in ran_before else []
        for entry in (entry for entry in own_entries if entry.status == FAILED):
            found += [(entry, target) for target in absent]
            ran |= {target.id for target in absent} or {bare}
        ran_before = ran
    return found
