"""Judges every series of a branch, and keeps what has been accepted."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from rankwise.core.arrays import median
from rankwise.core.confidence import Confidence
from rankwise.core.text import capitalised, count, listing
from rankwise.history.detect.changes import SHORTEST
from rankwise.history.detect.events import Judge, Story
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
Acceptances = dict[tuple[str, str], dict[str, str]]  # reasons by commit, by series and kind


def acceptances(store: Store) -> Acceptances:
    found: Acceptances = defaultdict(dict)
    for note in store.notes("accepted").values():
        for each in note["events"]:
            found[each["series"], each["kind"]][each["commit"]] = note["reason"]
    return found


def store_acceptance(store: Store, events: list[Event], reason: str) -> None:
    own = [{"series": each.series.id, "kind": each.kind, "commit": each.commit} for each in events]
    store.note("accepted", digest(own, 24), {"events": own, "reason": reason, "time": datetime.now(UTC).isoformat()})


def tell(points: Points, branch: str | None, policy: Policy) -> list[Story]:
    """The story of each series that has points on the branch."""
    on_branch = np.array([branch in each.branches for each in points.commits])[points.commit]
    own = [points.starts[index] + np.flatnonzero(on_branch[points.of(index)]) for index in range(len(points.series))]
    # A failure that was followed by a pass within two commits, or beside one, is a flake and not a breakage.
    flakes = 0
    for at in (each for each in own if points.failed[each].any()):
        passed, failed = points.passed[at] > 0, points.failed[at] > 0
        recovers = passed | np.append(passed[1:], False) | np.append(passed[2:], [False, False])[: len(at)]
        flakes += int((failed & recovers).sum())
    stories = [Story(points, policy, index, at) for index, at in enumerate(own) if len(at)]
    strays = np.array([each.stray_rate for each in stories if each.stray_rate])
    judge = Judge(sum(len(each) > 1 for each in own), flakes / max(int(on_branch.sum()), 1), strays)
    for story in stories:
        story.find_events(judge)
    _report_failed_models(points, stories)
    return stories


def _report_failed_models(points: Points, stories: list[Story]) -> None:
    """ExecuTorch reports a failure as a metric of its own, which has no passes to set it against."""
    passes: dict[tuple[str, ...], int] = {}
    models = [(each.series.suite, each.series.model, each.series.backend, each.series.device) for each in stories]
    for model, story in zip(models, stories, strict=True):
        for point in story.at[points.passed[story.at] > 0][-1:]:
            passes[model] = max(passes.get(model, point), point, key=lambda each: points.commit[each])
    for model, story in zip(models, stories, strict=True):
        if story.series.metric == "FAILURE_REPORT" and model in passes:
            since = story.at[points.commit[story.at] > points.commit[passes[model]]]
            if len(since):
                confidence = Confidence.MEDIUM if len(since) > (len(since) < len(story.at)) * 2 else Confidence.LOW
                note = points.texts.get((story.index, points.commit[since[-1]]), "")
                story.open.append(story.event(EventKind.FAILURE, since[0], passes[model], confidence, note=note))


def check(
    points: Points, stories: list[Story], branch: str | None, accepted: Acceptances, warnings: list[str]
) -> Check:
    lists: dict[str, Any] = {name: [] for name in (*_LISTS.values(), "suspects", "fixed", "accepted")}
    commits = [each.id for each in points.commits if branch in each.branches]
    places = {each: at for at, each in enumerate(commits)}
    along = np.cumsum([branch in each.branches for each in points.commits]) - 1
    endings = dict(_endings(points, stories, along))
    for story in stories:
        lists["fixed"] += story.fixed
        for event in (*story.open, *filter(None, [endings.get(story.series.id)])):
            reason = _reason_accepted(event, accepted, places, along[points.commit[story.at]])
            doubted = event.confidence is Confidence.LOW and _LISTS[event.kind] == "regressions"
            name = "accepted" if reason is not None else "suspects" if doubted else _LISTS[event.kind]
            lists[name].append(replace(event, note=reason) if reason else event)
    for name, events in lists.items():
        lists[name] = tuple(sorted(events, key=lambda each: (-places[each.commit], -abs(each.change_share or np.inf))))
    too_short = sum(0 < len(story.values) < 2 * SHORTEST for story in stories)
    unsure = sorted({each.series.metric for each in lists["other_changes"]})
    if unsure:
        warnings.append(
            f"It is not known which way is better for {listing(unsure)}. Say so with --better METRIC=lower."
        )
    warnings += _restless_parameters(stories)
    verdict = _verdict(lists, len(stories), too_short, commits, branch)
    return Check(SCHEMA, verdict, branch, commits[-1], len(stories), too_short, **lists, warnings=tuple(warnings))


def _restless_parameters(stories: list[Story]) -> list[str]:
    """One that is new in each run keeps its series too short to judge for ever."""
    values: dict[tuple[str, ...], set[str]] = defaultdict(set)
    commits: dict[tuple[str, ...], set[int]] = defaultdict(set)
    for story in (story for story in stories if len(story.at) == 1):
        for name, value in params_of(story.series.params).items():
            values[key := (name, story.series.suite, story.series.model)].add(value)
            commits[key].add(story.latest_commit)
    names = sorted({key[0] for key in values if min(len(values[key]), len(commits[key])) >= 2 * SHORTEST})
    return [
        f"The parameter {name} is new at each commit, so its results are never compared. Leave it out of the files."
        for name in names
    ]


def _reason_accepted(event: Event, accepted: Acceptances, places: dict[str, int], own: np.ndarray) -> str | None:
    """More results can move a change by a point or two, and no other change can be that near."""
    slack = SHORTEST - 1 if event.kind not in (EventKind.FAILURE, EventKind.STOPPED) else 0
    for commit, reason in accepted.get((event.series.id, event.kind), {}).items():
        if commit in places and abs(np.diff(np.searchsorted(own, [places[commit], places[event.commit]]))[0]) <= slack:
            return reason
    return None


def _endings(points: Points, stories: list[Story], along: np.ndarray) -> Iterator[tuple[str, Event]]:
    """A series has stopped when it misses more commits than is its habit. It may go on under another `arch`."""
    kin: dict[tuple[str, ...], list[Story]] = defaultdict(list)
    for story in stories:
        kin[tuple(getattr(story.series, name) for name in KEY if name != "arch")].append(story)
    for family in kin.values():
        for story in family:
            own = along[points.commit[story.at]]
            missed, habit = int(along[-1] - own[-1]), int(np.diff(own[-20:]).max(initial=1))
            if len(own) < 2 or missed <= 2 * habit:
                continue
            heirs = [each for each in family if along[points.commit[each.at[0]]] >= own[-1] and each is not story]
            if heirs:
                heir = min(heirs, key=lambda each: points.commit[each.at[0]])
                sizes: dict[str, Any] = {}
                if story.levels and heir.levels and story.series.unit == heir.series.unit:
                    sizes = {"before": story.levels[-1][1], "after": median(heir.values[:10])}
                note = f"{story.series.arch or 'unknown'} -> {heir.series.arch or 'unknown'}"
                span = (heir.at[0], story.at[-1], Confidence.HIGH)
                yield (
                    story.series.id,
                    story.event(EventKind.MACHINE, *span, note=note, results_since=len(heir.at), **sizes),
                )
            else:
                confidence = Confidence.HIGH if len(own) >= 5 and missed >= 5 * habit else Confidence.MEDIUM
                note = f"no result in {count(missed, 'commit')}"
                yield (
                    story.series.id,
                    story.event(EventKind.STOPPED, story.at[-1], None, confidence, note=note, results_since=0),
                )


def _verdict(lists: dict[str, Any], series: int, too_short: int, commits: list[str], branch: str | None) -> str:
    scope = f"{series:,} series{f' on {branch}' * bool(branch)}, up to {short(commits[-1])}"
    if found := lists["regressions"]:
        sentences = [f"{count(len(found), 'open regression')} in {scope}."]
    elif too_short == series:
        sentences = [f"Too little history to tell: a series needs results at {2 * SHORTEST} commits."]
    else:
        sentences = [f"No open regression in {scope}."]
    others = [
        count(len(lists[name]), noun)
        for name, noun in (
            ("suspects", "suspect"),
            ("improvements", "improvement"),
            ("machine_changes", "machine change"),
        )
        if lists[name]
    ]
    others += [f"{len(lists['stopped']):,} series that stopped"] * bool(lists["stopped"])
    sentences += [f"{capitalised(listing(others))}."] * bool(others)
    sentences += [f"{too_short:,} series {'is' if too_short == 1 else 'are'} too short to judge."] * (
        0 < too_short < series
    )
    return " ".join(sentences)
