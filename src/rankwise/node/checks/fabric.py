"""The paths between GPUs."""

import os
import re
from collections import Counter

from rankwise.core.text import count, listing, numbered
from rankwise.node import nvidia
from rankwise.node.checks.definition import FAIL, OK, SKIPPED, UNKNOWN, WARN, Seen, check
from rankwise.node.checks.gpus import on_each_nvidia_card
from rankwise.node.node import Node

FABRIC_MANAGER = ("systemctl", "is-active", "nvidia-fabricmanager")


@check(
    "Traffic between those GPUs takes a slower path.",
    "Reset the GPUs, and have the board checked if it persists. On AMD over PCIe, set HSA_FORCE_FINE_GRAIN_PCIE=1.",
)
def gpu_links(node: Node) -> Seen:
    yield SKIPPED, "there are not two GPUs"
    if node.has_nvidia and node.smi.problem:
        yield UNKNOWN, node.smi.problem
    if len(node.smi.cards) > 1:
        yield from _nvlinks(node)
        yield from _peer_access(node)
    if len(node.rocm.cards) > 1:
        kinds = Counter(node.rocm.link_types)
        if not kinds or kinds.keys() - {"PCIE", "XGMI"}:
            yield UNKNOWN, node.rocm.problem or f"{node.rocm.tool} does not give every link's type"
        elif kinds["PCIE"] and node.settings.get("HSA_FORCE_FINE_GRAIN_PCIE") != "1":
            yield WARN, f"PCIe joins {count(kinds['PCIE'], 'pair')} of GPUs, and HSA_FORCE_FINE_GRAIN_PCIE is not 1"
        else:
            yield OK, listing([f"{count(number, 'pair')} on {kind}" for kind, number in kinds.items()])


def _nvlinks(node: Node) -> Seen:
    status = node.host.run(*nvidia.LINKS)
    links = {
        int(gpu): re.findall(r"Link \d+: (?:([\d.]+ GB/s)|<inactive>)", "\n".join(lines))
        for gpu, lines in nvidia.by_gpu(status.text).items()
    }
    whole = len(links) == len(node.smi.cards) and len(set(map(len, links.values()))) == 1
    if status.problem or (status.text.strip() and not whole and "inactive" not in status.text.lower()):
        yield UNKNOWN, status.problem or "the state of the NVLinks cannot be understood"
        return
    up = {gpu: sum(map(bool, own)) for gpu, own in links.items()}
    if not (most := max(up.values(), default=0)):
        if "inactive" in status.text.lower():  # as it is on PCIe cards with no bridge
            boards = any("SXM" in (card.get("productname") or "") for card in node.smi.cards) or node.host.glob(
                "/dev/nvidia-nvswitch[0-9]*"
            )
            yield FAIL if boards else WARN, "every NVLink is inactive"
        return
    if short := [gpu for gpu in up if up[gpu] < most]:
        yield FAIL, f"fewer than {most} NVLinks are up on {numbered('GPU', short)}"
    speeds = sorted({speed for own in links.values() for speed in own if speed})
    yield WARN if len(speeds) > 1 else OK, f"up to {most} NVLinks a GPU, at {listing(speeds)}"
    errors = node.host.run(*nvidia.LINK_ERRORS)
    counts = {
        int(gpu): re.findall(r"Errors: (\d+)", "\n".join(lines), re.I)
        for gpu, lines in nvidia.by_gpu(errors.text).items()
    }
    if not any(counts.values()):
        yield UNKNOWN, "the NVLinks' error counts cannot be read"
    elif counting := [gpu for gpu, own in counts.items() if any(each.strip("0") for each in own)]:
        yield WARN, f"NVLink errors have been counted on {numbered('GPU', counting)}"


def _peer_access(node: Node) -> Seen:
    output = node.host.run(*nvidia.PEERS)
    rows = re.findall(r"^\s*GPU(\d+)((?:[ \t]+[A-Z]{1,3}\b)+)[ \t]*$", output.text, re.MULTILINE)
    barred = [
        f"{gpu}-{peer}"
        for gpu, cells in rows
        for peer, cell in enumerate(cells.split())
        if cell not in ("OK", "X") and peer > int(gpu)
    ]
    if not rows:
        yield UNKNOWN, output.problem or "the table of peer access cannot be understood"
    else:
        yield (WARN, f"no peer access between GPUs {listing(barred)}") if barred else (OK, "every pair has peer access")


@check(
    "CUDA fails with `system not yet initialized`, or cannot use NVLink between hosts.",
    "Run nvidia-fabricmanager at the driver's version. Between hosts, check nvidia-imex-ctl -N and the IMEX channels.",
)
def nvswitch_fabric(node: Node) -> Seen:
    yield SKIPPED, "there is no NVSwitch"
    yield from on_each_nvidia_card(node, _registration)
    host, cards = node.host, node.smi.cards
    if len(cliques := {clique for card in cards if (clique := card.get("fabric/cliqueid"))}) > 1:
        yield FAIL, f"the GPUs are in different cliques: {listing(sorted(cliques))}"
    # Before Hopper, the GPUs do not say whether the manager has reached them.
    if host.glob("/dev/nvidia-nvswitch[0-9]*") and not any(card.get("fabric/state") for card in cards):
        state = host.run(*FABRIC_MANAGER).text.strip()
        yield (
            {"active": OK, "inactive": FAIL, "failed": FAIL}.get(state, UNKNOWN),
            f"the fabric manager is {state if state.isalpha() else 'not visible from here'}",
        )
    if host.glob("/dev/nvidia-nvswitch[0-9]*"):
        manager = re.search(r"\d+\.\d+(?:\.\d+)?", host.run("nv-fabricmanager", "--version").text)
        if manager and (driver := node.versions.get("nvidia_driver")) not in (None, manager[0]):
            yield FAIL, f"the fabric manager is version {manager[0]}, and the driver {driver}"
    channels = host.glob("/dev/nvidia-caps-imex-channels/channel*")
    if channels and not any(os.access(each, os.R_OK | os.W_OK) for each in channels):
        yield WARN, "no IMEX channel is writable"


def _registration(card: nvidia.NvidiaCard) -> Seen:
    if (state := card.get("fabric/state")) and state != "Not Supported":
        status = card.get("fabric/status")
        yield (
            (OK, "the fabric is set up")
            if (state, status) == ("Completed", "Success")
            else (FAIL, f"the fabric's state is {state} ({status or 'no status'})")
        )


CHECKS = (gpu_links, nvswitch_fabric)
