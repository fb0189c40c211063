import shutil

import pytest

from rankwise.node.checks import pcie

QUERY = "nvidia-smi -q"
VIRTUAL = {"proc/cpuinfo": "flags: hypervisor"}


def plug(tree, link, *path):
    """Puts a device below bridges, as sysfs does. Each part of the path has its address, its width and its most."""
    folder = tree.root / "sys/devices/pci0000:00"
    for address, width, most in path:
        folder = folder / f"0000:{address}"
        tree.write({folder / "current_link_width": width, folder / "max_link_width": most})
    link = tree.root / link
    if link.exists():
        shutil.copytree(link, folder, dirs_exist_ok=True)
        shutil.rmtree(link)
    link.symlink_to(folder)


def run(check, tree):
    return check.run(tree.node())


@pytest.mark.parametrize(
    ("width", "slot", "status"),
    [
        (16, 16, "ok"),
        (2, None, "fail"),
        (4, None, "fail"),
        (8, None, "warn"),  # the other GPU has 16
        (8, 16, "fail"),
        (8, 8, "ok"),
        (4, 4, "warn"),
    ],
)
def test_a_gpus_width_is_judged_against_its_slot(tree, width, slot, status):
    tree.nvidia().edit(QUERY, "16x", f"{width}x")
    if slot:
        plug(tree, "sys/bus/pci/devices/0000:02:00.0", ("00:03.1", width, slot), ("02:00.0", width, 16))
    check = run(pcie.pcie_links, tree)
    assert check.status == status
    if status == "fail":
        assert check.seen == f"The link has {width} of 16 lanes for GPU 1."


def test_half_the_lanes_on_every_gpu_may_be_how_they_are_wired(tree):
    tree.nvidia()
    for _ in range(2):
        tree.edit(QUERY, "Current                   : 16x", "Current : 8x")
    assert run(pcie.pcie_links, tree).status == "unknown"
    assert run(pcie.pcie_links, tree.write(VIRTUAL)).status == "ok"


@pytest.mark.parametrize(("state", "load", "status"), [("P0", 0, "ok"), ("P8", 3, "ok"), ("P0", 97, "warn")])
def test_a_lower_speed_counts_only_under_load(tree, state, load, status):
    tree.nvidia().edit(QUERY, ": 5\n", ": 1\n").edit(QUERY, "P0", state).edit(QUERY, "0 %", f"{load} %")
    assert run(pcie.pcie_links, tree).status == status


def test_a_narrow_link_above_a_switch(tree):
    path = ("00:01.0", 4, 16), ("10:00.0", 4, 16), ("11:04.0", 16, 16), ("01:00.0", 16, 16)
    plug(tree.nvidia(), "sys/bus/pci/devices/0000:01:00.0", *path)
    seen = "The link of 0000:10:00.0, on the way to the GPU at 0000:01:00.0, has 4 of 16 lanes."
    assert run(pcie.pcie_links, tree).seen == seen
    assert run(pcie.pcie_links, tree.write(VIRTUAL)).status == "ok"


def test_a_nics_link(tree):
    plug(tree.rdma(), "sys/class/infiniband/mlx5_0/device", ("00:01.0", 8, 8), ("20:00.0", 8, 16))
    assert run(pcie.pcie_links, tree).status == "ok"
    plug(tree, "sys/class/infiniband/mlx5_1/device", ("00:02.0", 8, 16), ("21:00.0", 8, 16))
    assert run(pcie.pcie_links, tree).seen == "The link of mlx5_1 has 8 of 16 lanes."


@pytest.mark.parametrize(("target", "status"), [(90402, "fail"), (110000, "skipped")])
def test_an_amd_cards_link(tree, target, status):
    plug(tree.amd([(target, 177)]), "sys/bus/pci/devices/0000:01:00.0", ("00:01.0", 1, 16), ("01:00.0", 1, 16))
    assert run(pcie.pcie_links, tree).status == status


def root_port(address, bus, is_on):
    flag = "+" if is_on else "-"
    return (
        f"{address} PCI bridge: A vendor's bridge\n"
        f"\tBus: primary=00, secondary={bus}, subordinate={bus}, sec-latency=0\n"
        "\tCapabilities: [58] Express (v2) Root Port (Slot+), MSI 00\n"
        f"\t\tACSCtl:\tSrcValid{flag} TransBlk- ReqRedir{flag} CmpltRedir{flag} UpstreamFwd{flag}\n\n"
    )


def test_acs_counts_only_on_the_way_to_a_gpu_or_a_nic(tree):
    ports = root_port("00:01.1", "01", False) + root_port("00:07.1", "0a", True) + root_port("0001:00:01.1", "02", True)
    assert run(pcie.pci_acs, tree.nvidia().answer("lspci", ports)).status == "ok"
    tree.answer("lspci", ports + root_port("00:03.1", "02", True))
    assert run(pcie.pci_acs, tree).seen == "ACS is on at 00:03.1."
    plug(tree.rdma(), "sys/class/infiniband/mlx5_0/device", ("00:07.1", 16, 16), ("0a:00.0", 16, 16))
    assert run(pcie.pci_acs, tree).seen == "ACS is on at 00:07.1 and 00:03.1."


@pytest.mark.parametrize(
    ("command_line", "groups", "status"),
    [
        ("quiet", {}, "ok"),
        ("quiet", {"0/type": "DMA"}, "warn"),  # it is on by default
        ("quiet", {"0/type": "identity"}, "ok"),
        ("quiet", {"0/devices": ""}, "warn"),
        ("intel_iommu=on", {}, "warn"),
        ("intel_iommu=on iommu=pt", {"0/devices": ""}, "ok"),
        ("intel_iommu=off", {}, "ok"),
        ("intel_iommu=off", {"0/type": "DMA-FQ"}, "warn"),  # that option does nothing on another maker's CPU
    ],
)
def test_the_iommu_with_nvidia_gpus(tree, command_line, groups, status):
    tree.nvidia().write({"proc/cmdline": command_line})
    tree.write({f"sys/kernel/iommu_groups/{name}": text for name, text in groups.items()})
    assert run(pcie.iommu, tree).status == status
    assert run(pcie.iommu, tree.write(VIRTUAL)).status == "skipped"


def test_a_lone_gpu_has_no_peer_traffic_to_divert(tree):
    tree.write({"sys/kernel/iommu_groups/0/type": "DMA"}).pci_gpu(1, "0x10de")
    assert run(pcie.iommu, tree).status == "skipped"
    assert run(pcie.iommu, tree.rdma()).status == "warn"
