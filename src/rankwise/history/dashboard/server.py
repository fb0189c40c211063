"""Serves the dashboard, and takes uploads."""

import io
import ipaddress
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import msgspec
from flask import Flask, Response, abort, request
from waitress.channel import HTTPChannel
from waitress.server import create_server
from waitress.task import ErrorTask
from waitress.utilities import RequestEntityTooLarge
from werkzeug.exceptions import HTTPException

from rankwise.core.compression import whole_text
from rankwise.core.errors import RankwiseError
from rankwise.core.files import reason_of
from rankwise.core.terminal import to_json
from rankwise.core.text import listing, printable
from rankwise.history.adding import described, problems_of
from rankwise.history.dashboard.content import Content, failure, no_content, notice, shell
from rankwise.history.dashboard.live import Live
from rankwise.history.detect.policy import Policy
from rankwise.history.importers.recognise import read_results
from rankwise.history.importers.record import is_private
from rankwise.history.origin import Origin, Setting
from rankwise.history.storage import tokens
from rankwise.history.storage.rows import Batch, to_batch
from rankwise.history.storage.store import Store
from rankwise.history.uploads import ROUTE

_HEADERS = {
    "Cache-Control": "no-cache",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",  # or any site could load the data as a script
}
_UNUSABLE = "The store cannot be read now, as when one of its files is damaged. The server's log says why."
_LABEL_KEYS = ("device", "arch")
_PLAIN_FIELDS = ("commit", "branch", "run", "repo")
_QUERY_KEYS = (*_PLAIN_FIELDS, *_LABEL_KEYS, "name", "private", "partial", "setting")


def _is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


def _complain(error: Exception) -> None:
    print(f"rankwise: {printable(str(error))}", file=sys.stderr, flush=True)


def _json(content: object, status: int = 200) -> Response:
    return Response(to_json(content, compact=True), status, mimetype="application/json")


def application(store: Store, live: Live, private: bool, most_bytes: int) -> Flask:
    app = Flask(__name__, static_folder=None)

    @app.before_request
    def refuse_other_names() -> None:
        # A site could point its own name at this machine, and so read what is private.
        if private and not _is_loopback(urlsplit(f"//{request.host}").hostname):
            abort(403, "With --private this server answers only as localhost.")

    @app.after_request
    def protect(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(HTTPException)
    def refusal(error: HTTPException) -> Response:
        return _json({"error": error.description}, error.code or 500)

    @app.errorhandler(RankwiseError)
    def unavailable(error: RankwiseError) -> Response:
        _complain(error)  # it names the store, which is not for visitors
        return _json({"error": _UNUSABLE}, 503)

    @app.get("/")
    @app.get("/index.html")
    def index() -> Response:
        return Response(shell(), mimetype="text/html")

    @app.get("/data/<path:name>.js")
    def data(name: str) -> Response:
        try:
            content = live.content(newest=name == "index")
            body = content.file(name) if content else no_content(name)
            if body and name == "index" and (staleness := live.staleness()):
                body += notice(staleness)
        except RankwiseError as error:  # a script that gets an error's status cannot read its body
            _complain(error)
            body = failure(name, _UNUSABLE)
        return Response(body or abort(404), mimetype="text/javascript")

    @app.get("/api/check")
    def check() -> Response:
        content = live.content(newest=True)
        return _json(content.check if content else abort(404, "There are no results."))

    @app.post(ROUTE)
    def upload() -> Response:
        return _upload(store, live, most_bytes)

    return app


def _upload(store: Store, live: Live, most_bytes: int) -> Response:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    runner = tokens.runner_of(store, token.strip()) if scheme.lower() == "bearer" else None
    if runner is None:
        abort(401, "The token is missing, unknown or revoked. Ask the store's owner for one.")
    for key, values in request.args.lists():
        if key not in _QUERY_KEYS or len(values) > 1:
            fault = (
                "is given twice" if key in _QUERY_KEYS else f"is not one of {listing(_QUERY_KEYS, len(_QUERY_KEYS))}"
            )
            abort(400, f"The query's key {key[:40]!r} {fault}. Nothing was stored.")
    name = request.args.get("name", "upload")[:200]
    try:
        setting = msgspec.json.decode(request.args.get("setting", "{}"), type=Setting)
    except msgspec.DecodeError as error:
        abort(400, f"The setting is not valid: {error}.")
    plain: dict[str, Any] = {key: request.args[key] for key in _PLAIN_FIELDS if key in request.args}
    setting.given = Origin(**(msgspec.structs.asdict(setting.given) | plain))
    setting.labels |= {key: request.args[key] for key in _LABEL_KEYS if key in request.args}
    setting.private |= runner.private or is_private(request.args.get("private", "false") or "true")
    try:
        text = whole_text(lambda: io.BytesIO(request.get_data()), name, most_bytes)
    except RankwiseError as error:
        abort(413 if "limit" in str(error) else 422, str(error))
    try:
        reading = read_results(text, name)
    except RankwiseError as error:
        abort(422, str(error))
    batch = to_batch(reading, setting, name, runner.name)
    problems = problems_of(batch, name)
    if not len(batch.table) or (problems and request.args.get("partial", "").lower() != "true"):
        return _json({"error": f"{problems[0].message} Nothing was stored.", "problems": problems[:100]}, 422)
    _refuse_if_never_shown(batch, live)
    added = described(batch, name, reading.format, store.add(batch))
    return _json(added, 201 if added.new else 200)


def _refuse_if_never_shown(batch: Batch, live: Live) -> None:
    """Guessing the branch could put a pull request's results on the trunk."""
    origins = batch.table.group_by(["commit", "branch"]).aggregate([]).to_pylist()
    without_branch = [origin["commit"] for origin in origins if not origin["branch"]]
    if without_branch and (content := live.content(newest=True)):
        for shown in filter(None, map(content.hides, without_branch)):
            abort(
                422,
                f"The results have no branch, and the dashboard shows the branch {shown}. Name theirs with branch= in "
                "the query, or with --branch. Nothing was stored.",
            )


def _refuse_in_json(listeners: dict[int, Any], most_bytes: int) -> None:
    """Waitress itself refuses a body that is too large, before it reads it, and would do so in plain text."""

    class TooLarge(RequestEntityTooLarge):
        def to_response(self, ident: str | None = None) -> Any:
            error = f"The upload is over this server's limit of {most_bytes / 2**20:.4g} MiB. Split it into several."
            return (
                f"{self.code} {self.reason}",
                [("Content-Type", "application/json")],
                to_json({"error": error}).encode(),
            )

    class Refusal(ErrorTask):
        def execute(self) -> None:
            refused: Any = self.request
            if isinstance(refused.error, RequestEntityTooLarge):
                refused.error = TooLarge("")
            super().execute()

    class Channel(HTTPChannel):
        error_task_class = Refusal

    for listener in listeners.values():
        listener.channel_class = Channel


def serve(
    store: Store,
    branch: str | None,
    policy: Policy,
    private: bool,
    address: tuple[str, int],
    most_bytes: int,
    ready: Callable[[str], None],
) -> None:
    host, port = address
    if private and not _is_loopback(host):
        raise RankwiseError(f"The dashboard has no login, so --private is for 127.0.0.1 only, not {host}.")
    live = Live(store, lambda: Content(store, branch, policy, private), _complain)
    listeners: dict[int, Any] = {}
    try:
        server: Any = create_server(
            application(store, live, private, most_bytes),
            map=listeners,
            host="127.0.0.1" if host == "localhost" else host,
            port=port,
            max_request_body_size=most_bytes + 1,
            ident=None,
        )
    except (OSError, ValueError) as error:
        reason = reason_of(error)
        raise RankwiseError(f"Cannot listen on {host}:{port}: {reason}. Choose another --host or --port.") from None
    _refuse_in_json(listeners, most_bytes)
    threading.Thread(target=live.poll, daemon=True).start()
    ready(f"http://{f'[{host}]' if ':' in host else host}:{server.effective_port}/")
    server.run()
