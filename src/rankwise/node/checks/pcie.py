"""The PCIe paths of the GPUs and RDMA NICs: their links' width and speed, and what diverts traffic between them."""

import re
from pathlib import Path

from rankwise.core.text import listing
from rankwise.node.checks.definition import FAIL, OK, SKIPPED, UNKNOWN, WARN, Seen, check
from rankwise.node.checks.gpus import on_each_nvidia_card
from rankwise.node.host import Host
from rankwise.node.node import Node
from rankwise.node.nvidia import NvidiaCard

LSPCI = ("lspci", "-vvv")
_ADDRESS = re.compile(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}):[0-9a-f]{2}\.[0-7]")
_NO_PEERS = "there is one GPU and no RDMA device, so there is no traffic between devices"
# Boards and clouds often wire a card of 16 lanes with 8, but hardly ever with fewer.
_FEWEST_WIRED_SHARE = 0.5
_JOINED_BY_NVLINK = re.compile("GH200|GB[23]00")  # these do not reach their host over PCIe
_FULL_SPEED_STATES = ("P0", "P1", "P2")


@check(
    "Copies to and from the host, and traffic to other GPUs or the network, slow down in proportion.",
    "Reseat the card and its riser, and restart the node. If the slot has no more lanes, move the card.",
)
def pcie_links(node: Node) -> Seen:
    yield SKIPPED, "there is no GPU or RDMA device whose link can be read"
    yield from on_each_nvidia_card(node, lambda card: _nvidia_link(node, card))
    if node.virtual:  # a guest's bridges are emulated, and so are their widths
        return
    for name, folder in _devices(node).items():
        # Of a card that nvidia-smi describes, only the links further up are left.
        is_described = any(card.describe().address == folder.name and _widths(card) for card in node.smi.cards)
        for lower, upper in _links(folder)[is_described:]:
            width, most = node.host.number(lower / "current_link_width"), _most_lanes(node.host, lower, upper)
            if width and most and width < most:
                where = name if lower == folder else f"{lower.name}, on the way to {name},"
                yield FAIL, f"the link of {where} has {width} of {most} lanes"
            elif width and most:
                yield OK, "every link that can be read has all its lanes"


def _devices(node: Node) -> dict[str, Path]:
    """Without AMD's Radeon cards, which give up lanes while they are idle."""
    radeons = {card.address for card in node.rocm.cards if not (card.architecture or "").startswith("gfx9")}
    devices = {
        f"the GPU at {folder.name}": folder.resolve()
        for folder, vendor in node.pci_gpus.items()
        if vendor != "intel" and folder.name not in radeons
    }
    return devices | {port.parents[1].name: (port.parents[1] / "device").resolve() for port in node.rdma_ports.values()}


def _links(device: Path) -> list[tuple[Path, Path]]:
    """The two ends of each link from a device up to its root port. A switch's own two ports have no link between."""
    path = [folder for folder in (device, *device.parents) if _ADDRESS.fullmatch(folder.name)]
    return list(zip(path[::2], path[1::2], strict=False))


def _most_lanes(host: Host, *ends: Path) -> int:
    """0 if either end does not say."""
    return min(host.number(end / "max_link_width") or 0 for end in ends)


def _link_figure(card: NvidiaCard, pattern: str) -> int | None:
    found = re.fullmatch(r"(\d{1,2})x?", card.get(f"pci/(pci)?gpulinkinfo/{pattern}") or "")
    return int(found[1]) if found else None


def _widths(card: NvidiaCard) -> tuple[int, int] | None:
    width, most = (_link_figure(card, f"linkwidths?/{name}(linkwidth)?") for name in ("current", "max"))
    return (width, most) if width and most else None


def _nvidia_link(node: Node, card: NvidiaCard) -> Seen:
    model, widths = card.get("productname") or "", _widths(card)
    if not widths or _JOINED_BY_NVLINK.search(model):
        return
    width, most = widths
    lanes = f"the link has {width} of {most} lanes"
    links = [] if node.virtual else _links(node.host.path(f"/sys/bus/pci/devices/{card.describe().address}").resolve())
    slot = _most_lanes(node.host, *links[0]) if links else 0
    alike = [_widths(other) for other in node.smi.cards if other.get("productname") == model]
    if width >= most:
        yield OK, lanes
    elif width == slot:
        yield OK if width >= _FEWEST_WIRED_SHARE * most else WARN, f"{lanes}, which is all that the slot has,"
    elif width < slot or width < _FEWEST_WIRED_SHARE * most:
        yield FAIL, lanes
    elif any(other and other[0] > width for other in alike):
        yield WARN, f"{lanes}, and fewer than on other GPUs,"
    else:
        yield OK if node.virtual else UNKNOWN, f"{lanes}, and the slot may have no more,"
    speed, top = (_link_figure(card, f"pciegen(eration)?/{name}(linkgen)?") for name in ("current", "max"))
    is_idle = card.get("utilization/gpu(util)?") in (None, "0 %")
    if speed and top and speed < top and not is_idle and card.get("performancestate") in _FULL_SPEED_STATES:
        yield WARN, f"under load, the link is at generation {speed} of {top}"


def _has_peers(node: Node) -> bool:
    return bool(node.rdma_ports) or max(len(node.pci_gpus), len(node.smi.cards), len(node.rocm.cards)) != 1


@check(
    "Traffic between GPUs and NICs then detours through the CPU, and is slow or hangs.",
    "Turn ACS off at those ports, in the BIOS or with setpci. Reading it needs root.",
)
def pci_acs(node: Node) -> Seen:
    if not node.has_gpus or node.virtual:
        yield SKIPPED, "a virtual machine needs ACS" if node.has_gpus else "there is no GPU"
        return
    if not _has_peers(node):
        yield SKIPPED, _NO_PEERS
        return
    output = node.host.run(*LSPCI)
    if output.problem or "Capabilities: [" not in output.text or "<access denied>" in output.text:
        yield UNKNOWN, output.problem or "lspci shows ACS only to root"
        return
    devices = re.split(r"\n(?=\S)", output.text.strip())
    ports = [text for text in devices if re.search(r"(Root|Downstream|Upstream) Port", text)]
    addresses = [folder.name for folder in (*node.pci_gpus, *_devices(node).values())]
    addresses += [gpu.address or "" for gpu in node.inventory.gpus]
    if any(_leads_to(port, addresses) for port in ports):  # ACS on the way to a disk does no harm
        ports = [port for port in ports if _leads_to(port, addresses) is not False]
    on = [port.split()[0] for port in ports if re.search(r"ACSCtl:.*(SrcValid|ReqRedir|CmpltRedir)\+", port)]
    yield (WARN, f"ACS is on at {listing(on)}") if on else (OK, "ACS is off on the way to every GPU and RDMA device")


def _leads_to(port: str, addresses: list[str]) -> bool | None:
    """None if lspci does not say which buses are below the port."""
    own, below = _ADDRESS.match(port), re.search(r"secondary=([0-9a-f]{2}), subordinate=([0-9a-f]{2})", port)
    if not (own and below):
        return None
    places = [place for address in addresses if (place := _ADDRESS.fullmatch(address))]
    same_domain = [place for place in places if int(place[1] or "0", 16) == int(own[1] or "0", 16)]
    return any(below[1] <= place[2] <= below[2] for place in same_domain)


@check(
    "When the IOMMU translates the traffic between devices, collectives can hang or crawl.",
    "Add iommu=pt to the kernel's command line. With NVIDIA's GPUs you can also turn the IOMMU off.",
)
def iommu(node: Node) -> Seen:
    host, inventory = node.host, node.inventory
    # NVIDIA's Arm hosts are built to run with theirs on.
    if not node.has_gpus or node.virtual or "cray" in inventory.kernel or inventory.machine == "aarch64":
        yield SKIPPED, "it concerns GPUs on bare metal, other than Cray's and Arm's"
        return
    if not node.has_amd and not _has_peers(node):
        yield SKIPPED, _NO_PEERS
        return
    groups = [folder / "iommu_group" for folder in node.pci_gpus if host.exists(folder / "iommu_group")]
    groups = groups or host.glob("/sys/kernel/iommu_groups/*")
    # What the kernel does counts for more than what it was asked. Old kernels do not say.
    kinds = {host.read(group / "type") for group in groups} - {None}
    command_line = host.read("/proc/cmdline")
    options = set((command_line or "").split())
    if kinds & {"DMA", "DMA-FQ"}:
        yield WARN, "the IOMMU translates the GPUs' traffic"
    elif kinds == {"identity"} or options & {"iommu=pt", "iommu.passthrough=1"}:
        yield OK, "the IOMMU passes traffic through"
    elif command_line is None:
        yield UNKNOWN, "/proc/cmdline cannot be read"
    elif options & {"iommu=off", "amd_iommu=off", "intel_iommu=off"} and not groups:
        recent = any(card.architecture in ("gfx942", "gfx950") for card in node.rocm.cards)
        yield (WARN, "the IOMMU is off, and MI300 and later want it on") if recent else (OK, "the IOMMU is off")
    elif node.has_amd or groups or options & {"intel_iommu=on", "amd_iommu=on"}:
        yield WARN, "the kernel was started without iommu=pt"
    else:
        yield OK, "the IOMMU is off"


CHECKS = (pcie_links, pci_acs, iommu)
