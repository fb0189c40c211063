"""The tokens that let runners upload. The store has only their hashes, which is safe as a token is 256 random bits."""

import hashlib
import re
import secrets
from datetime import UTC, datetime
from typing import NamedTuple

from rankwise.core.errors import RankwiseError
from rankwise.history.storage.files import PREFIX
from rankwise.history.storage.store import Store


class Uploader(NamedTuple):
    name: str
    private: bool  # all that it uploads is
    created: str


def _hashed(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def runners(store: Store) -> dict[str, Uploader]:
    """By the hash of the token."""
    return {
        key: Uploader(note["name"], note["private"], note["created"]) for key, note in store.notes("tokens").items()
    }


def create(store: Store, name: str, private: bool) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise RankwiseError(f"A runner's name has up to 100 letters, digits, dots and dashes, unlike {name!r}.")
    if any(each.name == name for each in runners(store).values()):
        raise RankwiseError(f"{name} has a token. Revoke it first with: rankwise history token revoke {name}")
    token = f"rw_{secrets.token_urlsafe(32)}"
    store.note("tokens", _hashed(token), Uploader(name, private, datetime.now(UTC).isoformat("T", "seconds"))._asdict())
    return token


def revoke(store: Store, name: str) -> None:
    keys = [key for key, each in runners(store).items() if each.name == name]
    if not keys:
        raise RankwiseError(f"{name} has no token. See those that do with: rankwise history token list")
    for key in keys:
        store.shelf.remove(f"tokens/{PREFIX}{key}.json")


def runner_of(store: Store, token: str) -> Uploader | None:
    """Asks the store each time, so that a revocation holds at once."""
    key = _hashed(token)
    return runners(store).get(key) if store.shelf.has(f"tokens/{PREFIX}{key}.json") else None
