import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.programs import wait_until

# The command, with workers that report in and then never finish their file.
STUCK = """
import os, sys, time
from rankwise.cli.main import main
from rankwise.pipeline import workers
workers.reader_for = lambda *_: (os.write(1, b"%d\\n" % os.getpid()), time.sleep(600))
main()
"""


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
@pytest.mark.parametrize(
    ("stop", "status"),
    [
        (lambda parent, _: os.killpg(parent, signal.SIGINT), 130),
        (lambda parent, _: os.kill(parent, signal.SIGINT), 130),
        (lambda parent, _: os.kill(parent, signal.SIGKILL), -9),
        (lambda _, worker: os.kill(worker, signal.SIGKILL), 2),
    ],
    ids=["Ctrl-C", "interrupt to the parent", "parent killed", "worker killed"],
)
def test_stopping_leaves_no_worker_and_no_traceback(healthy, stop, status):
    command = [sys.executable, "-c", STUCK, "analyze", healthy, "--workers", "2"]
    interruptible = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **interruptible
    ) as parent:
        pids = [int(parent.stdout.readline()) for _ in range(2)]
        stop(parent.pid, pids[0])
        errors = parent.communicate(timeout=30)[1]
    assert (parent.returncode, "Traceback" in errors) == (status, False), errors
    wait_until(lambda: not any(map(is_running, pids)), 10)
