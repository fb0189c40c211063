"""Who this process is, and what it runs with."""

import atexit
import gc
import gzip
import json
import multiprocessing.util
import os
import platform
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rankwise.capture import internals
from rankwise.capture.notices import warn
from rankwise.core.settings import communication_settings
from rankwise.core.version import VERSION
from rankwise.records.run_folder import log_path, set_aside
from rankwise.records.step_log import has_group_records

_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)

_claimed: set[tuple[Path, int]] = set()


class Identity(NamedTuple):
    rank: int
    world_size: int
    backend: str | None
    host: str


def identity() -> Identity:
    if dist.is_initialized():
        return Identity(dist.get_rank(), dist.get_world_size(), str(dist.get_backend()), socket.gethostname())
    for names in _LAUNCHERS:
        with suppress(KeyError, ValueError):
            rank, world_size = (int(os.environ[name]) for name in names)
            return Identity(rank, world_size, None, socket.gethostname())
    return Identity(0, 1, None, socket.gethostname())


def store() -> Any:
    """The key-value store that all ranks share. None while there is no process group."""
    return internals.world_store() if dist.is_initialized() else None


def store_key(name: str) -> str:
    """torchrun's store outlives an elastic restart, and must not bring back what the last attempt left in it."""
    return f"rankwise/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"


def claim(folder: Path, who: Identity, is_quiet: bool = False) -> None:
    """Before this process first writes to a folder, so that two runs are never read as one."""
    if (folder, os.getpid()) not in _claimed:
        _claimed.add((folder, os.getpid()))
        if (place := set_aside(folder, who.rank, who.world_size)) and who.rank == 0 and not is_quiet:
            warn(f"{folder} held an earlier run, which is now in {place}.")


def at_exit(close: Callable[[], None]) -> None:
    """Children of multiprocessing leave without running `atexit`, so `close` may be called twice."""
    owner = os.getpid()

    def if_owner() -> None:
        if os.getpid() == owner:
            close()

    atexit.register(if_owner)
    multiprocessing.util.Finalize(None, if_owner, exitpriority=100)


def versions() -> dict[str, str]:
    found = {"rankwise": VERSION, "python": platform.python_version(), "torch": str(torch.__version__)}
    found |= {name: str(version) for name in ("cuda", "hip", "xpu") if (version := getattr(torch.version, name, None))}
    if dist.is_nccl_available():
        with suppress(Exception):
            found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def settings() -> dict[str, str]:
    return communication_settings(os.environ)


def meshes() -> list[dict[str, Any]]:
    """Each named device mesh, with the group of each dimension. Nothing in PyTorch lists them."""
    from torch.distributed.device_mesh import DeviceMesh

    found = {}
    for mesh in gc.get_referrers(DeviceMesh):
        if type(mesh) is DeviceMesh and (names := getattr(mesh, "mesh_dim_names", None)):
            groups = internals.mesh_groups(mesh)
            found[names, tuple(groups)] = {"names": list(names), "shape": list(mesh.shape), "groups": groups}
    return [found[key] for key in sorted(found)]


def is_bystander(folder: Path, launch: str) -> bool:
    """Whether this is no rank, in a launch whose ranks have recorded: say their parent, which goes on to evaluate."""
    if not launch or (folder, os.getpid()) in _claimed or dist.is_initialized():
        return False
    if has_group_records(folder):
        return identity().world_size == 1
    with suppress(OSError, EOFError, ValueError), gzip.open(log_path(folder, 0)) as file:
        return json.loads(file.readline(1 << 20)).get("launch") == launch
    return False
