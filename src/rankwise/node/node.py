"""One node as the checks see it. Each thing is read once, when first needed."""

import json
import os
import platform
import re
import socket
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from rankwise.core.settings import communication_settings
from rankwise.node import amd, amd_tools, nvidia, software
from rankwise.node.host import Host
from rankwise.node.results import Gpu, Inventory, Nic

_VENDORS = {"0x10de": "nvidia", "0x1002": "amd", "0x8086": "intel"}
_GPU_CLASSES = ("0x0300", "0x0302", "0x0380", "0x1200")
_ERROR_COUNTERS = (
    "counters/symbol_error",
    "counters/link_error_recovery",
    "counters/link_downed",
    "hw_counters/packet_seq_err",
    "hw_counters/local_ack_timeout_err",
)


class Node:
    def __init__(self, host: Host, torch: Path | None, expected_gpus: int | None = None) -> None:
        self.host, self.torch, self.expected_gpus = host, torch, expected_gpus
        host.start(*nvidia.QUERY)
        host.start(*amd_tools.ROCM_SMI)
        self.first_errors, self.first_errors_at = self.link_errors(), time.monotonic()

    @cached_property
    def smi(self) -> nvidia.Smi:
        return nvidia.query(self.host)

    @cached_property
    def rocm(self) -> amd.Rocm:
        return amd.query(self.host)

    @cached_property
    def pci_gpus(self) -> dict[Path, str]:
        """Their vendors, by folder, whether or not a driver answers. Those handed to a guest are left out."""
        host = self.host
        folders = [
            each
            for each in host.glob("/sys/bus/pci/devices/*")
            if (host.read(each / "class") or "").startswith(_GPU_CLASSES)
        ]
        own = [each for each in folders if (each / "driver").resolve().name != "vfio-pci"]
        return {each: _VENDORS[vendor] for each in own if (vendor := host.read(each / "vendor") or "") in _VENDORS}

    @cached_property
    def has_nvidia(self) -> bool:
        return (
            "nvidia" in self.pci_gpus.values() or not self.smi.output.missing or self.host.exists("/proc/driver/nvidia")
        )

    @cached_property
    def has_amd(self) -> bool:
        return "amd" in self.pci_gpus.values() or bool(self.rocm.cards) or not self.rocm.output.missing

    @property
    def has_gpus(self) -> bool:
        return self.has_nvidia or self.has_amd

    @cached_property
    def virtual(self) -> bool:
        return bool(re.search(r"^flags.*\bhypervisor\b", self.host.read("/proc/cpuinfo") or "", re.MULTILINE))

    @cached_property
    def several_hosts(self) -> bool:
        """Whether a launcher says that this is part of a job on several."""

        def number(name: str) -> int:
            return (software.numbers(self.host.environment.get(name)) or (0,))[0]

        counts = ("SLURM_NNODES", "SLURM_JOB_NUM_NODES", "GROUP_WORLD_SIZE", "NNODES", "PET_NNODES")
        return any(number(name) > 1 for name in counts) or number("WORLD_SIZE") > number("LOCAL_WORLD_SIZE") > 0

    @cached_property
    def settings(self) -> dict[str, str]:
        """The environment, over NCCL's configuration files."""
        environment = self.host.environment
        found: dict[str, str] = {}
        own = environment.get("NCCL_CONF_FILE") or f"{environment.get('HOME', '')}/.nccl.conf"
        for name in ("/etc/nccl.conf", "/etc/rccl.conf", own):
            found |= dict(re.findall(r"^(\w+)=(.*?)\s*$", self.host.read(name) or "", re.MULTILINE))
        return found | dict(environment)

    @cached_property
    def versions(self) -> dict[str, str]:
        loaded = re.search(r"Kernel Module.*? (\d+\.[\d.]+)", self.host.read("/proc/driver/nvidia/version") or "")
        drivers = {
            "nvidia_driver": self.smi.top.get("driverversion") or (loaded and loaded[1]),
            "cuda_driver": self.smi.top.get("cudaversion"),
            "amd_driver": self.rocm.driver,
        }
        return {name: version for name, version in drivers.items() if version} | software.versions(
            self.host, self.torch
        )

    @cached_property
    def rdma_ports(self) -> dict[str, Path]:
        return {
            f"{each.parents[1].name}:{each.name}": each for each in self.host.glob("/sys/class/infiniband/*/ports/*")
        }

    def link_errors(self) -> dict[tuple[str, str], int]:
        values = {
            (port, name): self.host.number(folder / name)
            for port, folder in self.rdma_ports.items()
            for name in _ERROR_COUNTERS
        }
        return {(port, name.partition("/")[2]): value for (port, name), value in values.items() if value is not None}

    @cached_property
    def interfaces(self) -> dict[str, bool]:
        """Whether each is up. Loopback and tunnels say `unknown` when they are."""
        states = {each.parent.name: self.host.read(each) for each in self.host.glob("/sys/class/net/*/operstate")}
        return {name: state in ("up", "unknown") for name, state in states.items()}

    @cached_property
    def inventory(self) -> Inventory:
        host = self.host
        model = re.search(r"^(?:model name|Model|CPU part)\s*: (.+)$", host.read("/proc/cpuinfo") or "", re.MULTILINE)
        memory = re.search(r"MemTotal:\s+(\d+) kB", host.read("/proc/meminfo") or "")
        on_mac = platform.system() == "Darwin"
        if on_mac:
            cpu, _, size = (
                host.run("sysctl", "-n", "machdep.cpu.brand_string", "hw.memsize").text.strip().partition("\n")
            )
        return Inventory(
            host=host.read("/proc/sys/kernel/hostname") or socket.gethostname(),
            system=platform.system(),
            kernel=host.read("/proc/sys/kernel/osrelease") or platform.release(),
            machine=platform.machine(),
            cpu=cpu if on_mac else model[1] if model else None,
            cores=len(host.glob("/sys/devices/system/cpu/cpu[0-9]*")) or os.cpu_count(),
            numa_nodes=len(host.glob("/sys/devices/system/node/node[0-9]*")) or None,
            memory_bytes=int(size) if on_mac and size.isdecimal() else int(memory[1]) << 10 if memory else None,
            gpus=(*self._gpus(), *(self._apple_gpus() if on_mac else ())),
            nics=tuple(self._nics()),
            versions=self.versions,
            settings=communication_settings(self.settings),
        )

    def _gpus(self) -> list[Gpu]:
        gpus = [*(card.describe() for card in self.smi.cards), *(card.describe() for card in self.rocm.cards)]
        described = {gpu.vendor for gpu in gpus}
        return gpus + [
            Gpu(vendor, f"PCI device {self.host.read(folder / 'device')}", folder.name)
            for folder, vendor in self.pci_gpus.items()
            if vendor not in described
        ]

    def _apple_gpus(self) -> list[Gpu]:
        with suppress(ValueError, LookupError, TypeError):
            displays = json.loads(self.host.run("system_profiler", "-json", "SPDisplaysDataType").text)
            return [Gpu("apple", str(each["sppci_model"])) for each in displays["SPDisplaysDataType"]]
        return []

    def _nics(self) -> list[Nic]:
        host, nics = self.host, []
        for name, up in self.interfaces.items():
            if host.exists(f"/sys/class/net/{name}/device"):
                speed = host.number(f"/sys/class/net/{name}/speed") or 0
                nics.append(Nic(name, "ethernet", up, speed / 1000 if speed > 0 else None))
        for name, folder in self.rdma_ports.items():
            state, physical = host.read(folder / "state"), host.read(folder / "phys_state")
            rate = re.match(r"\d{1,9}(?:\.\d+)?", host.read(folder / "rate") or "")
            known = re.fullmatch(r"\d: [A-Z_]+", state or "")
            active = (
                None
                if not (state and known)
                else state.endswith("ACTIVE") and (not physical or physical.endswith("LinkUp"))
            )
            layer, firmware = host.read(folder / "link_layer") or "unknown", host.read(folder.parents[1] / "fw_ver")
            nics.append(Nic(name, layer.lower(), active, float(rate[0]) if rate else None, firmware, rdma=True))
        return nics
