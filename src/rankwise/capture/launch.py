"""Runs a job with the recorder injected, as if rankwise were not in between."""

import os
import shutil
import signal
import subprocess
import time
from collections import deque
from contextlib import closing, suppress
from pathlib import Path
from typing import TextIO

from rankwise.capture.notices import warn
from rankwise.capture.watcher_process import WatcherProcess
from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic
from rankwise.records.plan import VARIABLE, RecordingPlan, WatchSettings
from rankwise.records.run_folder import ANSWER, REQUEST, Heartbeat
from rankwise.records.step_log import STEPS
from rankwise.records.watch_folder import set_earlier_run_aside

_BOOT = Path(__file__).with_name("boot")
_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")


def run_recorded(
    command: list[str], plan: RecordingPlan, stdout: TextIO | None = None, watch: WatchSettings | None = None
) -> int:
    """The command's exit status, or minus the signal that ended it."""
    if os.name != "posix":
        raise RankwiseError("Recording needs Linux or macOS.")
    if shutil.which(command[0]) is None:
        hint = f"Put python or torchrun before it, as in: -- python {command[0]}" if command[0].endswith(".py") else ""
        raise RankwiseError(f"Cannot run {command[0]}: there is no such program. {hint or 'Check its name and PATH.'}")
    folder = Path(plan.folder)
    with atomic(folder / f".probe{plan.launch}"):  # fails now, and not once the job has run
        pass
    for name in (f".probe{plan.launch}", REQUEST, ANSWER):
        (folder / name).unlink(missing_ok=True)
    path = os.pathsep.join(filter(None, (str(_BOOT), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {VARIABLE: plan.to_text(), "PYTHONPATH": path}
    if _is_first_task() and (place := set_earlier_run_aside(folder, with_recordings=watch is not None)):
        warn(f"{folder} held an earlier run, which is now in {place}.")
    if watch is None or not _is_first_task():
        return _supervise(command, environment, stdout, Heartbeat(folder))
    (folder / STEPS).mkdir(exist_ok=True)
    watcher = WatcherProcess(watch)
    try:
        return _supervise(command, environment, stdout, Heartbeat(folder))
    finally:
        watcher.finish()


def _is_first_task() -> bool:
    """Inside srun, each of thousands of tasks runs the launch."""
    return os.environ.get("SLURM_PROCID", "0") == "0"


class _Witness:
    """An idle process in our group. A signal that ends it was sent to the whole group, and so has reached the job."""

    def __init__(self) -> None:
        self._process = self._start()

    def _start(self) -> "subprocess.Popen[bytes] | None":
        program = shutil.which("cat", path=os.defpath)
        return subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) if program else None

    def saw(self, number: int) -> bool:
        with suppress(subprocess.TimeoutExpired):
            if self._process:
                status, self._process = self._process.wait(0.1), self._start()
                return status == -number
        return False

    def close(self) -> None:
        if self._process:
            self._process.communicate()


def _supervise(command: list[str], environment: dict[str, str], stdout: TextIO | None, heartbeat: Heartbeat) -> int:
    is_first_task = _is_first_task()
    received: deque[int] = deque()
    # What is ignored, as under nohup, stays ignored in the job.
    numbers = [number for name in _PASSED_ON if signal.getsignal(number := signal.Signals[name]) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, lambda sent, _: received.append(sent)) for number in numbers}
    try:
        job = subprocess.Popen(command, env=environment, stdout=stdout, close_fds=False)
        with closing(_Witness()) as witness:
            while job.poll() is None:
                if is_first_task:
                    heartbeat.beat()
                if not received:
                    time.sleep(0.05)
                elif not witness.saw(sent := received.popleft()):  # a second one would cut the job's clean-up short
                    job.send_signal(sent)
        return job.returncode
    except OSError as error:
        raise RankwiseError(f"Cannot run {command[0]}: {error.strerror}.") from None
    finally:
        heartbeat.end()
        for number, handler in handlers.items():
            signal.signal(number, handler)
