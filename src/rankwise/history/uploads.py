"""Sends files of results to `history serve`, for a runner that has no access to the store."""

import gzip
import json
import os
import urllib.error
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from pathlib import PurePath
from urllib.parse import urlencode

import msgspec

from rankwise.core.errors import RankwiseError
from rankwise.core.urls import without_secrets
from rankwise.history.adding import Keep
from rankwise.history.origin import Setting
from rankwise.history.storage.rows import Batch
from rankwise.history.storage.store import Location, Store

ROUTE, TOKEN = "/api/results", "RANKWISE_TOKEN"


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        """The token must not follow one to another host."""


def keeper(store: Location, server: str | None) -> Keep:
    if not server:
        opened = Store(store)
        return lambda batch, *_: opened.add(batch)
    shown, token = without_secrets(server), os.environ.get(TOKEN, "").strip()
    if not server.startswith(("http://", "https://")):
        raise RankwiseError(f"The server's address must begin with https:// or http://, unlike {shown}.")
    if not (token.isascii() and token.isprintable() and token):
        raise RankwiseError(
            f"An upload needs a token in {TOKEN}. The store's owner makes one with: rankwise history token create NAME"
        )

    def upload(batch: Batch, setting: Setting, name: str, data: bytes) -> bool:
        query = {"name": PurePath(name).name, "setting": msgspec.json.encode(setting), "partial": bool(batch.problems)}
        request = urllib.request.Request(
            f"{server.rstrip('/')}{ROUTE}?{urlencode(query, errors='replace')}",
            gzip.compress(data, 1),
            {"Authorization": f"Bearer {token}", "Content-Type": "application/octet-stream"},
        )
        try:
            with urllib.request.build_opener(_NoRedirects).open(request, timeout=120) as reply:
                return bool(json.load(reply)["new"])
        except urllib.error.HTTPError as error:
            reason = f"{error.code} {error.reason}."
            with suppress(ValueError, KeyError, TypeError, OSError):
                reason = json.load(error)["error"]
            raise RankwiseError(f"{shown} refused {name}: {reason}") from None
        except (OSError, HTTPException, ValueError, KeyError, TypeError) as error:
            reason = str(getattr(error, "reason", error))
            raise RankwiseError(
                f"Cannot upload {name} to {shown}: {reason}. Check the address and the file's size."
            ) from None

    return upload
