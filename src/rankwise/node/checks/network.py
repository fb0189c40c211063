"""Interfaces and RDMA."""

import ipaddress
import re
import time
from collections import defaultdict

from rankwise.core.text import listing
from rankwise.node.checks.definition import FAIL, OK, SKIPPED, UNKNOWN, WARN, Seen, check
from rankwise.node.node import Node
from rankwise.node.software import numbers

_WATCHED_S = 0.5


def selects(setting: str, name: str, port: str = "") -> bool:
    """NCCL's lists hold prefixes, each with a port or without. `^` turns a list around, and `=` makes it exact."""
    excluding, listed = setting.startswith("^"), setting.removeprefix("^")
    items = [[*item.split(":"), ""][:2] for item in listed.removeprefix("=").split(",") if item]
    own = [item for item, number in items if number in ("", port)]
    return excluding != any(name == item if listed.startswith("=") else name.startswith(item) for item in own)


def _is_local(interface: str) -> bool:
    return interface == "lo" or interface.startswith(("docker", "virbr"))


@check(
    "NCCL's start fails or hangs without an interface that reaches the other hosts.",
    "Set NCCL_SOCKET_IFNAME to an interface that is up: see ip -br link.",
)
def socket_interface(node: Node) -> Seen:
    setting, up = node.settings.get("NCCL_SOCKET_IFNAME"), [name for name, is_up in node.interfaces.items() if is_up]
    if not setting and not node.has_gpus:
        yield SKIPPED, "there is no GPU, and NCCL_SOCKET_IFNAME is not set"
        return
    if not node.interfaces:
        yield UNKNOWN, "the interfaces cannot be listed"
        return
    by_default = [name for name in up if name.startswith("ib")] or [name for name in up if not _is_local(name)] or up
    chosen = [name for name in up if selects(setting, name)] if setting else by_default
    how = f"NCCL_SOCKET_IFNAME={setting}" if setting else "NCCL's default"
    if not chosen:
        yield FAIL, f"{how} matches no interface that is up. Up: {listing(up) or 'none'}"
    elif all(map(_is_local, chosen)):
        yield FAIL if node.several_hosts else WARN, f"{how} picks {listing(chosen)}, which reaches no other host"
    else:
        yield OK, f"{how} picks {listing(chosen)}"


@check(
    "Gloo listens on that address, and other hosts cannot connect to a loopback one.",
    "Set GLOO_SOCKET_IFNAME to an interface that reaches the other hosts.",
)
def gloo_address(node: Node) -> Seen:
    if setting := node.settings.get("GLOO_SOCKET_IFNAME"):
        if not node.interfaces:
            yield UNKNOWN, "the interfaces cannot be listed"
            return
        if absent := [name for name in setting.split(",") if not node.interfaces.get(name)]:
            yield FAIL, f"GLOO_SOCKET_IFNAME names {listing(absent)}, which is not up"
            return
        seen, local = f"GLOO_SOCKET_IFNAME={setting}", any(map(_is_local, setting.split(",")))
    elif (addresses := node.host.own_addresses()) is None:
        yield UNKNOWN, "the host's own name did not resolve within a second"
        return
    else:
        seen = f"the host's name resolves to {addresses[0] if addresses else 'nothing, so gloo takes loopback'}"
        local = not addresses or ipaddress.ip_address(addresses[0].partition("%")[0]).is_loopback
    if local:
        yield (
            (FAIL, f"{seen}, in a job on several hosts")
            if node.several_hosts
            else (OK, f"{seen}, which serves one host only")
        )
    else:
        yield OK, seen


@check(
    "One slow or dead port holds back every collective that crosses it.",
    "Check the port's cable and switch with ibstat, or leave it out of NCCL_IB_HCA.",
)
def rdma_ports(node: Node) -> Seen:
    ports = [nic for nic in node.inventory.nics if nic.rdma]
    if not ports:
        yield SKIPPED, "there is no RDMA device"
        return
    if setting := node.settings.get("NCCL_IB_HCA"):
        ports = [nic for nic in ports if selects(setting, *nic.name.split(":", 1))]
        if not ports:
            yield FAIL, f"NCCL_IB_HCA={setting} matches no device"
    active = [nic for nic in ports if nic.up]
    if unread := [nic.name for nic in ports if nic.up is None or (nic.up and nic.gbit_per_s is None)]:
        yield UNKNOWN, f"the state or rate cannot be read for {listing(unread)}"
    if down := [nic.name for nic in ports if nic.up is False]:
        # A host may have spare ports with no cable.
        named = bool(setting) and not (setting or "").startswith("^")
        yield FAIL if named or not active else WARN, f"down: {listing(down)}"
    kinds = defaultdict(list)
    for nic in active:
        if nic.gbit_per_s is not None:
            kinds[f"{nic.kind} at {nic.gbit_per_s:g} Gb/s"].append(nic.name)
    if kinds:
        text = "; ".join(f"{kind} on {listing(names, 4)}" for kind, names in kinds.items())
        yield (WARN, f"the ports differ: {text}") if len(kinds) > 1 else (OK, text)


@check(
    "Each error is a retry, and retries make long tails.", "Reseat or replace the cable, and check the switch's port."
)
def link_errors(node: Node) -> Seen:
    if not node.rdma_ports:
        yield SKIPPED, "there is no RDMA device"
        return
    time.sleep(max(_WATCHED_S - (time.monotonic() - node.first_errors_at), 0))
    first, now = node.first_errors, node.link_errors()
    if unread := sorted(node.rdma_ports.keys() - {port for port, _ in now.keys() & first.keys()}):
        yield UNKNOWN, f"no counters can be read for {listing(unread)}"
    grown = [f"{key[1]} on {key[0]} by {now[key] - first[key]:,}" for key in now if now[key] > first.get(key, now[key])]
    yield (
        (WARN, f"growing: {listing(grown)}")
        if grown
        else (OK, "no counter grew while it was watched. Run this under load too")
    )


@check(
    "Without it, traffic between a GPU and the network goes through the host's memory.",
    "Load nvidia_peermem, or use NVIDIA's open driver on Linux 5.12 or later.",
)
def gpudirect_rdma(node: Node) -> Seen:
    if not (node.has_nvidia and node.rdma_ports):
        yield SKIPPED, "it needs both an NVIDIA GPU and an RDMA device"
        return
    modules, driver = node.host.read("/proc/modules"), node.host.read("/proc/driver/nvidia/version")
    if re.search(r"^(nvidia_peermem|nv_peer_mem|efa_nv_peermem) ", modules or "", re.MULTILINE):
        yield OK, "the peer-memory module is loaded"
    elif "Open Kernel" in (driver or "") and (numbers(node.inventory.kernel) or ()) >= (5, 12):
        yield OK, "the open driver and this kernel offer DMA-BUF"
    elif modules is None or driver is None:
        yield UNKNOWN, "the kernel's modules or the driver's version cannot be read"
    else:
        yield WARN, "nvidia_peermem is not loaded, and there is no DMA-BUF"


@check(
    "A wrong index fails with `ibv_modify_qp: invalid argument`.",
    "From NCCL 2.21 on, unset NCCL_IB_GID_INDEX. Before that, set it to the RoCE v2 index in show_gids.",
)
def roce_gid(node: Node) -> Seen:
    ports = [nic.name for nic in node.inventory.nics if nic.rdma and nic.up and nic.kind == "ethernet"]
    index, nccl = (
        node.settings.get("NCCL_IB_GID_INDEX"),
        numbers(node.versions.get("nccl") or node.versions.get("rccl")),
    )
    if not ports:
        yield SKIPPED, "there is no RoCE port"
    elif nccl is None:
        yield UNKNOWN, "NCCL's version cannot be read"
    elif nccl >= (2, 21):
        yield (
            (WARN, f"NCCL_IB_GID_INDEX={index} overrides NCCL's own choice")
            if index
            else (OK, "NCCL chooses the index")
        )
    else:
        index = str((numbers(index) or (0,))[0])
        for port in ports:
            kind = node.host.read(node.rdma_ports[port] / "gid_attrs" / "types" / index)
            yield (
                UNKNOWN if not kind else OK if "v2" in kind else WARN,
                f"index {index} of {port} is {kind or 'unreadable'}",
            )


CHECKS = (socket_interface, gloo_address, rdma_ports, link_errors, gpudirect_rdma, roce_gid)
