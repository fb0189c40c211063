"""Builds and loads `thread_state.cpp`. Python has no other way to let a profiler follow work to another thread."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
import threading
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic, cache_folder

_SOURCE = Path(__file__).with_name("thread_state.cpp")
_building = threading.Lock()


def shim() -> ctypes.PyDLL | None:
    """None, after one warning, if it cannot be built."""
    with _building:
        return _shim()


@cache
def _shim() -> ctypes.PyDLL | None:
    identity = (_SOURCE.read_bytes(), torch.__version__, torch.version.git_version, torch.__file__, platform.machine())
    kept = cache_folder() / "graph" / f"thread_state-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.so"
    with suppress(OSError, AttributeError):
        return _load(kept)
    try:
        with tempfile.TemporaryDirectory() as folder:
            _compile(built := Path(folder, kept.name))
            with suppress(RankwiseError), atomic(kept) as file:
                file.write(built.read_bytes())
            return _load(built)
    except (ImportError, OSError, ValueError, subprocess.SubprocessError) as error:
        said = getattr(error, "stderr", None) or str(error)
        reason = next((line for line in said.splitlines() if "error" in line), said)[:200]
        warnings.warn(
            f"ParallelExecutor runs serially while profiling, because its C++ helper cannot be built ({reason}). "
            "Install a C++20 compiler, or name one in CXX.",
            stacklevel=5,
        )
        return None


def _compile(target: Path) -> None:
    from torch.utils.cpp_extension import include_paths  # it imports setuptools, which only a build should wait for

    root = Path(torch.__file__).parent
    command = [*shlex.split(os.environ.get("CXX") or "c++"), "-std=c++20", "-O1", "-shared", "-fPIC", str(_SOURCE)]
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    command += [f"-I{folder}" for folder in include_paths()]  # conda's headers are outside the package
    command += [f"-L{root / 'lib'}", f"-Wl,-rpath,{root / 'lib'}", "-ltorch_cpu", "-lc10", "-o", str(target)]
    subprocess.run(command, check=True, capture_output=True, text=True, errors="replace", timeout=300)


def _load(path: Path) -> ctypes.PyDLL:
    library = ctypes.PyDLL(str(path))
    library.capture.restype = library.enter.restype = ctypes.c_void_p
    for function in (library.release, library.enter, library.leave):
        function.argtypes = [ctypes.c_void_p]
    return library
