"""Runs a command for a limited time, and leaves none of its processes behind."""

import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

_MARK = "RANKWISE_JOB_"
_GRACE_S = 2


def run_command(command: list[str], environment: dict[str, str], timeout_s: float, log: Path) -> int | None:
    """Its exit status, or None if it ran out of time."""
    mark = _MARK + os.urandom(8).hex()
    with log.open("wb") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(command, env=environment | {mark: "1"}, start_new_session=True, **streams)  # type: ignore[call-overload]
    try:
        return process.wait(timeout_s)
    except subprocess.TimeoutExpired:
        return None
    finally:
        _end(process.pid, mark)
        process.wait()


def _end(session: int, mark: str) -> None:
    found = _tree(session, mark)
    for gentle in (True, False, False, False):  # more may have started meanwhile
        for each in found:
            with suppress(psutil.Error):
                each.terminate() if gentle else each.kill()
        deadline = time.monotonic() + _GRACE_S
        while any(map(_lives, found)) and time.monotonic() < deadline:
            time.sleep(0.02)
        if not (found := {*filter(_lives, found), *_tree(session, mark)}):
            return


def _lives(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _tree(session: int, mark: str) -> set[psutil.Process]:
    """torchrun's workers start sessions of their own, and an orphan has no parent, but both keep the environment."""
    found = set()
    for each in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(each.pid) == session or mark in each.environ():
                found |= {each, *each.children(recursive=True)}
    return set(filter(_lives, found))
