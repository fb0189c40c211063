"""What the two arguments of a comparison mean: two commits, or two configurations at one."""

from typing import NamedTuple

from rankwise.core.errors import RankwiseError
from rankwise.core.text import count, listing
from rankwise.history import git
from rankwise.history.detect.differences import HISTORY
from rankwise.history.detect.points import Commit, choose_branch
from rankwise.history.importers.record import LABELS, params_of
from rankwise.history.render.naming import short
from rankwise.history.results import Series

_FURTHEST = 1000


class Side(NamedTuple):
    commit: str
    selector: dict[str, str]

    @property
    def name(self) -> str:
        return ",".join(map("=".join, self.selector.items())) or short(self.commit)

    def takes(self, series: Series) -> bool:
        return not self.selector or self.selector.items() <= fields_of(series).items()


class Sides(NamedTuple):
    base: Side
    head: Side
    commits: list[Commit]  # the history, the base, and then the head if it is another
    warnings: list[str]


def fields_of(series: Series) -> dict[str, str]:
    return params_of(series.params) | {name: getattr(series, name) for name in LABELS}


def choose_sides(commits: list[Commit], base: str, head: str, at: str | None) -> Sides:
    known = {each.id: each for each in commits}
    warnings: list[str] = []
    if ("=" in base) != ("=" in head) or (at and "=" not in base):
        raise RankwiseError(
            "Compare two commits, or two configurations such as dtype=float32 and dtype=int8 at --commit."
        )
    trunk = choose_branch(commits, None)
    if "=" in base:
        latest = [each.id for each in commits if trunk in each.branches][-1]
        commit = _find(at, known) if at else here if (here := git.resolve("HEAD") or "") in known else latest
        sides = [Side(commit, _selector(each)) for each in (base, head)]
    else:
        head_commit = _find(head, known)
        sides = [Side(_merge_base(base, head_commit, known, warnings), {}), Side(head_commit, {})]
    if sides[0] == sides[1]:
        raise RankwiseError(
            f"Both sides come to {sides[0].name}. The base goes first, and the head must not be behind it."
        )
    first, last = known[sides[0].commit], known[sides[1].commit]
    branch = trunk if trunk in first.branches else first.branches[0]
    earlier = [each for each in commits[: commits.index(first)] if branch in each.branches and each != last]
    return Sides(sides[0], sides[1], [*earlier[-HISTORY:], first, *[last] * (last != first)], warnings)


def _selector(text: str) -> dict[str, str]:
    return {name.strip(): value.strip() for name, _, value in (each.partition("=") for each in text.split(","))}


def _find(name: str, known: dict[str, Commit]) -> str:
    if name in known:
        return name
    if (resolved := git.resolve(name)) in known:
        return str(resolved)
    found = [each for each in known if len(name) >= 4 and each.startswith(name)]
    if len(found) > 1:
        raise RankwiseError(f"{name} could be {listing(found, 3)}. Give more of it.")
    if not resolved:
        found = found or [each.id for each in known.values() if name.removeprefix("origin/") in each.branches][-1:]
    if not found:
        latest = listing([short(each) for each in list(known)[:-4:-1]])
        which = f"{name} ({short(resolved)})" if resolved and not resolved.startswith(name) else name
        raise RankwiseError(f"There are no results for {which}. Add them first. The latest are for {latest}.")
    return found[0]


def _merge_base(base: str, head: str, known: dict[str, Commit], warnings: list[str]) -> str:
    tip = git.resolve(base)
    fork = tip and git.resolve(head) and git.merge_base(tip, head)
    if not fork:
        found = _find(base, known)
        if not found.startswith(base):
            warnings.append(
                f"git cannot tell the merge base here, so the base is the latest of {base}. Fetch the whole history."
            )
        return found
    for back, commit in enumerate(git.ancestors(fork, _FURTHEST)):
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
