"""Reads a host's files, limits and tools. Nothing here raises for what is missing, refused or stuck."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_MOST_BYTES = 32 << 20


class Output(NamedTuple):
    text: str
    problem: str | None = None
    missing: bool = False
    hung: bool = False


class Host:
    def __init__(self, root: Path, environment: Mapping[str, str], timeout_s: float) -> None:
        self.root, self.environment, self._timeout_s = root, environment, timeout_s
        self._runs: dict[tuple[str, ...], tuple[threading.Thread, list[Output]]] = {}

    def path(self, name: str | Path) -> Path:
        return name if isinstance(name, Path) else self.root / name.lstrip("/")

    def read(self, name: str | Path) -> str | None:
        try:
            with self.path(name).open("rb") as file:
                return file.read(_MOST_BYTES).decode(errors="replace").strip()
        except (OSError, ValueError):
            return None

    def number(self, name: str | Path, base: int = 10) -> int | None:
        try:
            return int(self.read(name) or "", base)
        except ValueError:
            return None

    def glob(self, pattern: str, within: Path | None = None) -> list[Path]:
        with suppress(OSError):
            found = (within or self.root).glob(pattern.lstrip("/"))
            return sorted(found, key=lambda path: (len(str(path)), path))
        return []

    def exists(self, name: str | Path) -> bool:
        return os.path.lexists(self.path(name))

    def limit(self, name: str) -> float | None:
        """The soft limit, or infinity."""
        if os.name != "posix":
            return None
        import resource

        soft = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[0]
        return float("inf") if soft == resource.RLIM_INFINITY else soft

    def usable_cores(self) -> set[int] | None:
        return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None

    def own_addresses(self) -> list[str] | None:
        """What the host's name resolves to, or None if the resolver takes over a second."""
        found: list[list[str]] = []

        def resolve() -> None:
            try:
                found.append([str(each[4][0]) for each in socket.getaddrinfo(socket.gethostname(), None)])
            except (OSError, UnicodeError):
                found.append([])

        (thread := threading.Thread(target=resolve, daemon=True)).start()
        thread.join(1)
        return found[0] if found else None

    def start(self, *command: str) -> None:
        """Tools run side by side, so that the slowest alone sets the time."""
        if command not in self._runs:
            result: list[Output] = []
            thread = threading.Thread(target=lambda: result.append(self._run(command)), daemon=True)
            self._runs[command] = (thread, result)
            thread.start()

    def run(self, *command: str) -> Output:
        self.start(*command)
        thread, result = self._runs[command]
        thread.join()
        return result[0]

    def _run(self, command: tuple[str, ...]) -> Output:
        name, folders = command[0], os.pathsep.join((self.environment.get("PATH", ""), str(self.path("/opt/rocm/bin"))))
        if (program := shutil.which(name, path=folders)) is None:
            return Output("", f"{name} is not on PATH", missing=True)
        try:
            with tempfile.TemporaryFile() as file:
                streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": subprocess.STDOUT}
                environment = {**self.environment, "LC_ALL": "C"}
                process = subprocess.Popen([program, *command[1:]], env=environment, start_new_session=True, **streams)  # type: ignore[call-overload]
                deadline = time.monotonic() + self._timeout_s
                while process.poll() is None:
                    if (hung := time.monotonic() > deadline) or os.fstat(file.fileno()).st_size > _MOST_BYTES:
                        os.killpg(process.pid, signal.SIGKILL)  # and no wait: stuck in the driver, it may never die
                        problem = f"did not answer in {self._timeout_s:g} s" if hung else "printed without end"
                        return Output("", f"{name} {problem}", hung=hung)
                    time.sleep(0.005)
                file.seek(0)
                text = file.read(_MOST_BYTES).decode(errors="replace")
        except OSError as error:
            return Output("", f"{name} cannot be run: {error.strerror}")
        said = next(iter(text.strip().splitlines()), "nothing")[:200]
        return Output(text, f"{name} exited with {process.returncode} and said: {said}" if process.returncode else None)
