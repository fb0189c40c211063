"""The side of `rankwise request`: leaves a request in a job's folder, and waits for rank 0's answer."""

import json
import time
from dataclasses import asdict
from pathlib import Path

from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic
from rankwise.records.plan import WindowRequest, check_steps
from rankwise.records.run_folder import ANSWER, ENDED, HEARTBEAT_S, REQUEST, RUNNING, has_recordings

_SILENT_S = 5 * HEARTBEAT_S  # after this long with no heartbeat, the job has been killed


def request_window(folder: Path, wanted: WindowRequest, timeout_s: float) -> range:
    """The steps that the job chose."""
    if wanted.steps is not None:
        check_steps(wanted.steps)
    if not folder.is_dir():
        raise RankwiseError(f"{folder} is not a folder. Name the one that the job records to.")
    request, answer = folder / REQUEST, folder / ANSWER
    with atomic(request) as file:
        answer.unlink(missing_ok=True)
        file.write(json.dumps(asdict(wanted)).encode())
    try:
        began = time.monotonic()
        asked_at = _modified_at(request) or time.time()  # on the clock of the file system, as the heartbeat is
        while not answer.exists():
            waited_s = time.monotonic() - began
            if _has_ended(folder, asked_at + waited_s) and not answer.exists():
                raise RankwiseError(
                    f"No job is recording to {folder}: it has ended, or takes no requests. Start it under rankwise "
                    "record, or give rankwise.profile on_request=True."
                )
            if waited_s > timeout_s:
                raise RankwiseError(
                    f"No job answered in {timeout_s:g} s. It must run under rankwise record or with --on-request, "
                    f"have taken 2 steps, and have a rank 0 that can see {folder}."
                )
            time.sleep(0.05)
        chosen = json.loads(answer.read_bytes())
        answer.unlink(missing_ok=True)
        return range(chosen["first_step"], chosen["first_step"] + chosen["steps"])
    finally:
        request.unlink(missing_ok=True)


def _has_ended(folder: Path, now: float) -> bool:
    """In a folder that shows no job at all, one may be about to start."""
    if (beat_at := _modified_at(folder / RUNNING)) is not None:
        return now - beat_at > _SILENT_S
    return has_recordings(folder) or (folder / ENDED).exists()


def _modified_at(path: Path) -> float | None:
    try:
        return path.stat().st_mtime
    except OSError:
        return None
