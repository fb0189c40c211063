"""Examines this node."""

import os
from collections.abc import Iterable
from pathlib import Path

from rankwise.core.errors import RankwiseError
from rankwise.core.text import count, listing
from rankwise.node import nvidia
from rankwise.node.checks import fabric, gpus, network, pcie, scratch, system, xids
from rankwise.node.fleet import NOT_COMPARED
from rankwise.node.host import Host
from rankwise.node.node import Node
from rankwise.node.results import FORMAT, VERSION, Examination, Inventory, Status
from rankwise.node.software import torch_folder

CHECKS = (
    *(*gpus.CHECKS, xids.xid_errors, scratch.hsa_no_scratch_reclaim),
    *(*fabric.CHECKS, *pcie.CHECKS, *system.CHECKS, *network.CHECKS),
)
TOOL_TIMEOUT_S = 20.0  # nvidia-smi takes several seconds on 8 GPUs without persistence mode


class NodeError(RankwiseError):
    """A check failed. `examination` has them all."""

    examination: Examination


def _this_node(root: str | os.PathLike[str], timeout_s: float, expected_gpus: int | None = None) -> Node:
    if not Path(root).is_dir():
        raise RankwiseError(f"{root} is not a folder. Name one that holds a host's /sys and /proc.")
    if not timeout_s > 0:
        raise RankwiseError(f"The tools' timeout must be above 0, not {timeout_s}.")
    return Node(Host(Path(root), os.environ, timeout_s), torch_folder(), expected_gpus)


def inventory() -> Inventory:
    """This node's processors, memory, GPUs, NICs, versions and settings."""
    return _this_node("/", TOOL_TIMEOUT_S).inventory


def examine(
    *, gpus: int | None = None, timeout_s: float = TOOL_TIMEOUT_S, root: str | os.PathLike[str] = "/"
) -> Examination:
    """Run every check. `gpus` is how many there should be, and `root` is where the host's /sys and /proc are."""
    return examine_node(_this_node(root, timeout_s, gpus))


def examine_node(node: Node) -> Examination:
    if node.has_nvidia:
        for command in (("dmesg",), *((nvidia.LINKS, nvidia.LINK_ERRORS, nvidia.PEERS) * (len(node.smi.cards) > 1))):
            node.host.start(*command)
    checks = (*(each.run(node) for each in CHECKS), NOT_COMPARED)
    named = {status: [each.id for each in checks if each.status is status] for status in Status}
    host, unknown = node.inventory.host, named[Status.UNKNOWN]
    if failed := named[Status.FAIL]:
        verdict = f"{host} fails {count(len(failed), 'check')}: {listing(failed)}."
    elif warned := named[Status.WARN]:
        verdict = f"{host} fails no check, and has {count(len(warned), 'warning')}: {listing(warned)}."
    else:
        verdict = f"{host} passes every check that {'could be read' if unknown else 'applies'}."
    verdict += f" {count(len(unknown), 'check')} could not be read." if unknown else ""
    worst = next(status for status in Status if named[status])
    return Examination(FORMAT, VERSION, verdict, worst, node.inventory, checks)


def validate(*, gpus: int | None = None, ignore: Iterable[str] = (), timeout_s: float = TOOL_TIMEOUT_S) -> Examination:
    """Raise `NodeError` if this node fails a check, other than those in `ignore`. Call it as a job starts."""
    ignored = {ignore} if isinstance(ignore, str) else set(ignore)
    if unknown := sorted(ignored - {each.id for each in CHECKS}):
        raise RankwiseError(f"There is no check {listing(unknown)}. rankwise doctor --verbose lists them.")
    examination = examine(gpus=gpus, timeout_s=timeout_s)
    if failed := [each for each in examination.checks if each.status is Status.FAIL and each.id not in ignored]:
        lines = [f"  {each.id}: {each.seen} {each.fix}" for each in failed]
        error = NodeError("\n".join([f"{examination.inventory.host} is not fit for the job.", *lines]))
        error.examination = examination
        raise error
    return examination
