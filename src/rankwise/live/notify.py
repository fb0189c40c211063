"""Runs the user's command for each alert, one at a time, and never holds the watcher up."""

import os
import signal
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from rankwise.analysis.results import Alert
from rankwise.live.snapshot import alert_line

_LONGEST_S = 60.0


class Notifier:
    """The command is the user's own, and a shell runs it. Nothing of an alert is put into its text."""

    def __init__(self, command: str, complain: Callable[[str], None]) -> None:
        self._command, self._complain = command, complain
        self._worker = ThreadPoolExecutor(1, "rankwise alerts")

    def send(self, alert: Alert) -> None:
        self._worker.submit(self._run, alert)

    def close(self) -> None:
        self._worker.shutdown()

    def _run(self, alert: Alert) -> None:
        try:
            # Its output goes to standard error, so that it is not mixed into JSON.
            process = subprocess.Popen(
                self._command, shell=True, stdin=subprocess.PIPE, stdout=2, start_new_session=True
            )
        except OSError as error:
            self._complain(f"Cannot run the --on-alert command: {error.strerror}.")
            return
        try:
            process.communicate(alert_line(alert), _LONGEST_S)
        except subprocess.TimeoutExpired:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._complain(f"The --on-alert command was stopped after {_LONGEST_S:.0f} s, for the alert {alert.id}.")
            return
        if process.returncode:
            self._complain(f"The --on-alert command ended with status {process.returncode}, for the alert {alert.id}.")
