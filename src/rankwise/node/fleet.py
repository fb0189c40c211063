"""Sets many nodes' examinations side by side."""

from collections import Counter, defaultdict
from dataclasses import replace

from rankwise.core.settings import communication_settings
from rankwise.core.text import count, listing
from rankwise.node.results import VERSION, Examination, NodeCheck, NodeComparison, NodeDifference, Status

NOT_COMPARED = NodeCheck(
    "nodes_differ",
    Status.SKIPPED,
    "One node cannot tell. Save each node's --json, and give the files to rankwise doctor.",
    "Nodes that differ in NICs, drivers or settings fail late, with obscure timeouts.",
    "Make the odd nodes like the rest, or leave them out of the job.",
)
_ABSENT = "absent"
_MEMORY_TOLERANCE = 0.01  # like nodes differ by what their firmware keeps


def compare(nodes: dict[str, Examination], warnings: list[str]) -> NodeComparison:
    sizes = Counter(each.inventory.memory_bytes or 0 for each in nodes.values())
    facts = {host: _facts(each, [size for size, _ in sizes.most_common(20)]) for host, each in nodes.items()}
    differences = []
    for what in dict.fromkeys(what for own in facts.values() for what in own):
        by_value: dict[str, list[str]] = defaultdict(list)
        for host, own in facts.items():
            by_value[own.get(what, _ABSENT)].append(host)
        if len(by_value) > 1:
            first, second, *_ = sorted(by_value, key=lambda value: -len(by_value[value]))
            usual = first if len(by_value[first]) > len(by_value[second]) else None
            differences.append(
                NodeDifference(
                    what, usual, {value: tuple(hosts) for value, hosts in by_value.items() if value != usual}
                )
            )
    odd = Counter(
        host for each in differences if each.usual is not None for hosts in each.odd.values() for host in hosts
    )
    odd_hosts = tuple(host for host, _ in odd.most_common())
    failing = tuple(host for host, each in nodes.items() if any(check.status is Status.FAIL for check in each.checks))
    if odd_hosts:
        seen = (
            f"{listing(odd_hosts)} {'differs' if len(odd_hosts) == 1 else 'differ'} from the rest of the "
            f"{len(nodes):,} nodes."
        )
    elif differences:
        seen = f"The {len(nodes):,} nodes differ in {count(len(differences), 'way')}, with no majority to go by."
    else:
        seen = f"The {len(nodes):,} nodes are alike."
    verdict = seen + (f" Checks fail on {listing(failing)}." if failing else "")
    verdict += f" {count(len(warnings), 'file')} could not be used, so a node may be missing." if warnings else ""
    status = Status.WARN if differences else Status.UNKNOWN if warnings else Status.OK
    check = replace(NOT_COMPARED, status=status, seen=seen)
    return NodeComparison(
        VERSION, verdict, tuple(nodes), odd_hosts, failing, tuple(differences), (check,), tuple(warnings)
    )


def _facts(examination: Examination, common_sizes: list[int]) -> dict[str, str]:
    def tally(values: list[str]) -> str:
        return ", ".join(f"{number} x {value}" for value, number in sorted(Counter(values).items())) or "none"

    own = examination.inventory
    memory = own.memory_bytes or 0
    memory = next((size for size in common_sizes if abs(size - memory) <= _MEMORY_TOLERANCE * size), memory)
    facts = {f"check {each.id}": str(each.status) for each in examination.checks}
    facts |= {"kernel": own.kernel, "CPU": f"{own.cores} x {own.cpu}", "NUMA nodes": str(own.numa_nodes)}
    facts |= {"memory": f"{memory / 2**30:.0f} GiB", "GPUs": tally([str(gpu.name or gpu.vendor) for gpu in own.gpus])}
    for part in sorted({part for gpu in own.gpus for part in gpu.firmware}):
        facts[f"GPU {part} firmware"] = ", ".join(sorted({gpu.firmware.get(part, _ABSENT) for gpu in own.gpus}))
    for name, rdma in (("RDMA ports", True), ("NICs", False)):
        nics = [nic for nic in own.nics if nic.rdma == rdma and nic.up]
        facts[f"{name} up"] = tally(
            [nic.kind + (f" at {nic.gbit_per_s:g} Gb/s" if nic.gbit_per_s else "") for nic in nics]
        )
    facts["NIC firmware"] = ", ".join(sorted({nic.firmware for nic in own.nics if nic.firmware})) or _ABSENT
    return facts | own.versions | communication_settings(own.settings)
