"""RCCL's rule for HSA_NO_SCRATCH_RECLAIM. RCCL applies it to the first GPU, and this to each."""

from collections import defaultdict

from rankwise.core.text import numbered
from rankwise.node.amd import AmdCard
from rankwise.node.checks.definition import FAIL, OK, SKIPPED, UNKNOWN, WARN, Seen, check
from rankwise.node.node import Node
from rankwise.node.results import Status
from rankwise.node.software import numbers

_LEAST_HIP = (6, 4, 43484)
_LEAST_FIRMWARE = {"gfx942": 177, "gfx950": 24}
_FIRMWARE_MASK = 0x7FF  # RCCL's first check kept only these bits, and later ones keep all
_GFX90A_WANTS_IT_FROM = (7, 13)


@check(
    "With an older runtime or firmware, RCCL is slow or refuses to start unless it is exactly 1. Where it is not "
    "needed, it wastes GPU memory.",
    "Set HSA_NO_SCRATCH_RECLAIM=1, or upgrade to HIP 6.4.43484 and MEC firmware 177 (gfx942) or 24 (gfx950).",
)
def hsa_no_scratch_reclaim(node: Node) -> Seen:
    yield SKIPPED, "there is no AMD GPU"
    if node.has_amd and not node.rocm.cards:
        yield UNKNOWN, node.rocm.problem or ""
    value, found = node.host.environment.get("HSA_NO_SCRATCH_RECLAIM"), defaultdict(list)
    for index, card in enumerate(node.rocm.cards):
        found[_judge(card, value, node.versions.get("hip"), node.versions.get("rocm"))].append(index)
    yield from ((status, f"on {numbered('GPU', indexes)}, {text}") for (status, text), indexes in found.items())


def _judge(card: AmdCard, value: str | None, hip: str | None, rocm: str | None) -> tuple[Status, str]:
    least, raw, runtime = _LEAST_FIRMWARE.get(card.architecture or ""), card.mec_firmware, numbers(hip)
    state = "it is not set" if value is None else f"it is {value!r}, and only 1 counts"
    if least is None:
        if value == "1":
            return OK, "it is 1"
        if card.architecture is None:
            return UNKNOWN, f"{state}, and the architecture cannot be read"
        if card.architecture == "gfx90a" and (runtime or numbers(rocm) or ()) >= _GFX90A_WANTS_IT_FROM:
            return WARN, f"{state}. From ROCm 7.13 on, small collectives on gfx90a are then several times slower"
        return OK, f"{card.architecture} does not need it"
    masked = "" if raw is None or raw == raw & _FIRMWARE_MASK else f" ({raw & _FIRMWARE_MASK} in its low 11 bits)"
    has = f"{card.architecture} has HIP {hip or 'unknown'} and MEC firmware {'unknown' if raw is None else raw}{masked}"
    # Without its patch number, a runtime of 6.4 may be on either side of the bar.
    known = runtime is not None and (len(runtime) > 2 or runtime[:2] != _LEAST_HIP[:2])
    too_old = (known and (runtime or ()) < _LEAST_HIP) or (raw is not None and raw < least)
    settled = known and raw is not None and raw & _FIRMWARE_MASK >= least
    if value == "1":
        return OK, f"it is 1, and can go: {has}" if settled and not too_old else "it is 1"
    if too_old:
        return FAIL, f"{state}, and {has}"
    if known and raw is not None and not settled:
        return WARN, f"{state}, and {has}, which some builds of RCCL take as too old"
    return (OK, f"it is not needed: {has}") if settled else (UNKNOWN, f"{state}, and {has}")
