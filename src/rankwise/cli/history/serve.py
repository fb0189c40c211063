"""`rankwise history serve`, `dashboard` and `token`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rankwise.cli.history.options import Better, Branch, Store, Thresholds, WithPrivate, needs_extra, policy
from rankwise.cli.options import Json
from rankwise.core.text import count

_Runner = Annotated[str, typer.Argument(metavar="NAME", help="The runner's.")]


def serve(
    store: Store = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8642,
    max_upload_mib: Annotated[float, typer.Option(metavar="N", min=0.001, max=256, help="The largest upload.")] = 16,
    branch: Branch = None,
    thresholds: Thresholds = None,
    better: Better = None,
    private: WithPrivate = False,
    as_json: Json = False,
) -> None:
    """Serve the dashboard, and take uploads. A runner needs a token for those.

    Example: rankwise history serve --store s3://bucket/history
    """
    needs_extra("flask", "waitress")
    from rankwise.core.terminal import to_json
    from rankwise.history.dashboard import server
    from rankwise.history.detect.policy import Policy
    from rankwise.history.storage.store import Store as Opened

    def ready(address: str) -> None:
        verdict = f"The dashboard is at {address}"
        # Not through `show`: a server must outlive a client that closes its connection.
        print(to_json({"schema": 1, "verdict": verdict, "url": address}) if as_json else verdict, flush=True)

    rules = Policy(**policy(thresholds, better))
    server.serve(Opened(store), branch, rules, private, (host, port), int(max_upload_mib * 2**20), ready)


def dashboard(
    output: Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="The site's folder.")],
    store: Store = None,
    branch: Branch = None,
    thresholds: Thresholds = None,
    better: Better = None,
    private: WithPrivate = False,
    as_json: Json = False,
) -> None:
    """Write the dashboard as a static site. It also opens from a folder.

    Example: rankwise history dashboard -o site
    """
    needs_extra()
    from rankwise.core.terminal import show_verdict
    from rankwise.history.dashboard.content import Content
    from rankwise.history.dashboard.site import write_site
    from rankwise.history.detect.policy import Policy
    from rankwise.history.storage.store import Store as Opened

    rules = Policy(**policy(thresholds, better))
    page, has_results = write_site(
        lambda: Content(Opened(store), branch, rules, private, is_static=True), Path(output).expanduser()
    )
    verdict = f"Wrote {page}."
    if private:
        verdict += " It holds private results."
    elif not has_results:
        verdict += " It is empty, since every result is private."
    show_verdict(verdict, as_json, path=str(page))


def create(
    name: _Runner,
    private: Annotated[bool, typer.Option("--private", help="Mark all that it uploads as private.")] = False,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Print a new token. Only its hash is kept.

    Example: rankwise history token create gpu-box-1
    """
    needs_extra()
    from rankwise.core.terminal import show_verdict
    from rankwise.history.storage import tokens as kept
    from rankwise.history.storage.store import Store as Opened

    token = kept.create(Opened(store), name, private)
    verdict = "It is not shown again. Set it as RANKWISE_TOKEN on the runner."
    if as_json:
        show_verdict(verdict, as_json, name=name, token=token)
    else:
        print(token)
        print(verdict, file=sys.stderr)


def list_(store: Store = None, as_json: Json = False) -> None:
    """List the runners that have a token.

    Example: rankwise history token list
    """
    needs_extra()
    from rankwise.core.terminal import Text, TextTable, show
    from rankwise.history.storage import tokens as kept
    from rankwise.history.storage.store import Store as Opened

    runners = sorted(kept.runners(Opened(store)).values())
    rows = [(each.name, each.created, "private" if each.private else "public") for each in runners]
    table = TextTable(count(len(rows), "runner"), ("<name", "<created", "<uploads"), rows)
    show([each._asdict() for each in runners], None if as_json else [table if rows else Text("No runner has a token.")])


def revoke(name: _Runner, store: Store = None, as_json: Json = False) -> None:
    """Refuse a runner's token from now on. What it uploaded stays.

    Example: rankwise history token revoke gpu-box-1
    """
    needs_extra()
    from rankwise.core.terminal import show_verdict
    from rankwise.history.storage import tokens as kept
    from rankwise.history.storage.store import Store as Opened

    kept.revoke(Opened(store), name)
    show_verdict(f"Revoked the token of {name}.", as_json, name=name)
