"""Resolves the two arguments of a comparison, which are two commits, or two configurations at one commit."""

from typing import NamedTuple

from rankwise.core.errors import RankwiseError
from rankwise.core.text import count, listing
from rankwise.history import git
from rankwise.history.detect.differences import HISTORY
from rankwise.history.detect.points import Commit, choose_branch
from rankwise.history.importers.record import LABELS, params_of
from rankwise.history.render.naming import short
from rankwise.history.results import Series

_MOST_ANCESTORS = 1000  # of the merge base, that are searched for results
_SHORTEST_PREFIX = 4  # of a commit's id, as in git
_MOST_NAMED = 3  # commits in an error message


class ComparisonTarget(NamedTuple):
    """The base or the head: the results at one commit, or only those of one configuration."""

    commit: str
    selector: dict[str, str]  # the labels and parameters that a series must have

    @property
    def name(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self.selector.items()) or short(self.commit)

    def selects(self, series: Series) -> bool:
        return not self.selector or self.selector.items() <= fields_of(series).items()


class BaseAndHead(NamedTuple):
    base: ComparisonTarget
    head: ComparisonTarget
    commits: list[Commit]  # the history, the base, and then the head if it is another
    warnings: list[str]

    @property
    def varied(self) -> set[str]:
        """The fields in which two configurations differ. It is empty where two commits are compared."""
        return self.base.selector.keys() | self.head.selector.keys()


def fields_of(series: Series) -> dict[str, str]:
    return params_of(series.params) | {name: getattr(series, name) for name in LABELS}


def resolve_base_and_head(commits: list[Commit], base: str, head: str, at: str | None) -> BaseAndHead:
    """`at` is the commit at which to compare two configurations."""
    known = {commit.id: commit for commit in commits}
    warnings: list[str] = []
    by_configuration = "=" in base
    if by_configuration != ("=" in head) or (at and not by_configuration):
        raise RankwiseError(
            "Compare two commits, or two configurations such as dtype=float32 and dtype=int8 at --commit."
        )
    trunk = choose_branch(commits, None)
    if by_configuration:
        commit = _find(at, known) if at else _default_commit(known, trunk)
        base_target = ComparisonTarget(commit, _selector(base))
        head_target = ComparisonTarget(commit, _selector(head))
    else:
        head_target = ComparisonTarget(_find(head, known), {})
        base_target = ComparisonTarget(_merge_base(base, head_target.commit, known, warnings), {})
    if base_target == head_target:
        raise RankwiseError(
            f"Both sides come to {base_target.name}. The base goes first, and the head must not be behind it."
        )
    needed = _with_history(commits, known[base_target.commit], known[head_target.commit], trunk)
    return BaseAndHead(base_target, head_target, needed, warnings)


def of_two_commits(commits: list[Commit], base: int, head: int) -> BaseAndHead:
    """For two positions among the commits, with no look at git."""
    needed = _with_history(commits, commits[base], commits[head], choose_branch(commits, None))
    return BaseAndHead(ComparisonTarget(commits[base].id, {}), ComparisonTarget(commits[head].id, {}), needed, [])


def _default_commit(known: dict[str, Commit], trunk: str | None) -> str:
    """The one that is checked out if it has results, or else the trunk's latest."""
    checked_out = git.resolve("HEAD") or ""
    if checked_out in known:
        return checked_out
    return [commit.id for commit in known.values() if trunk in commit.branches][-1]


def _with_history(commits: list[Commit], base: Commit, head: Commit, trunk: str | None) -> list[Commit]:
    branch = trunk if trunk in base.branches else base.branches[0]
    earlier = [commit for commit in commits[: commits.index(base)] if branch in commit.branches and commit != head]
    compared = [base] if head == base else [base, head]
    return earlier[-HISTORY:] + compared


def _selector(text: str) -> dict[str, str]:
    settings = (setting.partition("=") for setting in text.split(","))
    return {name.strip(): value.strip() for name, _, value in settings}


def _find(name: str, known: dict[str, Commit]) -> str:
    """The commit with results that a name means: its id, what git makes of it, the start of its id, or its branch."""
    if name in known:
        return name
    resolved = git.resolve(name)
    if resolved in known:
        return str(resolved)
    by_prefix = [commit for commit in known if len(name) >= _SHORTEST_PREFIX and commit.startswith(name)]
    if len(by_prefix) > 1:
        raise RankwiseError(f"{name} could be {listing(by_prefix, _MOST_NAMED)}. Give more of it.")
    if by_prefix:
        return by_prefix[0]
    if not resolved:
        on_branch = [commit.id for commit in known.values() if name.removeprefix("origin/") in commit.branches]
        if on_branch:
            return on_branch[-1]
    latest = listing([short(commit) for commit in reversed(list(known)[-_MOST_NAMED:])])
    which = f"{name} ({short(resolved)})" if resolved and not resolved.startswith(name) else name
    raise RankwiseError(f"There are no results for {which}. Add them first. The latest are for {latest}.")


def _merge_base(base: str, head: str, known: dict[str, Commit], warnings: list[str]) -> str:
    """The merge base, or its nearest ancestor with results. It adds to `warnings` where it had to settle for less."""
    tip = git.resolve(base)
    fork = git.merge_base(tip, head) if tip and git.resolve(head) else None
    if not fork:
        found = _find(base, known)
        if not found.startswith(base):
            warnings.append(
                f"git cannot tell the merge base here, so the base is the latest of {base}. Fetch the whole history."
            )
        return found
    for back, commit in enumerate(git.ancestors(fork, _MOST_ANCESTORS)):
        if commit in known:
            if back:
                warnings.append(
                    f"The merge base {short(fork)} has no results, so the base is {count(back, 'commit')} before it. "
                    "A change may come from those."
                )
            return commit
    raise RankwiseError(
        f"There are no results for the merge base {short(fork)} or any commit before it. Add them first."
    )
