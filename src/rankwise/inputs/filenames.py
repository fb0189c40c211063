"""What a trace's path says about it."""

import re
from pathlib import Path

_RANK = re.compile(r"(?<![a-z])(?<!local_)(?:rank|worker)[-_ =]?(\d{1,6})(?!\d)", re.IGNORECASE)
_SGLANG = re.compile(r"-TP-(\d{1,6})(?!\d)(?:-DP-\d+)?(?:-PP-(\d{1,6}))?")
_WINDOW = re.compile(r"(?:iter(?:ation)?|step|window|epoch|cycle)s?[-_]?\d+", re.IGNORECASE)
_CONVERTED = "perfetto-compatible-"
_TRACE_LIKE = re.compile(r"(?:trace|rank|worker).*\.json(?:\.gz|\.zst)?(?:\.tmp)?$|\.json\.(?:gz|zst)$", re.IGNORECASE)
_NSIGHT = re.compile(r".*\.(sqlite3?|nsys-rep|qdrep)(?:\.gz|\.zst)?", re.IGNORECASE | re.DOTALL)


def rank_in_name(path: Path) -> tuple[int, int] | None:
    """The pipeline stage and the rank within it. Only SGLang's names give a stage; in others it is 0."""
    if found := _RANK.search(path.name):
        return 0, int(found[1])
    if found := _SGLANG.search(path.name):
        return int(found[2] or 0), int(found[1])
    if found := _RANK.fullmatch(path.parent.name):
        return 0, int(found[1])
    return None


def run_folder(path: Path) -> Path:
    """The trace's folder, above any that only names a profiling window or a rank."""
    folder = path.parent
    while _WINDOW.fullmatch(folder.name) or _RANK.fullmatch(folder.name):
        folder = folder.parent
    return folder


def in_window_folder(path: Path) -> bool:
    return bool(_WINDOW.fullmatch(path.parent.name))


def looks_like_trace(path: Path) -> bool:
    """Whether a user would want to be told that this file could not be read."""
    return bool(_TRACE_LIKE.search(path.name)) and not re.search(r"[._]et\.json", path.name)


def is_nsight_file(path: Path) -> bool:
    """Whether it is named like a report of Nsight Systems, or like an export of one."""
    return bool(_NSIGHT.fullmatch(path.name))


def is_nsight_report(path: Path) -> bool:
    found = _NSIGHT.fullmatch(path.name)
    return bool(found and not found[1].lower().startswith("sqlite"))


def is_companion(path: Path) -> bool:
    """vLLM's front end and SGLang's merged copy write traces that are no rank's."""
    return ".async_llm." in path.name or path.name.removeprefix(_CONVERTED).startswith(("merged-", "merged."))


def stand_in_for(path: Path) -> Path | None:
    """The file to read in place of this one, if it is there.

    For SGLang's copy of a trace for Perfetto that is the trace, and for a report of Nsight Systems its export.
    """
    if is_nsight_report(path):
        return path.with_suffix(".sqlite")
    original = path.name.removeprefix(_CONVERTED)
    return path.parent / original if original and original != path.name else None
