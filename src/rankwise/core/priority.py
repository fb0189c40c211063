"""Lowers the priority of a process that works beside a job."""

import os
from contextlib import suppress
from pathlib import Path

_NICENESS = 10


def give_way_to_the_job() -> None:
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, max(os.getpriority(os.PRIO_PROCESS, 0), _NICENESS))
    # Linux may share the cores out between sessions first, and then a process's own niceness counts only within one.
    if os.getsid(0) == os.getpid():
        with suppress(OSError):
            Path("/proc/self/autogroup").write_text(str(_NICENESS))
