"""What `rankwise doctor` finds. `--json` prints these same fields under the same names."""

from dataclasses import dataclass, field
from enum import StrEnum

FORMAT, VERSION = "rankwise doctor", 1


class Status(StrEnum):
    """From the worst to the least telling."""

    FAIL = "fail"
    WARN = "warn"
    UNKNOWN = "unknown"  # it could not be read
    OK = "ok"
    SKIPPED = "skipped"  # it does not apply here


@dataclass(frozen=True)
class NodeCheck:
    id: str
    status: Status
    seen: str
    why: str
    fix: str


@dataclass(frozen=True)
class Gpu:
    vendor: str
    name: str | None = None
    address: str | None = None  # on the PCI bus
    architecture: str | None = None
    memory_bytes: int | None = None
    firmware: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Nic:
    name: str
    kind: str  # "ethernet", or for an RDMA port its link layer
    up: bool | None = None
    gbit_per_s: float | None = None
    firmware: str | None = None
    rdma: bool = False


@dataclass(frozen=True)
class Inventory:
    host: str
    system: str = ""
    kernel: str = ""
    machine: str = ""
    cpu: str | None = None
    cores: int | None = None
    numa_nodes: int | None = None
    memory_bytes: int | None = None
    gpus: tuple[Gpu, ...] = ()
    nics: tuple[Nic, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)  # of the driver, the runtime and the libraries
    settings: dict[str, str] = field(default_factory=dict)  # NCCL's and its kin's


@dataclass(frozen=True)
class Examination:
    format: str
    schema: int
    verdict: str
    status: Status  # the worst of the checks'
    inventory: Inventory
    checks: tuple[NodeCheck, ...]


@dataclass(frozen=True)
class NodeDifference:
    what: str
    usual: str | None  # None where no value has a majority
    odd: dict[str, tuple[str, ...]]  # the hosts that have each other value


@dataclass(frozen=True)
class NodeComparison:
    schema: int
    verdict: str
    hosts: tuple[str, ...]
    odd_hosts: tuple[str, ...]
    failing_hosts: tuple[str, ...]
    differences: tuple[NodeDifference, ...]
    checks: tuple[NodeCheck, ...]
    warnings: tuple[str, ...]
