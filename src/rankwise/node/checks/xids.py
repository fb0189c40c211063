"""The NVIDIA driver's Xid errors in the kernel's log, and which of them a reset has cleared since.

A reset by `nvidia-smi` leaves no line in that log, so the GPU's present state is evidence too.
"""

import re

from rankwise.core.text import listing
from rankwise.node.checks.definition import FAIL, OK, SKIPPED, UNKNOWN, WARN, Seen, check
from rankwise.node.checks.gpus import UNCORRECTABLE
from rankwise.node.node import Node
from rankwise.node.nvidia import NvidiaCard

# Xid 63 only tells of a row that was marked for remapping, and `gpu_health` sees whether that is still pending.
FATAL_XIDS = frozenset({48, 62, 64, 74, 79, 95, 119, 120, 140, 143})
_CONTAINED_ERROR = 94  # it ends the job that met it, and leaves the GPU usable
_COUNTED_XIDS = frozenset({48, 94, 95})  # each of these adds to the GPU's uncorrectable errors
_RECOVERY_ACTION = 154

_XID = re.compile(r"NVRM: Xid \((?:PCI:)?(?P<address>[^)]{1,40})\): (?P<xid>\d{1,4})\b")
_NO_ACTION_LEFT = re.compile(r"to 0x0 \(None\)")
_DRIVER_LOADED = re.compile(r"NVRM: loading NVIDIA")
_RESET_BY_NVSENTINEL = re.compile(r"GPU reset executed: (GPU-[\w-]+)(?:, success: true)?\s*$")


@check(
    "These Xids mean faulty memory or firmware, a faulty link or a lost GPU.",
    "Drain the node, and reset the GPU or restart the node. To check this without root, run: "
    "sudo dmesg | rankwise logs -",
)
def xid_errors(node: Node) -> Seen:
    if not node.has_nvidia:
        yield SKIPPED, "there is no NVIDIA GPU"
        return
    output = node.host.run("dmesg")
    if output.problem or not output.text.strip():
        yield UNKNOWN, f"the kernel's log cannot be read: {output.problem or 'it is empty'}"
        return
    # An Xid's address lacks the function: 0000:3b:00.
    cards = {(card.describe().address or "").partition(".")[0]: card for card in node.smi.cards}
    fatal, unconfirmed, contained, history = [], [], [], []
    for (address, xid), is_cleared in _xids(output.text, cards).items():
        card, text = cards.get(address), f"Xid {xid} at {address}"
        if card and (is_cleared or (xid in _COUNTED_XIDS and _counts_were_reset(card))):
            history.append(text)
        elif xid == _CONTAINED_ERROR:
            contained.append(address)
        elif card and card.get("gpurecoveryaction") == "None":
            unconfirmed.append(text)
        else:
            fatal.append(text)
    if fatal:
        yield FAIL, f"with no sign of a reset since: {listing(fatal)}"
    if unconfirmed:
        yield WARN, f"the log has {listing(unconfirmed)}, but the driver now asks for no reset, as it would after one"
    if contained:
        yield WARN, f"a contained memory error (Xid 94) at {listing(contained)}"
    yield OK, f"only from before a reset: {listing(history)}" if history else "no fatal Xid in the kernel's log"


def _xids(log: str, cards: dict[str, NvidiaCard]) -> dict[tuple[str, int], bool]:
    """Each GPU's Xids that matter, and whether a later line says that the GPU was reset."""
    by_uuid = {card.get("(gpu)?uuid"): address for address, card in cards.items()}
    last_line: dict[tuple[str, int], int] = {}
    reset_line: dict[str | None, int] = {}
    loaded_line = 0
    for number, line in enumerate(log.splitlines(), 1):
        if found := _XID.search(line):
            address, xid = found["address"].lower().partition(".")[0], int(found["xid"])
            if xid in FATAL_XIDS or xid == _CONTAINED_ERROR:
                last_line[address, xid] = number
            elif xid == _RECOVERY_ACTION and _NO_ACTION_LEFT.search(line):
                reset_line[address] = number
        elif found := _RESET_BY_NVSENTINEL.search(line):
            reset_line[by_uuid.get(found[1])] = number
        elif _DRIVER_LOADED.search(line):
            loaded_line = number
    return {key: number < max(loaded_line, reset_line.get(key[0], 0)) for key, number in last_line.items()}


def _counts_were_reset(card: NvidiaCard) -> bool:
    """Without persistence mode, the counts also go back to 0 whenever the GPU falls idle."""
    return card.get("persistencemode") == "Enabled" and set(card.raw(UNCORRECTABLE)) == {"0"}
