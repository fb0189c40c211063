"""Writes files whole or not at all, and says why one could not be used."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from rankwise.core.errors import RankwiseError
from rankwise.core.urls import without_secrets


def reason_of(error: BaseException) -> str:
    """To follow a colon. The errors of object stores often have no `strerror`, and may quote a signed URL."""
    system = getattr(error, "strerror", None)
    text = f"{system[:1].lower()}{system[1:]}" if isinstance(system, str) and system else str(error)
    return without_secrets(text).rstrip(".") or type(error).__name__


@contextmanager
def atomic(target: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the target's place once the block ends without an error."""
    path = Path(os.path.realpath(os.path.expanduser(target)))  # noqa: PTH111 (Path raises for an unknown user)
    partial = path.parent / f".{path.name[:100]}.{os.urandom(4).hex()}.partial"
    try:
        if Path(target).exists() and not Path(target).is_file():  # such as /dev/stdout, which must not be replaced
            with Path(target).open("wb") as file:
                yield file
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise RankwiseError(f"Cannot write {target}: {error.strerror or error}. Choose another place.") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (there may be no home)
    return Path(os.environ.get("RANKWISE_CACHE_DIR") or Path(home, "rankwise"))


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # not every system can
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
