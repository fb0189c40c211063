"""Runs a job with the recorder injected, as if rankwise were not in between."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic
from rankwise.formats.plan import VARIABLE, Plan, check_steps
from rankwise.formats.run_folder import ANSWER, REQUEST

_BOOT = Path(__file__).parents[1] / "capture" / "boot"
_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")
_SI_KERNEL = 0x80


def run_recorded(command: list[str], plan: Plan) -> int:
    """The command's exit status, or minus the signal that ended it."""
    if os.name != "posix":
        raise RankwiseError("rankwise record needs Linux or macOS.")
    if shutil.which(command[0]) is None:
        hint = f"Put python or torchrun before it, as in: -- python {command[0]}" if command[0].endswith(".py") else ""
        raise RankwiseError(f"Cannot run {command[0]}: there is no such program. {hint or 'Check its name and PATH.'}")
    folder = Path(plan.folder)
    with atomic(folder / f".probe{plan.launch}"):  # fails now, and not once the job has run
        pass
    for name in (f".probe{plan.launch}", REQUEST, ANSWER):
        (folder / name).unlink(missing_ok=True)
    path = os.pathsep.join(filter(None, (str(_BOOT), os.environ.get("PYTHONPATH"))))
    return _supervise(command, os.environ | {VARIABLE: plan.to_text(), "PYTHONPATH": path})


def _supervise(command: list[str], environment: dict[str, str]) -> int:
    early: list[int] = []
    job: subprocess.Popen[bytes] | None = None

    def pass_on(number: int, _: object = None) -> None:
        early.append(number) if job is None else job.send_signal(number)

    # What is ignored, as under nohup, stays ignored in the job.
    numbers = [number for name in _PASSED_ON if signal.getsignal(number := signal.Signals[name]) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        job = subprocess.Popen(command, env=environment, close_fds=False)
        for each in early:
            job.send_signal(each)
        if hasattr(signal, "sigtimedwait"):
            watched = {*numbers, signal.SIGCHLD}
            signal.pthread_sigmask(signal.SIG_BLOCK, watched)
            while job.poll() is None:
                sent = signal.sigtimedwait(watched, 1)
                # Ctrl-C has reached the job from the terminal, and a second one would cut its clean-up short.
                if (
                    sent
                    and sent.si_signo != signal.SIGCHLD
                    and (sent.si_code != _SI_KERNEL or sent.si_signo == signal.SIGHUP)
                ):
                    pass_on(sent.si_signo)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, watched)
        return job.wait()
    except OSError as error:
        raise RankwiseError(f"Cannot run {command[0]}: {error.strerror}.") from None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def request_window(folder: Path, steps: int | None, timeout_s: float) -> range:
    """Asks a job that records on request for a window, and gives the steps that it chose."""
    if steps is not None:
        check_steps(steps)
    if not folder.is_dir():
        raise RankwiseError(f"{folder} is not a folder. Name the one that the job records to.")
    request, answer = folder / REQUEST, folder / ANSWER
    with atomic(request) as file:
        answer.unlink(missing_ok=True)
        file.write(str(steps or "").encode())
    try:
        deadline = time.monotonic() + timeout_s
        while not answer.exists():
            if time.monotonic() > deadline:
                raise RankwiseError(
                    f"No job answered in {timeout_s:g} s. It must have been started with --on-request, have taken 2 "
                    f"steps, and have a rank 0 that can see {folder}."
                )
            time.sleep(0.05)
        chosen = json.loads(answer.read_bytes())
        return range(chosen["first_step"], chosen["first_step"] + chosen["steps"])
    finally:
        request.unlink(missing_ok=True)
