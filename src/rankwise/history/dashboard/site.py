"""Writes the dashboard as a static site."""

from collections.abc import Callable
from pathlib import Path

from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic
from rankwise.history.dashboard.content import Content, no_content, shell
from rankwise.history.storage.database import EmptyStoreError, NothingPublicError


def write_site(build: Callable[[], Content], folder: Path) -> tuple[Path, bool]:
    """The page, and whether it has results. No result of an earlier site stays, since it may now be private."""
    index = folder / "index.html"
    if index.is_file() and b"<title>rankwise: Benchmark history" not in index.read_bytes():
        raise RankwiseError(f"{index} is another site's. Choose an empty folder.")
    try:
        content = build()
    except EmptyStoreError as error:
        if index.is_file() or isinstance(error, NothingPublicError):
            _replace_files(folder, ["index"], no_content)
        if isinstance(error, NothingPublicError):  # no failure, so that the job goes on to publish the empty site
            return index, False
        raise
    _replace_files(folder, list(content.names()), lambda name: content.file(name) or b"")
    return index, True


def _replace_files(folder: Path, names: list[str], script_of: Callable[[str], bytes]) -> None:
    data = folder / "data"
    files = {data / f"{name}.js": name for name in names}
    for path, name in files.items():
        with atomic(path) as file:
            file.write(script_of(name))
    with atomic(folder / "index.html") as file:
        file.write(shell())
    earlier = {path for kind in ("series", "models", "commits", "verdicts") for path in data.glob(f"{kind}/*.js")}
    for stale in earlier - files.keys():
        with stale.open("rb") as file:
            ours = file.read(9) == b"received("
        if ours:
            stale.unlink()
