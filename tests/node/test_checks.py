import json
import os
import platform
import shutil
import time
from pathlib import Path

import msgspec
import pytest

from rankwise.node.api import CHECKS
from rankwise.node.checks import network
from rankwise.node.saved import compare_nodes

PUBLIC = Path(os.environ.get("RANKWISE_TEST_DATA", Path(__file__).parents[3] / "shared" / "data")) / "node"
published = pytest.mark.skipif(not PUBLIC.is_dir(), reason="set RANKWISE_TEST_DATA to a folder of public samples")
PORT, QUERY = "sys/class/infiniband/mlx5_1/ports/1", "nvidia-smi -q"


def nccl(tree, *version):
    lines = [f"#define NCCL_{name} {number}" for name, number in zip(("MAJOR", "MINOR", "PATCH"), version, strict=True)]
    return tree.write({"usr/include/nccl.h": "\n".join(lines)})


def troubles(tree):
    return {name: check.status for name, check in tree.checks().items() if check.status not in ("ok", "skipped")}


def test_a_healthy_node_passes_and_has_its_inventory(tree):
    assert troubles(tree.nvidia().rdma()) == {}
    own = tree.examine().inventory
    assert (own.host, own.cpu, own.memory_bytes, own.numa_nodes) == ("node1", "Xeon", 1 << 30, 2)
    assert [(gpu.name, gpu.address, gpu.firmware) for gpu in own.gpus][1] == (
        "NVIDIA H100",
        "0000:02:00.0",
        {"vbios": "96.00.74"},
    )
    assert [(nic.name, nic.gbit_per_s) for nic in own.nics] == [("eth0", None), ("mlx5_0:1", 400), ("mlx5_1:1", 400)]
    assert (own.versions["nvidia_driver"], own.versions["cuda"], own.versions["torch"]) == ("570.1", "12.8", "2.13.0")


FAULTS = [
    ("locked_memory", "fail", lambda tree: tree.limits.update(MEMLOCK=65536)),
    ("shared_memory", "warn", lambda tree: tree.write({"dev/shm/full": ""})),
    ("debug_settings", "warn", lambda tree: tree.write({"etc/nccl.conf": "# a\nNCCL_P2P_DISABLE=1"})),
    (
        "debug_settings",
        None,
        lambda tree: tree.write({"etc/nccl.conf": "NCCL_IB_DISABLE=1"}).set(NCCL_IB_DISABLE="0", NCCL_DEBUG="INFO"),
    ),
    ("socket_interface", "fail", lambda tree: tree.set(NCCL_SOCKET_IFNAME="eth1,=x")),
    ("socket_interface", "fail", lambda tree: tree.set(NCCL_SOCKET_IFNAME="=eth")),
    ("socket_interface", "warn", lambda tree: tree.set(NCCL_SOCKET_IFNAME="^eth")),
    ("socket_interface", None, lambda tree: tree.set(NCCL_SOCKET_IFNAME="^=eth,lo")),
    ("gloo_address", "fail", lambda tree: setattr(tree.set(SLURM_NNODES="2"), "addresses", ["127.0.1.1"])),
    ("gloo_address", "fail", lambda tree: tree.set(GLOO_SOCKET_IFNAME="eth")),
    ("gloo_address", "unknown", lambda tree: setattr(tree, "addresses", None)),
    ("driver_runtime", "fail", lambda tree: tree.edit(QUERY, "570.1", "524.9")),
    ("driver_runtime", None, lambda tree: tree.edit(QUERY, "570.1", "525.0")),
    ("driver_runtime", "unknown", lambda tree: tree.write({"torch/version.py": None})),
    (
        "driver_runtime",
        "warn",
        lambda tree: tree.write({"nvidia/nccl/lib/libnccl.so.2": "", "x/libnccl.so.2": ""}).set(LD_LIBRARY_PATH="/x"),
    ),
    ("pci_acs", "warn", lambda tree: tree.edit("lspci", "SrcValid-", "SrcValid+")),
    ("pci_acs", "unknown", lambda tree: tree.answer("lspci", "00:01.0 Bridge\n\tCapabilities: <access denied>")),
    (
        "pci_acs",
        None,
        lambda tree: tree.edit("lspci", "SrcValid-", "SrcValid+").write({"proc/cpuinfo": "flags: hypervisor"}),
    ),
    ("pci_acs", "warn", lambda tree: tree.edit("lspci", "SrcValid-", "SrcValid+").edit("lspci", "Downstream", "Root")),
    ("pcie_links", "fail", lambda tree: tree.edit(QUERY, "16x", "2x")),
    ("iommu", "warn", lambda tree: tree.write({"sys/kernel/iommu_groups/3/type": "DMA-FQ"})),
    ("numa_balancing", "warn", lambda tree: tree.write({"proc/sys/kernel/numa_balancing": 1})),
    ("numa_balancing", "unknown", lambda tree: tree.write({"proc/sys/kernel/numa_balancing": "?"})),
    ("gpudirect_rdma", "warn", lambda tree: tree.write({"proc/modules": "nvidia 1 0"})),
    (
        "gpudirect_rdma",
        None,
        lambda tree: tree.write({"proc/modules": "", "proc/driver/nvidia/version": "Open Kernel Module"}),
    ),
    ("rdma_ports", "warn", lambda tree: tree.write({f"{PORT}/rate": "100 Gb/sec (4X EDR)"})),
    ("rdma_ports", "warn", lambda tree: tree.write({f"{PORT}/state": "1: DOWN"})),
    ("rdma_ports", "fail", lambda tree: tree.write({f"{PORT}/state": "1: DOWN"}).set(NCCL_IB_HCA="=mlx5_0:1,mlx5_1:1")),
    ("rdma_ports", None, lambda tree: tree.write({f"{PORT}/state": "1: DOWN"}).set(NCCL_IB_HCA="^mlx5_1")),
    (
        "rdma_ports",
        None,
        lambda tree: tree.write(
            {f"{PORT[:-1]}2/{name}": "1: DOWN" if name == "state" else 0 for name in ("state", "counters/link_downed")}
        ).set(NCCL_IB_HCA="mlx5_0,mlx5_1:1"),
    ),
    ("rdma_ports", "unknown", lambda tree: tree.write({f"{PORT}/state": "?"})),
    ("gpu_health", "unknown", lambda tree: tree.edit(QUERY, "Occurred        : No", "Occurred : Unknown Error")),
    (
        "throttling",
        "unknown",
        lambda tree: tree.edit(QUERY, "HW Slowdown                       : Not Active", "HW Slowdown : ?"),
    ),
    ("gpu_links", "unknown", lambda tree: tree.answer("nvidia-smi nvlink --status", "GPU 0: H100\n Link 0: 25 GB/s")),
    (
        "gpu_links",
        "warn",
        lambda tree: tree.answer("nvidia-smi nvlink --status", "GPU 0: H100\nall links are inActive"),
    ),
    ("link_errors", "unknown", lambda tree: tree.write({f"{PORT}/counters/symbol_error": None})),
    ("gpu_health", "fail", lambda tree: tree.edit(QUERY, "Uncorrectable            : 0", "Uncorrectable : 2")),
    ("gpu_health", "fail", lambda tree: tree.edit(QUERY, "Occurred        : No", "Occurred : Yes")),
    ("gpu_count", "fail", lambda tree: setattr(tree, "expected_gpus", 8)),
    ("xid_errors", "fail", lambda tree: tree.edit("dmesg", "13", "79")),
    ("xid_errors", None, lambda tree: tree.edit("dmesg", "13", "63")),
    ("xid_errors", "warn", lambda tree: tree.edit("dmesg", "13", "94")),
    ("xid_errors", "unknown", lambda tree: tree.tool("dmesg", "echo not permitted; exit 1")),
    (
        "throttling",
        "fail",
        lambda tree: tree.edit(QUERY, "HW Thermal Slowdown           : Not", "HW Thermal Slowdown :"),
    ),
    ("throttling", None, lambda tree: tree.edit(QUERY, "Cap                      : Not", "Cap :")),
    ("gpu_links", "fail", lambda tree: tree.edit("nvidia-smi nvlink --status", "26.5 GB/s", "<inactive>")),
    ("gpu_links", "warn", lambda tree: tree.edit("nvidia-smi nvlink -e", ": 0", ": 10")),
    ("gpu_links", "warn", lambda tree: tree.edit("nvidia-smi topo -p2p r", "X\tOK", "X\tCNS")),
    ("nvswitch_fabric", "fail", lambda tree: tree.edit(QUERY, "Completed", "In Progress")),
    ("nvswitch_fabric", "fail", lambda tree: tree.edit(QUERY, ": 1\n", ": 2\n")),
    (
        "nvswitch_fabric",
        "fail",
        lambda tree: tree.write({"dev/nvidia-nvswitch0": ""}).answer("nv-fabricmanager", "version is : 550.5"),
    ),
    ("cpu_affinity", "warn", lambda tree: setattr(tree, "cores", {0, 1})),
    ("stack_and_files", "warn", lambda tree: tree.limits.update(STACK=float("inf"))),
    ("stack_and_files", None, lambda tree: nccl(tree, 2, 28, 0).limits.update(STACK=float("inf"))),
    ("stack_and_files", "warn", lambda tree: tree.limits.update(NOFILE=1024)),
    ("roce_gid", "warn", lambda tree: nccl(tree.rdma("Ethernet"), 2, 21, 0).set(NCCL_IB_GID_INDEX="3")),
    ("roce_gid", None, lambda tree: nccl(tree.rdma("Ethernet"), 2, 20, 5).set(NCCL_IB_GID_INDEX="3")),
    ("roce_gid", "warn", lambda tree: nccl(tree.rdma("Ethernet"), 2, 20, 5)),
    (
        "remove_ipc",
        "warn",
        lambda tree: tree.set(SLURM_JOB_ID="1").write(
            {"run/systemd/system": "", "etc/systemd/logind.conf": "RemoveIPC=yes"}
        ),
    ),
    (
        "container",
        "warn",
        lambda tree: nccl(tree, 2, 25, 1).write({".dockerenv": "", "proc/self/status": "CapBnd:\t00000000a80425fb"}),
    ),
]


@pytest.mark.parametrize(("name", "status", "plant"), FAULTS)
def test_a_fault_shows_in_its_check_and_in_no_other(tree, name, status, plant):
    plant(tree.nvidia().rdma())
    assert troubles(tree) == ({name: status} if status else {})


def test_every_check_has_a_planted_fault():
    assert {name for name, *_ in FAULTS} | {"vendor_tools", "hsa_no_scratch_reclaim"} == {each.id for each in CHECKS}


def test_a_counter_that_grows_between_the_two_readings(tree):
    node = tree.rdma().node()
    tree.write({f"{PORT}/counters/symbol_error": 9})
    assert network.link_errors.run(node).seen == "Growing: symbol_error on mlx5_1:1 by 2."


@pytest.mark.parametrize(
    ("script", "status", "words"),
    [
        (None, "unknown", "not on PATH"),
        (f"{shutil.which('sleep')} 60", "fail", "did not answer"),
        ("echo Driver/library version mismatch; exit 18", "fail", "mismatch"),
        (r"printf '\377GPU 0:\n  : :\n<nvidia_smi_log><gpu>'", "unknown", "cannot be understood"),
        (shutil.which("yes"), "fail", "nvidia-smi"),
    ],
)
def test_a_missing_hung_or_garbled_tool_is_a_result_and_nothing_passes_for_it(tree, script, status, words):
    tree.nvidia().write({"bin/nvidia-smi": None})._timeout_s = 0.5
    begin, checks = time.monotonic(), (tree.tool("nvidia-smi", script) if script else tree).checks()
    assert (checks["vendor_tools"].status, words in checks["vendor_tools"].seen) == (status, True)
    assert {
        checks[name].status for name in ("gpu_health", "gpu_count", "throttling", "gpu_links", "nvswitch_fabric")
    } == {"unknown"}
    assert time.monotonic() - begin < 30


@pytest.mark.parametrize(
    ("target", "firmware", "hip", "value", "status"),
    [
        (90402, 177, "6.4.43484", None, "ok"),
        (90402, 176, "6.4.43484", None, "fail"),
        (90402, 177, "6.4.43483", None, "fail"),
        (90402, 177, "6.3.99999", None, "fail"),
        (90402, 177, "6.5.0", None, "ok"),
        (90500, 24, "7.0.1", None, "ok"),
        (90500, 23, "7.0.1", None, "fail"),
        (90500, 24, "6.4.43483", None, "fail"),
        (90402, 1, "6.0.0", "1", "ok"),
        (90402, 176, "7.0.1", "true", "fail"),
        (90402, 176, "7.0.1", "01", "fail"),
        (90402, None, "7.0.1", None, "unknown"),
        (90402, None, "6.0.1", None, "fail"),
        (90402, None, None, "1", "ok"),
        (90402, 177, None, None, "unknown"),
        (90402, 177, "6.4", None, "unknown"),
        (90402, 0x8000 + 177, "7.0.1", None, "ok"),
        (90402, 0x8000 + 176, "7.0.1", None, "warn"),
        (90010, 1, "7.12.9", None, "ok"),
        (90010, 1, "7.13.0", None, "warn"),
        (90010, 1, "7.13.0", "1", "ok"),
        (110000, 1, "5.0.0", None, "ok"),
        (0, 177, "7.0.1", None, "unknown"),
    ],
)
def test_the_scratch_rule_at_each_boundary(tree, target, firmware, hip, value, status):
    tree.amd([(target, firmware)], hip).set(**({} if value is None else {"HSA_NO_SCRATCH_RECLAIM": value}))
    assert tree.checks()["hsa_no_scratch_reclaim"].status == status


def test_the_scratch_rule_looks_at_every_card_and_at_the_runtime_that_is_loaded(tree):
    tree.amd([(90500, 24), (90402, 177), (90402, 24)]).write(
        {"opt/rocm/share/hip/version": "HIP_VERSION_MAJOR=6\nHIP_VERSION_MINOR=2\nHIP_VERSION_PATCH=1"}
    )
    assert tree.checks()["hsa_no_scratch_reclaim"].seen.startswith("On GPU 2, it is not set")
    assert "can go" in tree.set(HSA_NO_SCRATCH_RECLAIM="1").checks()["hsa_no_scratch_reclaim"].seen
    assert tree.write({"torch/lib/libamdhip64.so": None}).examine().inventory.versions["hip"] == "6.2.1"


def test_amds_iommu_and_error_counts(tree):
    tree.amd()
    assert [tree.checks()[name].status for name in ("iommu", "gpu_health")] == ["ok", "ok"]
    tree.write({"proc/cmdline": "quiet", "sys/class/drm/card0/device/ras/umc_err_count": "ue: 2\nce: 0"})
    assert [tree.checks()[name].status for name in ("iommu", "gpu_health")] == ["warn", "fail"]


def test_a_gpu_with_no_driver_is_still_listed(tree):
    tree.pci_gpu(3, "0x8086")
    assert [(gpu.vendor, gpu.address) for gpu in tree.examine().inventory.gpus] == [("intel", "0000:03:00.0")]


@published
@pytest.mark.parametrize(
    ("pattern", "gpus", "health", "throttling"),
    [
        ("*535.129.03*", 1, "fail", "ok"),
        ("*535.154.05.out.1*", 8, "ok", "ok"),
        ("*535.161.08*", 8, "ok", "fail"),
        ("*535.183.01*", 8, "ok", "fail"),
        ("*560.35*", 1, "unknown", "ok"),
        ("a100*.xml", 1, "unknown", "unknown"),  # it describes one of its four
        ("a10g.xml", 1, "ok", "ok"),
        ("tesla*.xml", 1, "ok", "ok"),
        ("rtx*.xml", 1, "ok", "ok"),
        ("nvidia-smi.525*", 0, "unknown", "unknown"),
    ],
)
def test_published_nvidia_output(tree, pattern, gpus, health, throttling):
    (path,) = PUBLIC.glob(f"*/{pattern}")
    result = tree.answer("nvidia-smi", path.read_text()).examine()
    checks = {check.id: check for check in result.checks}
    assert (len(result.inventory.gpus), checks["gpu_health"].status, checks["throttling"].status) == (
        gpus,
        health,
        throttling,
    )
    assert all(gpu.memory_bytes and gpu.address and gpu.firmware for gpu in result.inventory.gpus)
    # Two of these cards have 8 lanes by design, and several are idle at the lowest speed.
    assert checks["pcie_links"].status == ("unknown" if pattern.startswith(("a10", "tesla", "nvidia")) else "ok")
    if "161" in pattern:
        assert checks["throttling"].seen == "The power brake is on for GPUs 0-7."
    if "183" in pattern:
        assert checks["throttling"].seen.count(" GPU ") == 2


@published
@pytest.mark.parametrize(
    ("name", "architecture", "firmware"), [("mi100_rocm602", "gfx908", "65"), ("rx6700xt_rocm612", "gfx1031", "116")]
)
def test_published_amd_output(tree, name, architecture, firmware):
    tree.answer("rocm-smi", "WARNING: low power\n" + (PUBLIC / "rocm-smi-telegraf" / f"{name}.json").read_text())
    assert {(gpu.architecture, gpu.firmware["mec"]) for gpu in tree.examine().inventory.gpus} == {
        (architecture, firmware)
    }
    assert tree.checks()["gpu_links"].status == ("warn" if "mi100" in name else "skipped")


@pytest.mark.parametrize(
    ("displays", "gpus"),
    [(json.dumps({"SPDisplaysDataType": [{"sppci_model": "Apple M2"}]}), [("apple", "Apple M2")]), ("garbled", [])],
)
def test_a_mac_has_its_inventory(tree, monkeypatch, displays, gpus):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    own = tree.answer("sysctl", "Apple M2\n17179869184\n").answer("system_profiler", displays).examine().inventory
    assert (own.cpu, own.memory_bytes) == ("Apple M2", 16 << 30)
    assert [(gpu.vendor, gpu.name) for gpu in own.gpus] == gpus


def test_saved_examinations_whose_numbers_another_tool_rewrote(tree, tmp_path):
    text = msgspec.json.encode(tree.examine())
    (saved := tmp_path / "saved").mkdir()
    for name, number in (("a", int), ("b", float), ("c", str)):
        (saved / f"{name}.json").write_text(json.dumps(json.loads(text, parse_int=number)))
    assert compare_nodes(saved).verdict.startswith("The 3 nodes are alike.")
