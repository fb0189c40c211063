"""`rankwise history check`, `accept` and `compare`"""

from typing import Annotated

import typer

from rankwise.cli.history.options import Better, Branch, Store, Thresholds, WithPrivate, needs_extra, policy
from rankwise.cli.options import Json, Verbose
from rankwise.core.errors import RankwiseError
from rankwise.core.text import count, listing

_BASE = "A branch or commit, whose merge base with HEAD is taken. Or a configuration, such as dtype=float32."


def check(
    store: Store = None,
    branch: Branch = None,
    thresholds: Thresholds = None,
    better: Better = None,
    private: WithPrivate = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Report regressions, improvements and series that stopped. Exits with 1 while a regression is open.

    Example: rankwise history check --threshold 'compilation_latency=10%'
    """
    needs_extra()
    from rankwise.core.terminal import show
    from rankwise.history import api
    from rankwise.history.render.text import render_check

    result = api.check(store, branch=branch, private=private, **policy(thresholds, better))
    show(result, None if as_json else render_check(result, verbose))
    raise typer.Exit(int(bool(result.regressions)))


def accept(
    ids: Annotated[list[str] | None, typer.Argument(metavar="ID", help="As `history check` lists them.")] = None,
    commit: Annotated[str | None, typer.Option(metavar="SHA", help="Every regression that began here.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Every open regression.")] = False,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why. The dashboard shows it.")] = "",
    store: Store = None,
    branch: Branch = None,
    thresholds: Thresholds = None,
    better: Better = None,
    private: WithPrivate = False,
    as_json: Json = False,
) -> None:
    """Close a regression that is meant, or a series that stopped on purpose.

    Example: rankwise history accept 3f9a1c07 --reason "more accurate softmax"
    """
    needs_extra()
    from rankwise.core.terminal import show_verdict
    from rankwise.history import api

    if not (ids or commit or every):
        raise RankwiseError("Say what to accept: ids from rankwise history check, --commit or --all.")
    found = api.check(store, branch=branch, private=private, **policy(thresholds, better))
    others = (*found.suspects, *found.stopped, *found.machine_changes, *found.improvements, *found.other_changes)
    known = {each.id: each for each in (*found.regressions, *others, *found.accepted)}
    if unknown := [each for each in ids or () if each not in known]:
        raise RankwiseError(
            f"Nothing open has the id {listing(unknown)}. See rankwise history check, with the same options."
        )
    chosen = {each: known[each] for each in ids or ()}
    chosen |= {each.id: each for each in found.regressions if every or (commit and each.commit.startswith(commit))}
    if commit and not chosen:
        raise RankwiseError(f"No open regression began at {commit}. See rankwise history check.")
    api.accept(chosen.values(), store, reason=reason)
    left = sum(each.id not in chosen for each in found.regressions)
    verdict = f"Accepted {count(len(chosen), 'change')}. Still open: {count(left, 'regression')}."
    show_verdict(verdict, as_json, accepted=list(chosen))


def compare(
    base: Annotated[str, typer.Argument(metavar="BASE", help=_BASE)],
    head: Annotated[str, typer.Argument(metavar="HEAD", help="A branch or commit, or another configuration.")],
    commit: Annotated[str | None, typer.Option(metavar="SHA", help="For configurations. Default: HEAD.")] = None,
    fail: Annotated[bool, typer.Option("--fail", help="Exit with 1 on a regression or a new failure.")] = False,
    store: Store = None,
    thresholds: Thresholds = None,
    better: Better = None,
    private: WithPrivate = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Judge a pull request against its merge base, as Markdown for a comment.

    Example: rankwise history compare origin/main HEAD
    """
    needs_extra()
    from rankwise.core.terminal import show, show_verbatim
    from rankwise.history import api
    from rankwise.history.render.markdown import render

    result = api.compare(base, head, store, commit=commit, private=private, **policy(thresholds, better))
    show(result, None) if as_json else show_verbatim(render(result, verbose))
    if fail and not result.series and not result.worse:
        raise RankwiseError("No series ran on both sides, so --fail can vouch for nothing. Give both the same labels.")
    raise typer.Exit(int(fail and result.worse))
