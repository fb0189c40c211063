"""What `history compare` says of pairs of commits, for the page that compares them. The page judges nothing itself."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from rankwise.history.detect.base_and_head import of_two_commits
from rankwise.history.detect.comparing import ReadingsAt, base_by_suite, judge_sides, load_readings
from rankwise.history.detect.points import Points, load_points
from rankwise.history.detect.policy import Policy
from rankwise.history.results import Check, EventKind
from rankwise.history.storage.database import Connection, reading
from rankwise.history.storage.store import Store

Pair = tuple[int, int]  # the base and the head, as positions among the commits

# A static site has no server to judge for it. This many series, over all its pairs, take about ten seconds.
_MOST_JUDGED, _MOST_PAIRS = 100_000, 2000
_WORDS = {
    EventKind.REGRESSION: "worse",
    EventKind.IMPROVEMENT: "better",
    EventKind.MACHINE: "moved with the machine",
    EventKind.CHANGE: "changed",
}


def verdicts(store: Store, private: bool, points: Points, policy: Policy, pairs: list[Pair]) -> dict[Pair, Any]:
    def judge_all(connection: Connection) -> dict[Pair, Any]:
        commits = [points.commits[at] for at in sorted({*_with_earlier_bases(points, pairs)})]
        loaded = load_points(connection, commits)
        readings = load_readings(connection, loaded, range(len(commits)))
        return {pair: _verdict(points, readings, policy, pair) for pair in pairs}

    return reading(store, private, judge_all) if pairs else {}


def _with_earlier_bases(points: Points, pairs: list[Pair]) -> Iterator[int]:
    """A suite that did not run at the base is compared from its run before that."""
    place = {commit.id: at for at, commit in enumerate(points.commits)}
    for base, head in pairs:
        chosen = points.at_commits(of_two_commits(points.commits, base, head).commits)
        bases = base_by_suite(chosen, len(chosen.commits) - 2, len(chosen.commits) - 1).values()
        yield from (head, base, *(place[chosen.commits[at].id] for at in bases))


def _verdict(points: Points, readings: ReadingsAt, policy: Policy, pair: Pair) -> dict[str, Any]:
    targets = of_two_commits(points.commits, *pair)
    chosen = points.at_commits(targets.commits)
    if not all((chosen.commit == len(chosen.commits) - back).any() for back in (1, 2)):  # all of it was skipped
        return {"bases": [], "differences": [], "failures": []}
    sides = judge_sides(chosen, targets, policy, lambda _: readings)
    return {
        "bases": [(suite, chosen.commits[at].id) for suite, at in sides.base_by_suite.items()],
        "differences": [
            (found.series.id, _WORDS[kind], found.confidence, found.note)
            for kind, differences in sides.differences.items()
            for found in differences
        ],
        "failures": [
            (chosen.series[next(iter(sides.new[key].points.values())).series].id, kind, sides.new[key].text)
            for key, kind in sides.failures.items()
        ],
    }


def pairs_for_a_site(points: Points, branch: str | None, check: Check, compared: range) -> list[Pair]:
    """As many as can be judged in good time, of the `compared` commits, with those first that users look at most."""
    place = {commit.id: at for at, commit in enumerate(points.commits)}
    trunk = [at for at in compared if branch in points.commits[at].branches]

    def by_interest() -> Iterator[Pair]:
        yield from pairwise(trunk[-2:])
        for event in (*check.regressions, *check.suspects, *check.improvements, *check.fixed):
            if event.last_commit_before:
                yield place[event.last_commit_before], place[event.commit]
        for head in reversed([at for at in compared if at not in trunk]):
            yield from ((base, head) for base in [at for at in trunk if at < head][-1:])
        yield from reversed(list(pairwise(trunk)))
        yield from ((base, trunk[-1]) for base in reversed(trunk[:-1]))
        for distance in range(1, len(compared)):
            yield from ((head - distance, head) for head in reversed(compared[distance:]))

    most = min(max(_MOST_JUDGED // max(len(points.series), 1), 1), _MOST_PAIRS)
    pairs: dict[Pair, None] = {}
    for base, head in by_interest():
        if len(pairs) == most:
            break
        if base in compared and head in compared:
            pairs[base, head] = None
    return list(pairs)
