"""Limits, kernel settings and the environment."""

import re
import shutil

from rankwise.core.text import listing, size
from rankwise.node.checks.definition import FAIL, OK, SKIPPED, UNKNOWN, WARN, Seen, check
from rankwise.node.node import Node
from rankwise.node.software import numbers

_SWITCHES = (
    "NCCL_P2P_DISABLE NCCL_SHM_DISABLE NCCL_IB_DISABLE NCCL_CHECK_POINTERS CUDA_LAUNCH_BLOCKING HIP_LAUNCH_BLOCKING "
    "AMD_SERIALIZE_KERNEL"
)
_OVERRIDES = (
    "NCCL_P2P_LEVEL NCCL_NET_GDR_LEVEL NCCL_ALGO NCCL_PROTO NCCL_BUFFSIZE NCCL_MIN_NCHANNELS NCCL_MAX_NCHANNELS "
    "NCCL_MIN_CTAS NCCL_MAX_CTAS"
)
_ENOUGH_FILES = 32_768  # a job of 144 ranks has been seen to need more


@check(
    "RDMA cannot register memory or make queue pairs beyond the limit.",
    "Set memlock to unlimited in limits.conf, or give Docker --ulimit memlock=-1.",
)
def locked_memory(node: Node) -> Seen:
    limit = node.host.limit("MEMLOCK")
    if not node.rdma_ports:
        yield SKIPPED, "there is no RDMA device"
    elif limit is None:
        yield UNKNOWN, "the limit cannot be read"
    else:
        yield (
            (OK, "locked memory is unlimited")
            if limit == float("inf")
            else (FAIL, f"locked memory is limited to {size(limit)}")
        )


@check(
    "NCCL's start and data-loader workers fail when /dev/shm fills.",
    "Give Docker --shm-size=8g, or mount an emptyDir with medium Memory there.",
)
def shared_memory(node: Node) -> Seen:
    try:
        usage = shutil.disk_usage(node.host.path("/dev/shm"))
    except OSError as error:
        yield UNKNOWN if node.inventory.system == "Linux" else SKIPPED, f"/dev/shm cannot be read: {error.strerror}"
        return
    yield WARN if usage.free < 1 << 30 else OK, f"/dev/shm has {size(usage.free)} free of {size(usage.total)}"


@check(
    "These are for debugging. Left on, they slow a job or hang it.",
    "Unset them, here and in nccl.conf, unless you have measured a gain.",
)
def debug_settings(node: Node) -> Seen:
    settings = node.settings
    names = [name for name in _SWITCHES.split() if settings.get(name, "0") not in ("", "0")]
    names += [name for name in _OVERRIDES.split() if settings.get(name)]
    names += ["TORCH_DISTRIBUTED_DEBUG"] * (settings.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL")
    yield (WARN, listing([f"{name}={settings[name]}" for name in names], 12)) if names else (OK, "none is set")


@check("The kernel moves pages while the job runs, so timings turn uneven.", "Run: sysctl kernel.numa_balancing=0")
def numa_balancing(node: Node) -> Seen:
    value = node.host.number("/proc/sys/kernel/numa_balancing")
    if not node.has_gpus and (node.inventory.numa_nodes or 1) == 1:
        yield SKIPPED, "there is no GPU, and one NUMA node"
    elif value is None:
        yield UNKNOWN, "/proc/sys/kernel/numa_balancing cannot be read"
    else:
        yield (WARN, "automatic NUMA balancing is on") if value else (OK, "automatic NUMA balancing is off")


@check(
    "With an unlimited stack, glibc gives threads only 2 MB, and NCCL before 2.28 can crash at its start. Large "
    "jobs also open tens of thousands of files.",
    "Run: ulimit -s 8192 -n 131072",
)
def stack_and_files(node: Node) -> Seen:
    stack, files = node.host.limit("STACK"), node.host.limit("NOFILE")
    if stack is None or files is None:
        yield UNKNOWN, "the limits cannot be read"
        return
    if stack == float("inf") and node.has_gpus and (numbers(node.versions.get("nccl")) or ()) < (2, 28):
        yield WARN, "the stack is unlimited"
    most = min(files, node.host.number("/proc/sys/fs/file-max") or files)
    yield WARN if most < (_ENOUGH_FILES if node.rdma_ports else 1024) else OK, f"a process may open {most:,.0f} files"


@check(
    "A rank whose cores are on another NUMA node than its GPU launches and copies slowly.",
    "Bind each rank to its GPU's cores, as torchrun --numa-binding and srun --cpu-bind do.",
)
def cpu_affinity(node: Node) -> Seen:
    host, cores = node.host, node.host.usable_cores()
    known = {gpu.address for gpu in node.inventory.gpus if gpu.vendor != "intel"}
    near = {each.name: host.read(each / "local_cpulist") for each in node.pci_gpus if each.name in known}
    if not node.has_gpus or node.inventory.numa_nodes == 1:
        yield SKIPPED, "there is one NUMA node" if node.has_gpus else "there is no GPU"
        return
    if cores is None or not near or not all(near.values()):
        yield UNKNOWN, "the cores near each GPU cannot be read"
        return
    far = [
        address
        for address, listed in near.items()
        if not any(first <= core <= last for first, last in _ranges(listed or "") for core in cores)
    ]
    # A rank needs only its own GPU near, and which that is depends on the launcher.
    is_rank = any(
        name in host.environment
        for name in ("LOCAL_RANK", "SLURM_LOCALID", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
    )
    if far and (len(far) == len(near) or not is_rank):
        yield WARN, f"this process may use no core near the GPU at {listing(far)}"
    elif far:
        yield UNKNOWN, f"this process's cores are far from the GPU at {listing(far)}. Check that its own is another"
    else:
        yield OK, "this process may use cores near every GPU"


def _ranges(listed: str) -> list[tuple[int, int]]:
    return [(int(first), int(last or first)) for first, last in re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", listed)]


@check(
    "Under Slurm or MPI, systemd deletes NCCL's shared memory when the user's last login ends.",
    "Set RemoveIPC=no in /etc/systemd/logind.conf.",
)
def remove_ipc(node: Node) -> Seen:
    host = node.host
    if not any(name.startswith(("SLURM_JOB", "OMPI_", "PMI_")) for name in host.environment) or not host.exists(
        "/run/systemd/system"
    ):
        yield SKIPPED, "this is no Slurm or MPI job under systemd"
        return
    files = [host.path("/etc/systemd/logind.conf"), *host.glob("/etc/systemd/logind.conf.d/*.conf")]
    values = re.findall(r"^RemoveIPC\s*=\s*(\w+)", "\n".join(host.read(each) or "" for each in files), re.MULTILINE)
    if not values:
        yield UNKNOWN, "RemoveIPC is not set, and its default differs between distributions"
    else:
        yield OK if values[-1].lower() in ("no", "false", "off", "0") else WARN, f"RemoveIPC={values[-1]}"


@check(
    "NCCL finds the topology in /sys. Before 2.26.5, its cuMem host memory also needs the SYS_NICE capability.",
    "Mount the host's /sys, and give Docker --cap-add SYS_NICE or set NCCL_CUMEM_HOST_ENABLE=0.",
)
def container(node: Node) -> Seen:
    host = node.host
    if not node.has_gpus or not (
        host.exists("/.dockerenv") or host.exists("/run/.containerenv") or "KUBERNETES_SERVICE_HOST" in host.environment
    ):
        yield SKIPPED, "this is no container with GPUs"
        return
    yield (OK, "the PCI devices show in /sys") if node.pci_gpus else (WARN, "no GPU shows in /sys/bus/pci")
    if (2, 24) <= (numbers(node.versions.get("nccl")) or ()) < (2, 26, 5) and node.settings.get(
        "NCCL_CUMEM_HOST_ENABLE"
    ) != "0":
        held = re.search(r"^CapBnd:\s*([0-9a-f]+)", host.read("/proc/self/status") or "", re.MULTILINE)
        if held is None:
            yield UNKNOWN, "the capabilities cannot be read"
        elif not int(held[1], 16) >> 23 & 1:
            yield WARN, "the container lacks SYS_NICE"


CHECKS = (
    locked_memory,
    shared_memory,
    debug_settings,
    numa_balancing,
    cpu_affinity,
    stack_and_files,
    remove_ipc,
    container,
)
