"""Asks AMD's tools about their GPUs: `rocm-smi`, or its successor `amd-smi` where that one gives no answer."""

import re
from dataclasses import dataclass, field
from typing import Any

from rankwise.core.documents import Documents
from rankwise.node.host import Host, Output

ROCM_SMI = (
    *("rocm-smi", "--showproductname", "--showfw", "--showbus", "--showvbios", "--showdriverversion"),
    *("--showtopotype", "--showmeminfo", "vram", "--json"),
)
# Each subcommand's options differ between versions and platforms, and with none it gives all that it has.
AMD_SMI = tuple(("amd-smi", subcommand, "--json") for subcommand in ("static", "firmware", "topology"))


@dataclass(frozen=True)
class ListedCard:
    address: str | None
    name: str | None
    architecture: str | None
    memory_bytes: int | None
    mec_firmware: int | None
    vbios: str | None


@dataclass(frozen=True)
class Listing:
    tool: str
    output: Output
    cards: list[ListedCard] = field(default_factory=list)
    driver: str | None = None
    link_types: list[str] = field(default_factory=list)  # one for each pair of cards


def ask(host: Host) -> Listing:
    first = _from_rocm_smi(host.run(*ROCM_SMI))
    if first.cards or first.output.hung:
        return first
    for command in AMD_SMI:
        host.start(*command)
    second = _from_amd_smi(*(host.run(*command) for command in AMD_SMI))
    return second if second.cards or first.output.missing else first


def _from_rocm_smi(output: Output) -> Listing:
    """Its keys have changed their case between versions, and warnings may stand before and after the JSON."""
    report: dict[str, Any] = next((document.value for document in Documents(output.text, amid_text=True)), {})
    tables = {
        name: {key.lower(): value for key, value in fields.items()}
        for name, fields in report.items()
        if isinstance(fields, dict)
    }
    cards = [
        ListedCard(
            address=(_text(fields, "pci bus") or "").lower() or None,
            name=_text(fields, "card series") or _text(fields, "device name"),
            architecture=_architecture(_text(fields, "gfx version")),
            memory_bytes=_number(fields, "vram total memory (b)"),
            mec_firmware=_number(fields, "mec firmware version"),
            vbios=_text(fields, "vbios version"),
        )
        for name, fields in tables.items()
        if name.startswith("card")
    ]
    system = tables.get("system", {})
    links = [str(value) for key, value in system.items() if "link type" in key]
    return Listing("rocm-smi", output, cards, _text(system, "driver version"), links)


def _from_amd_smi(static: Output, firmware: Output, topology: Output) -> Listing:
    """Any value, and any whole section, may be the text `N/A`."""
    mec_firmware = {
        index: _number(entry, "fw_version")
        for index, gpu in _by_gpu(firmware).items()
        for entry in _items(gpu, "fw_list")
        if _text(entry, "fw_id") == "CP_MEC1"
    }
    cards, driver = [], None
    for index, gpu in _by_gpu(static).items():
        # Its "MB" are of 2^20 bytes.
        memory_mb = _number(gpu, "vram", "size", "value") or _number(gpu, "vram", "vram_size_mb")
        card = ListedCard(
            address=(_text(gpu, "bus", "bdf") or "").lower() or None,
            name=_text(gpu, "asic", "market_name"),
            architecture=_architecture(_text(gpu, "asic", "target_graphics_version")),
            memory_bytes=memory_mb << 20 if memory_mb else None,
            mec_firmware=mec_firmware.get(index),
            vbios=_text(gpu, "ifwi", "part_number") or _text(gpu, "vbios", "part_number"),
        )
        cards.append(card)
        driver = driver or _text(gpu, "driver", "version") or _text(gpu, "driver", "driver_version")
    links = [
        _text(link, "link_type") or "UNKNOWN"
        for index, gpu in _by_gpu(topology).items()
        for link in _items(gpu, "links")
        if (_number(link, "gpu") or 0) > index
    ]
    return Listing("amd-smi", static, cards, driver, links)


def _by_gpu(output: Output) -> dict[int, Any]:
    """Its JSON is a list of the GPUs, which later versions put under `gpu_data`."""
    values = [document.value for document in Documents(output.text, amid_text=True)]
    gpus = [gpu for value in values for gpu in _items(value, "gpu_data") or [value]]
    return {index: gpu for gpu in gpus if (index := _number(gpu, "gpu")) is not None}


def _items(table: Any, key: str) -> list[Any]:
    items = table.get(key) if isinstance(table, dict) else None
    return items if isinstance(items, list) else []


def _text(value: Any, *path: str) -> str | None:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return str(value) if isinstance(value, str | int) and value not in ("", "N/A") else None


def _number(value: Any, *path: str) -> int | None:
    text = _text(value, *path) or ""
    return int(text) if text.isdecimal() and len(text) < 20 else None


def _architecture(text: str | None) -> str | None:
    """Some versions write the last digit of gfx90a in decimal."""
    found = re.match(r"gfx[0-9a-f]+", text or "")
    return {"gfx9010": "gfx90a"}.get(found[0], found[0]) if found else None
