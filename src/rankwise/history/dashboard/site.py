"""Writes the dashboard as a static site."""

from pathlib import Path

from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic
from rankwise.history.dashboard.content import Content, shell


def write_site(content: Content, folder: Path) -> Path:
    index, data = folder / "index.html", folder / "data"
    if index.is_file() and b"<title>rankwise: Benchmark history" not in index.read_bytes():
        raise RankwiseError(f"{index} is another site's. Choose an empty folder.")
    files = {data / f"{name}.js": name for name in content.names()}
    for path, name in files.items():
        with atomic(path) as file:
            file.write(content.file(name) or b"")
    with atomic(index) as file:
        file.write(shell())
    # An earlier site's files may hold what has since been made private.
    earlier = {path for kind in ("series", "models", "commits") for path in data.glob(f"{kind}/*.js")}
    for stale in earlier - files.keys():
        with stale.open("rb") as file:
            ours = file.read(9) == b"received("
        if ours:
            stale.unlink()
    return index
