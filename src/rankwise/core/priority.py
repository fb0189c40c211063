"""Lowers the priority of a process that works beside a job."""

import os
from contextlib import suppress
from pathlib import Path

_NICENESS = 10


def give_way_to_the_job(pid: int) -> None:
    """Call it as soon as the process has started, since its imports are much of its work."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, max(os.getpriority(os.PRIO_PROCESS, pid), _NICENESS))
        # Linux may share the cores out between sessions first, and a process's own niceness then counts only in one.
        if os.getsid(pid) == pid:
            Path(f"/proc/{pid}/autogroup").write_text(str(_NICENESS))
