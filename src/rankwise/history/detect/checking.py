"""Judges every series of a branch, and keeps what has been accepted.

`events` finds what happened within each series. This module adds what takes several series to see, such as one that
stopped or went on under another `arch`, and sorts all the events into the lists of a `Check`.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np

from rankwise.core.arrays import Ints, Mask, median
from rankwise.core.confidence import Confidence
from rankwise.core.text import capitalised, count, listing
from rankwise.history.detect.changes import SHORTEST
from rankwise.history.detect.events import FalseAlarmModel, SeriesHistory
from rankwise.history.detect.points import Points
from rankwise.history.detect.policy import Policy
from rankwise.history.importers.record import params_of
from rankwise.history.render.naming import short
from rankwise.history.results import SCHEMA, Check, Event, EventKind
from rankwise.history.storage.rows import KEY, digest
from rankwise.history.storage.store import Store

_LISTS = {
    EventKind.REGRESSION: "regressions",
    EventKind.FAILURE: "regressions",
    EventKind.IMPROVEMENT: "improvements",
    EventKind.STOPPED: "stopped",
    EventKind.MACHINE: "machine_changes",
    EventKind.CHANGE: "other_changes",
}
_RECENT_POINTS = 20  # whose gaps tell how often a series usually runs
STOPPED_AFTER_GAPS = 2  # it has stopped once it misses over this many times its longest recent gap
_SURELY_STOPPED_GAPS, _SURELY_STOPPED_POINTS = 5, 5  # and surely so after this many, if it had this many points
_SUCCESSOR_POINTS = 10  # the first ones, which give the level on a new `arch`
_FAILURE_METRIC = "FAILURE_REPORT"  # ExecuTorch's

Acceptances = dict[tuple[str, str], dict[str, str]]  # reasons by commit, by series and kind


def acceptances(store: Store) -> Acceptances:
    found: Acceptances = defaultdict(dict)
    for note in store.notes("accepted").values():
        for event in note["events"]:
            found[event["series"], event["kind"]][event["commit"]] = note["reason"]
    return found


def store_acceptance(store: Store, events: list[Event], reason: str) -> None:
    entries = [{"series": event.series.id, "kind": event.kind, "commit": event.commit} for event in events]
    note = {"events": entries, "reason": reason, "time": datetime.now(UTC).isoformat()}
    store.note("accepted", digest(entries, 24), note)


def series_histories(points: Points, branch: str | None, policy: Policy) -> list[SeriesHistory]:
    """The history, with its events, of each series that has points on the branch."""
    on_branch = _commits_on(points, branch)[points.commit]
    histories = []
    for index in range(len(points.series)):
        at = points.starts[index] + np.flatnonzero(on_branch[points.of(index)])
        if len(at):
            histories.append(SeriesHistory(points, policy, index, at))
    false_alarms = FalseAlarmModel(
        tested=sum(len(history.at) > 1 for history in histories),
        flakiness=sum(_flakes(points, history.at) for history in histories) / max(int(on_branch.sum()), 1),
        outlier_rates=np.array([history.outlier_rate for history in histories if history.outlier_rate]),
    )
    for history in histories:
        history.find_events(false_alarms)
    _report_failed_models(points, histories)
    return histories


def _commits_on(points: Points, branch: str | None) -> Mask:
    return np.array([branch in commit.branches for commit in points.commits])


def _flakes(points: Points, at: Ints) -> int:
    """A failure that was followed by a pass within two commits, or beside one, is a flake and not a breakage."""
    failed = points.failed[at] > 0
    if not failed.any():
        return 0
    passed = np.append(points.passed[at] > 0, [False, False])
    passes_soon = passed[:-2] | passed[1:-1] | passed[2:]
    return int((failed & passes_soon).sum())


def _report_failed_models(points: Points, histories: list[SeriesHistory]) -> None:
    """ExecuTorch reports a failure as a metric of its own, which has no passes to set it against.

    So it is set against the latest pass in any series of the same model.
    """

    def model_of(history: SeriesHistory) -> tuple[str, ...]:
        return history.series.suite, history.series.model, history.series.backend, history.series.device

    latest_pass: dict[tuple[str, ...], int] = {}
    for history in histories:
        passes, model = history.at[points.passed[history.at] > 0], model_of(history)
        if len(passes) and (model not in latest_pass or points.commit[passes[-1]] > points.commit[latest_pass[model]]):
            latest_pass[model] = passes[-1]
    for history in histories:
        last_pass = latest_pass.get(model_of(history))
        if history.series.metric != _FAILURE_METRIC or last_pass is None:
            continue
        failures = history.at[history.commits > points.commit[last_pass]]
        if not len(failures):
            continue
        recovered_before = len(failures) < len(history.at)
        may_be_a_flake = recovered_before and len(failures) < SHORTEST
        history.open.append(
            history.event(
                EventKind.FAILURE,
                point=failures[0],
                point_before=last_pass,
                confidence=Confidence.LOW if may_be_a_flake else Confidence.MEDIUM,
                note=points.texts.get((history.index, points.commit[failures[-1]]), ""),
            )
        )


def check(
    points: Points, histories: list[SeriesHistory], branch: str | None, accepted: Acceptances, warnings: list[str]
) -> Check:
    commits = [commit.id for commit in points.commits if branch in commit.branches]
    # A commit's place is its number along the branch. These give it by id, and by position in `points.commits`.
    place_by_id = {commit: place for place, commit in enumerate(commits)}
    places = np.cumsum(_commits_on(points, branch)) - 1
    endings = {event.series.id: event for event in _endings(histories, places)}

    lists: dict[str, list[Event]] = {name: [] for name in (*_LISTS.values(), "suspects", "fixed", "accepted")}
    for history in histories:
        lists["fixed"] += history.fixed
        events = list(history.open)
        if history.series.id in endings:
            events.append(endings[history.series.id])
        for event in events:
            reason = _reason_accepted(event, accepted, place_by_id, places[history.commits])
            if reason is None:
                lists[_list_for(event)].append(event)
            else:
                lists["accepted"].append(replace(event, note=reason or event.note))
    for events in lists.values():  # the latest first, and then the largest
        events.sort(key=lambda event: (-place_by_id[event.commit], -abs(event.change_share or np.inf)))

    too_short = sum(0 < len(history.values) < 2 * SHORTEST for history in histories)
    if undirected := sorted({event.series.metric for event in lists["other_changes"]}):
        warnings.append(
            f"It is not known which way is better for {listing(undirected)}. Say so with --better METRIC=lower."
        )
    warnings += _ever_changing_parameters(histories)
    return Check(
        schema=SCHEMA,
        verdict=_verdict(lists, series=len(histories), too_short=too_short, commit=commits[-1], branch=branch),
        branch=branch,
        commit=commits[-1],
        series=len(histories),
        too_short=too_short,
        warnings=tuple(warnings),
        **{name: tuple(events) for name, events in lists.items()},
    )


def _list_for(event: Event) -> str:
    """The field of `Check` for an event that has not been accepted."""
    name = _LISTS[event.kind]
    return "suspects" if name == "regressions" and event.confidence is Confidence.LOW else name


def _ever_changing_parameters(histories: list[SeriesHistory]) -> list[str]:
    """Warnings. A parameter that is new in each run keeps its series too short to judge for ever."""
    values: dict[tuple[str, ...], set[str]] = defaultdict(set)
    commits: dict[tuple[str, ...], set[int]] = defaultdict(set)
    for history in histories:
        if len(history.at) == 1:
            for name, value in params_of(history.series.params).items():
                key = (name, history.series.suite, history.series.model)
                values[key].add(value)
                commits[key].add(history.latest_commit)
    names = sorted({key[0] for key in values if min(len(values[key]), len(commits[key])) >= 2 * SHORTEST})
    return [
        f"The parameter {name} is new at each commit, so its results are never compared. Leave it out of the files."
        for name in names
    ]


def _reason_accepted(
    event: Event, accepted: Acceptances, place_by_id: dict[str, int], series_places: Ints
) -> str | None:
    """More results can move a change by a point or two, and no other change can be that near."""
    slack = 0 if event.kind in (EventKind.FAILURE, EventKind.STOPPED) else SHORTEST - 1
    for commit, reason in accepted.get((event.series.id, event.kind), {}).items():
        if commit in place_by_id:
            accepted_at, found_at = np.searchsorted(series_places, [place_by_id[commit], place_by_id[event.commit]])
            if abs(found_at - accepted_at) <= slack:
                return reason
    return None


def _endings(histories: list[SeriesHistory], places: Ints) -> Iterator[Event]:
    """A series has stopped when it misses more commits than usual. It may go on under another `arch`."""
    apart_from_arch: dict[tuple[str, ...], list[SeriesHistory]] = defaultdict(list)
    for history in histories:
        apart_from_arch[tuple(getattr(history.series, name) for name in KEY if name != "arch")].append(history)
    for family in apart_from_arch.values():
        for history in family:
            series_places = places[history.commits]
            missed = int(places[-1] - series_places[-1])
            longest_gap = int(np.diff(series_places[-_RECENT_POINTS:]).max(initial=1))
            if len(series_places) < 2 or missed <= STOPPED_AFTER_GAPS * longest_gap:
                continue
            successors = [
                other for other in family if other is not history and places[other.first_commit] >= series_places[-1]
            ]
            if successors:
                yield _change_of_arch(history, min(successors, key=lambda successor: successor.first_commit))
                continue
            is_sure = len(series_places) >= _SURELY_STOPPED_POINTS and missed >= _SURELY_STOPPED_GAPS * longest_gap
            yield history.event(
                EventKind.STOPPED,
                point=history.at[-1],
                point_before=None,
                confidence=Confidence.HIGH if is_sure else Confidence.MEDIUM,
                note=f"no result in {count(missed, 'commit')}",
                results_since=0,
            )


def _change_of_arch(history: SeriesHistory, successor: SeriesHistory) -> Event:
    before = after = None
    if history.levels and successor.levels and history.series.unit == successor.series.unit:
        before, after = history.levels[-1][1], median(successor.values[:_SUCCESSOR_POINTS])
    return history.event(
        EventKind.MACHINE,
        point=successor.at[0],
        point_before=history.at[-1],
        confidence=Confidence.HIGH,
        before=before,
        after=after,
        note=f"{history.series.arch or 'unknown'} -> {successor.series.arch or 'unknown'}",
        results_since=len(successor.at),
    )


def _verdict(lists: dict[str, list[Event]], *, series: int, too_short: int, commit: str, branch: str | None) -> str:
    on_branch = f" on {branch}" if branch else ""
    scope = f"{series:,} series{on_branch}, up to {short(commit)}"
    if regressions := lists["regressions"]:
        sentences = [f"{count(len(regressions), 'open regression')} in {scope}."]
    elif too_short == series:
        sentences = [f"Too little history to tell: a series needs results at {2 * SHORTEST} commits."]
    else:
        sentences = [f"No open regression in {scope}."]
    nouns = {"suspects": "suspect", "improvements": "improvement", "machine_changes": "machine change"}
    others = [count(len(lists[name]), noun) for name, noun in nouns.items() if lists[name]]
    if lists["stopped"]:
        others.append(f"{len(lists['stopped']):,} series that stopped")
    if others:
        sentences.append(f"{capitalised(listing(others))}.")
    if 0 < too_short < series:
        sentences.append(f"{too_short:,} series {'is' if too_short == 1 else 'are'} too short to judge.")
    return " ".join(sentences)
