"""Runs a check's commands, each in a process of its own, so that a crash or a hang costs only that check."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
_FIGURES = "FIGURES "


class CommandFailedError(Exception):
    pass


@dataclass
class Context:
    folder: Path
    device: str
    gpus: int
    name: str = ""  # of the check that is running
    deadline: float = 0.0
    backend: str = "gloo"  # becomes nccl once two ranks have been seen to work on it

    def run(self, label, *arguments, most_s=float("inf"), statuses=(0,), **variables):
        """Runs Python with these arguments. All that it prints goes to a log, whose text this returns."""
        log, limit_s = self.log_of(label), min(most_s, self.deadline - time.monotonic())
        with log.open("wb") as file:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                process.wait(max(limit_s, 0))
            except subprocess.TimeoutExpired:
                raise CommandFailedError(f"{label} did not end within {limit_s:.0f} s. See {log.name}.") from None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        text = log.read_text(errors="replace")
        if process.returncode not in statuses:
            raise CommandFailedError(f"{label} exited with {process.returncode}. {log.name} ends:\n{text[-1500:]}")
        return text

    def log_of(self, label):
        return self.folder / f"{self.name}-{label}.log"

    def figures_of(self, label):
        """All that the command has passed to `report`, even if it failed afterwards."""
        lines = self.log_of(label).read_text(errors="replace").splitlines()
        parts = [json.loads(line.removeprefix(_FIGURES)) for line in lines if line.startswith(_FIGURES)]
        return {name: value for part in parts for name, value in part.items()}


def report(**figures):
    print(f"\n{_FIGURES}{json.dumps(figures)}", flush=True)
