"""A host built in a folder: its /sys and /proc, and stand-ins for its tools."""

import shlex
import shutil
from pathlib import Path

from rankwise.node.api import examine_node
from rankwise.node.host import Host
from rankwise.node.node import Node

NVIDIA_CARD = """
GPU 00000000:{bus:02X}:00.0
    Product Name                          : NVIDIA H100
    VBIOS Version                         : 96.00.74
    Persistence Mode                      : Disabled
    GPU UUID                              : GPU-{bus}
    PCI
        Bus Id                            : 00000000:{bus:02X}:00.0
        GPU Link Info
            PCIe Generation
                Max                       : 5
                Current                   : 5
            Link Width
                Max                       : 16x
                Current                   : 16x
    Performance State                     : P0
    Utilization
        Gpu                               : 0 %
    Clocks Event Reasons
        SW Power Cap                      : Not Active
        HW Slowdown                       : Not Active
            HW Thermal Slowdown           : Not Active
        SW Thermal Slowdown               : Not Active
    MIG Mode
        Pending                           : Yes
    ECC Errors
        Volatile
            DRAM Uncorrectable            : 0
        Aggregate
            DRAM Uncorrectable            : 3
    Remapped Rows
        Pending                           : No
        Remapping Failure Occurred        : No
    Fabric
        State                             : Completed
        Status                            : Success
        CliqueId                          : 1
"""


class Tree(Host):
    def __init__(self, root, timeout_s=20):
        super().__init__(root, {"PATH": str(root / "bin")}, timeout_s)
        self.limits = {"MEMLOCK": float("inf"), "STACK": 8 << 20, "NOFILE": 131_072}
        self.cores, self.addresses, self.answers, self.expected_gpus = {0, 1, 2, 3}, ["10.0.0.5"], {}, None
        self.write(
            {
                "proc/cpuinfo": "model name\t: Xeon\nflags\t: fpu",
                "proc/meminfo": "MemTotal: 1048576 kB",
                "dev/shm/a": "",
            }
        )
        self.write(
            {"proc/sys/kernel/hostname": "node1", "proc/sys/kernel/osrelease": "6.8.0", "proc/cmdline": "iommu=pt"}
        )
        self.write({"proc/sys/kernel/numa_balancing": 0, "sys/class/net/lo/operstate": "unknown"})
        self.write(
            {
                "sys/class/net/eth0/operstate": "up",
                "sys/class/net/eth0/device/a": "",
                "sys/class/net/eth1/operstate": "down",
            }
        )
        self.write({f"sys/devices/system/node/node{number}/a": "" for number in (0, 1)})

    def limit(self, name):
        return self.limits[name]

    def usable_cores(self):
        return self.cores

    def own_addresses(self):
        return self.addresses

    def write(self, files):
        """None removes a file."""
        for name, text in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink() if text is None else path.write_text(f"{text}\n")
        return self

    def tool(self, name, script):
        self.write({f"bin/{name}": f"#!/bin/sh\n{script}"})
        (self.root / "bin" / name).chmod(0o755)
        return self

    def answer(self, command, text):
        name, _, arguments = command.partition(" ")
        own = self.answers.setdefault(name, {})
        own[arguments or "*"] = text
        for number, each in enumerate(own.values()):
            self.write({f"answers/{name}{number}": each})
        cases = [
            f"{key if key == '*' else shlex.quote(key)}) {shutil.which('cat')} {self.root}/answers/{name}{number};;"
            for number, key in enumerate(own)
        ]
        return self.tool(name, f'case "$*" in {" ".join(cases)} *) exit 2;; esac')

    def edit(self, command, old, new):
        """Changes the last place in a tool's answer."""
        name, _, arguments = command.partition(" ")
        before, found, after = self.answers[name][arguments or "*"].rpartition(old)
        assert found
        return self.answer(command, before + new + after)

    def pci_gpu(self, bus, vendor):
        device = f"sys/bus/pci/devices/0000:{bus:02x}:00.0"
        near = "0-1" if bus % 2 else "2,3"
        self.write({f"{device}/class": "0x030200", f"{device}/vendor": vendor, f"{device}/local_cpulist": near})
        return device

    def nvidia(self):
        for bus in (1, 2):
            self.pci_gpu(bus, "0x10de")
        cards = "".join(NVIDIA_CARD.format(bus=bus) for bus in (1, 2))
        self.answer("nvidia-smi -q", f"Driver Version : 570.1\nAttached GPUs : 2{cards}")
        for option, line in (("--status", "26.5 GB/s"), ("-e", "CRC Errors: 0")):
            self.answer(
                f"nvidia-smi nvlink {option}",
                "".join(f"GPU {gpu}: H100\n\t Link 0: {line}\n\t Link 1: {line}\n" for gpu in (0, 1)),
            )
        self.answer("nvidia-smi topo -p2p r", " \t\x1b[4mGPU0\tGPU1\t\x1b[0m\n GPU0\tX\tOK\t\n GPU1\tOK\tX\t\n")
        self.answer("dmesg", "NVRM: Xid (PCI:0000:01:00): 13, pid=1")
        self.answer(
            "lspci", "00:01.0 Bridge\n\tCapabilities: [68] Express Downstream Port\n\t\tACSCtl:\tSrcValid- TransBlk-"
        )
        self.write(
            {"proc/modules": "nvidia_peermem 16384 0", "proc/driver/nvidia/version": "UNIX Kernel Module  570.1"}
        )
        return self.write({"torch/version.py": "__version__ = '2.13.0'\ncuda: Optional[str] = '12.8'\nhip = None"})

    def amd(self, cards=((90402, 177),), hip="6.4.43484-abc"):
        for index, (target, firmware) in enumerate(cards):
            device = self.pci_gpu(index + 1, "0x1002")
            (card := self.root / f"sys/class/drm/card{index}").mkdir(parents=True)
            (card / "device").symlink_to(self.root / device)
            self.write({f"{device}/ras/umc_err_count": "ue: 0\nce: 4"})
            self.write({f"{device}/fw_version/mec_fw_version": "" if firmware is None else f"0x{firmware:08x}"})
            properties = f"gfx_target_version {target}\nlocation_id {index + 1 << 8}\ndomain 0"
            self.write({f"sys/class/kfd/kfd/topology/nodes/{len(cards) - index}/properties": properties})
        return self.write(
            {"torch/version.py": f"__version__ = '2.13.0'\nhip = {hip!r}", "torch/lib/libamdhip64.so": ""}
        )

    def rdma(self, layer="InfiniBand"):
        for device in ("mlx5_0", "mlx5_1"):
            files = {
                "state": "4: ACTIVE",
                "phys_state": "5: LinkUp",
                "rate": "400 Gb/sec (4X NDR)",
                "link_layer": layer,
            }
            files |= {"counters/symbol_error": 7, "gid_attrs/types/0": "IB/RoCE v1", "gid_attrs/types/3": "RoCE v2"}
            self.write({f"sys/class/infiniband/{device}/ports/1/{name}": text for name, text in files.items()})
        return self

    def set(self, **variables):
        self.environment |= variables
        return self

    def node(self):
        self._runs.clear()
        return Node(self, Path(self.root, "torch"), self.expected_gpus)

    def examine(self):
        return examine_node(self.node())

    def checks(self):
        return {check.id: check for check in self.examine().checks}
