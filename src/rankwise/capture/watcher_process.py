"""Starts the watcher in a process of its own, so that nothing which befalls it reaches the job."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from rankwise.core.priority import give_way_to_the_job
from rankwise.records.plan import VARIABLE, WatchSettings

_PACKAGE_PARENT = str(Path(__file__).parents[2])


class WatcherProcess:
    def __init__(self, settings: WatchSettings) -> None:
        environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
        path = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), _PACKAGE_PARENT)))
        # In its own session, it outlives a signal to the job's group, and can still say how the run ended.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "rankwise.live.watcher", settings.to_text()],
            env=environment | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        give_way_to_the_job(self._process.pid)

    def finish(self, job_is_over: bool = True, wait_s: float | None = None) -> None:
        """If the job is not known to be over, the watcher waits for a restart, and this does not wait for it."""
        assert self._process.stdin
        with suppress(OSError):
            if job_is_over and self._process.poll() is None:
                self._process.stdin.write(b"\n")
            self._process.stdin.close()
        if job_is_over:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(wait_s)
