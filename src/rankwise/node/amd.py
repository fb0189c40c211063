"""Reads AMD's GPUs from sysfs, and from their tools what that lacks."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from rankwise.node.amd_tools import ListedCard, ask
from rankwise.node.host import Host, Output
from rankwise.node.results import Gpu

# For where neither the kernel nor the tool names the architecture.
_ARCHITECTURES = {"MI100": "gfx908", "MI2[15]0": "gfx90a", "MI3(00|08|25)": "gfx942", "MI35[05]": "gfx950"}


@dataclass
class AmdCard:
    address: str | None
    folder: Path | None = None  # in sysfs
    name: str | None = None
    architecture: str | None = None
    memory_bytes: int | None = None
    mec_firmware: int | None = None
    firmware: dict[str, str] = field(default_factory=dict)

    def describe(self) -> Gpu:
        mec = {} if self.mec_firmware is None else {"mec": str(self.mec_firmware)}
        return Gpu("amd", self.name, self.address, self.architecture, self.memory_bytes, self.firmware | mec)


@dataclass(frozen=True)
class Rocm:
    tool: str
    output: Output
    cards: list[AmdCard]
    driver: str | None
    link_types: list[str]  # between each two cards
    problem: str | None


def query(host: Host) -> Rocm:
    cards, listing = _from_sysfs(host), ask(host)
    known = len(cards)
    for index, listed in enumerate(listing.cards):
        in_order = cards[index] if index < known and not (listed.address and cards[index].address) else None
        card = next((card for card in cards if listed.address and card.address == listed.address), in_order)
        if card is None:
            cards.append(card := AmdCard(listed.address))
        _complete(card, listed)
    for card in cards:
        named = (gfx for model, gfx in _ARCHITECTURES.items() if re.search(model, card.name or ""))
        card.architecture = card.architecture or next(named, None)
    driver = host.read("/sys/module/amdgpu/version") or listing.driver
    problem = listing.output.problem or (None if listing.cards else f"{listing.tool}'s output cannot be understood")
    return Rocm(listing.tool, listing.output, cards, driver, listing.link_types, problem)


def _complete(card: AmdCard, listed: ListedCard) -> None:
    card.name = card.name or listed.name
    card.architecture = card.architecture or listed.architecture
    card.memory_bytes = card.memory_bytes or listed.memory_bytes
    card.mec_firmware = card.mec_firmware or listed.mec_firmware
    if listed.vbios:
        card.firmware.setdefault("vbios", listed.vbios)


def _from_sysfs(host: Host) -> list[AmdCard]:
    nodes = [
        dict(re.findall(r"^(\w+) (\d{1,20})$", host.read(path) or "", re.MULTILINE))
        for path in host.glob("/sys/class/kfd/kfd/topology/nodes/*/properties")
    ]
    nodes = [node for node in nodes if int(node.get("gfx_target_version", 0))]
    by_address = {_address(node): node for node in nodes}
    cards = []
    for folder in host.glob("/sys/class/drm/card*/device"):
        if re.fullmatch(r"card\d+", folder.parent.name) and host.read(folder / "vendor") == "0x1002":
            address = folder.resolve().name if re.fullmatch(r"[0-9a-f:.]{12,}", folder.resolve().name) else None
            renders = {path.name for path in host.glob("drm/renderD*", folder)}
            node = by_address.get(address) or next(
                (each for each in nodes if f"renderD{each.get('drm_render_minor')}" in renders), {}
            )
            card = AmdCard(address, folder, host.read(folder / "product_name") or None, _architecture(node))
            card.memory_bytes = host.number(folder / "mem_info_vram_total")
            card.mec_firmware = (
                host.number(folder / "fw_version/mec_fw_version", 16) or int(node.get("fw_version", 0)) or None
            )
            card.firmware = {"vbios": vbios} if (vbios := host.read(folder / "vbios_version")) else {}
            cards.append(card)
    if len(kinds := {_architecture(node) for node in nodes}) == 1 and len(nodes) >= len(cards):
        for card in cards:
            card.architecture = card.architecture or min(kinds, key=str)
    return cards or [
        AmdCard(_address(node), None, None, _architecture(node), None, int(node.get("fw_version", 0)) or None)
        for node in nodes
    ]


def _address(node: dict[str, str]) -> str | None:
    if "location_id" not in node:
        return None
    place = int(node["location_id"])
    return f"{int(node.get('domain', 0)):04x}:{place >> 8:02x}:{place >> 3 & 31:02x}.{place & 7}"


def _architecture(node: dict[str, str]) -> str | None:
    target = int(node.get("gfx_target_version", 0))
    return f"gfx{target // 10_000}{target // 100 % 100:x}{target % 100:x}" if target else None
