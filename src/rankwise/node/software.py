"""The versions of torch and what it brings, read from their files. Importing torch would take seconds."""

import platform
import re
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path

from rankwise.core.version import VERSION
from rankwise.node.host import Host

_DISTRIBUTIONS = {
    "nccl": ("nvidia-nccl-cu13", "nvidia-nccl-cu12", "nvidia-nccl-cu11"),
    "triton": ("triton", "pytorch-triton", "triton-rocm", "pytorch-triton-rocm", "triton-xpu", "pytorch-triton-xpu"),
}


def torch_folder() -> Path | None:
    with suppress(ValueError, ImportError):
        if (spec := util.find_spec("torch")) and spec.origin:
            return Path(spec.origin).parent
    return None


def versions(host: Host, torch: Path | None) -> dict[str, str]:
    found = {"python": platform.python_version(), "rankwise": VERSION}
    declared = re.findall(
        r"""^(__version__|cuda|hip|xpu)\b[^=\n]*= *['"](.+)['"]""",
        (torch and host.read(torch / "version.py")) or "",
        re.MULTILINE,
    )
    found |= {"torch" if name == "__version__" else name: version for name, version in declared}
    for library, names in _DISTRIBUTIONS.items():
        for name in names:
            with suppress(metadata.PackageNotFoundError):
                found.setdefault(library, metadata.version(name))
    rocm = host.environment.get("ROCM_PATH") or "/opt/rocm"
    if installed := host.read(f"{rocm}/.info/version"):
        found["rocm"] = installed[:40]
    # The runtime that counts is the one that is loaded: the wheel's, if that brings one.
    if not (torch and host.exists(torch / "lib/libamdhip64.so")):
        text = host.read(f"{rocm}/share/hip/version") or host.read(f"{rocm}/include/hip/hip_version.h")
        found |= _dotted("hip", text, "HIP_VERSION")
    if not (torch and host.exists(torch / "lib/librccl.so")):
        found |= _dotted("rccl", host.read(f"{rocm}/include/rccl/rccl.h"), "NCCL")
    if "nccl" not in found:
        found |= _dotted("nccl", host.read("/usr/include/nccl.h"), "NCCL")
    return found


def _dotted(name: str, text: str | None, prefix: str) -> dict[str, str]:
    parts = [re.search(rf"\b{prefix}_{part}[ =]+(\d+)", text or "") for part in ("MAJOR", "MINOR", "PATCH")]
    return {name: ".".join(part[1] for part in parts if part)} if all(parts) else {}


def numbers(version: str | None) -> tuple[int, ...] | None:
    """`6.4.43484-123eb5128` as (6, 4, 43484)."""
    found = re.match(r"\d{1,9}(?:\.\d{1,9})*", version or "")
    return tuple(map(int, found[0].split("."))) if found else None
