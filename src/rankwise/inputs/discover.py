"""From what the user named to the files that may be traces."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from rankwise.core.errors import RankwiseError
from rankwise.inputs.filenames import is_companion, is_nsight_report, looks_like_trace, stand_in_for
from rankwise.inputs.remote import remote_sources
from rankwise.inputs.sources import Source

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

MOST_FILES = 200_000
# Files that were copied together may get their times in any order.
_SAME_TIME_S = 2


def listed(paths: Paths) -> list[str]:
    return [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(path) for path in paths]


def discover(names: list[str], what: str = "traces") -> tuple[list[Source], list[str]]:
    """The files, each once however it was reached, and warnings about what could not be listed."""
    if not names:
        raise RankwiseError(f"No {what} were given. Name a folder, files or a glob.")
    found: dict[tuple[int, int] | Path, Source] = {}
    warnings: list[str] = []
    for name in names:
        if "://" in name and not os.path.lexists(name):
            found |= {source.path: source for source in remote_sources(name)}
            continue
        for path, named in _expand(name, what, warnings):
            expected = (named and (len(names) == 1 or ".json" in path.name.lower())) or looks_like_trace(path)
            try:
                status = path.stat()
            except OSError as error:
                warnings += [f"{path} cannot be read: {error.strerror}."] * expected
                continue
            if path.is_file():
                identity = (status.st_dev, status.st_ino) if status.st_ino else path
                stamp = f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
                found.setdefault(
                    identity, Source(path, str(path), str(path.absolute()), status.st_size, stamp, expected)
                )
            elif named:
                warnings.append(f"{path} is not a regular file. Save it to one first.")
            if len(found) > MOST_FILES:
                raise RankwiseError(f"{name} holds over {MOST_FILES:,} files. Name the folder that holds the {what}.")
    outdated = _outdated_exports(found.values())
    warnings += [
        f"{path} is older than its report, so the report is read. To read it, name it alone."
        for path in sorted(outdated)
    ]
    candidates = sorted(
        (source for source in found.values() if source.path not in outdated), key=lambda source: source.path
    )
    paths = {source.path for source in candidates}
    wanted = [
        source for source in candidates if not is_companion(source.path) and stand_in_for(source.path) not in paths
    ]
    return wanted or candidates, warnings


def _outdated_exports(sources: Iterable[Source]) -> set[Path]:
    """The exports of Nsight Systems whose reports have been recorded again since."""
    local = {source.path for source in sources if source.filesystem is None}
    return {
        export
        for report in filter(is_nsight_report, local)
        if (export := stand_in_for(report))
        and export in local
        and report.stat().st_mtime > export.stat().st_mtime + _SAME_TIME_S
    }


def _expand(name: str, what: str, warnings: list[str]) -> Iterator[tuple[Path, bool]]:
    whole = os.path.expanduser(name)  # noqa: PTH111 (Path raises for an unknown user)
    literal = os.path.lexists(whole)
    matches = [whole] if literal else sorted(glob.glob(whole, recursive=True))  # noqa: PTH207 (may be absolute)
    if not matches:
        problem = "matches no files" if any(mark in name for mark in "*?[") else "does not exist"
        raise RankwiseError(f"{name or 'An empty path'} {problem}. Name a folder of {what}, the files or a glob.")
    for match in matches:
        if os.path.isdir(match):  # noqa: PTH112 (Path raises where access is denied)
            yield from ((path, False) for path in _walk(match, warnings))
        else:
            yield Path(match), literal


def _walk(top: str, warnings: list[str]) -> Iterator[Path]:
    def refused(error: OSError) -> None:
        warnings.append(f"{error.filename} cannot be listed: {error.strerror}.")

    seen = set()
    for folder, folders, files in os.walk(top, onerror=refused, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(folder, name) for name in files if not name.startswith("."))
