"""A node's examination, or a comparison of many, for the terminal."""

from collections import Counter
from collections.abc import Iterator

from rankwise.core.terminal import Block, Text, TextTable, warning_blocks
from rankwise.core.text import count, listing
from rankwise.node.results import Examination, Inventory, NodeComparison, Status


def render(result: Examination, verbose: bool) -> Iterator[Block]:
    yield Text(result.verdict, bold=True)
    checks = sorted(result.checks, key=lambda each: list(Status).index(each.status))
    for each in checks:
        if each.status in (Status.FAIL, Status.WARN):
            yield from (Text(), Text(f"{each.id}: {each.seen}", f"{each.status.upper():9}"))
            yield from (Text(each.why, "   Why:  "), Text(each.fix, "   Do:   "))
    yield Text()
    for status in (Status.UNKNOWN, Status.OK, Status.SKIPPED):
        own = [each for each in checks if each.status is status]
        if verbose or status is Status.UNKNOWN:
            yield from (Text(f"{each.id}: {each.seen}", f"{status:9}") for each in own)
        elif own:
            yield Text(", ".join(each.id for each in own), f"{status:9}")
    yield Text()
    yield from (Text(text, f"{name + ':':10}") for name, text in _inventory(result.inventory) if text)


def _inventory(own: Inventory) -> Iterator[tuple[str, str]]:
    def tally(names: list[str]) -> str:
        return "; ".join(f"{number} x {name}" for name, number in Counter(names).items())

    def gib(size_bytes: int | None) -> str:
        return f", {size_bytes / 2**30:,.0f} GiB" if size_bytes else ""

    yield "System", f"{own.system} {own.kernel}, {own.machine}"
    numa = f", {count(own.numa_nodes, 'NUMA node')}" if own.numa_nodes else ""
    yield "CPU", f"{own.cpu or 'unknown'}, {count(own.cores or 0, 'core')}{numa}{gib(own.memory_bytes)}"
    firmware = ["".join(f", {part} {version}" for part, version in gpu.firmware.items()) for gpu in own.gpus]
    yield (
        "GPUs",
        tally(
            [
                f"{gpu.name or gpu.vendor}{gib(gpu.memory_bytes)}{more}"
                for gpu, more in zip(own.gpus, firmware, strict=True)
            ]
        )
        or "none",
    )
    speeds = [
        " (down)" if nic.up is False else f" at {nic.gbit_per_s:g} Gb/s" if nic.gbit_per_s else "" for nic in own.nics
    ]
    yield "NICs", tally([f"{nic.kind}{' RDMA' * nic.rdma}{speed}" for nic, speed in zip(own.nics, speeds, strict=True)])
    yield "Software", ", ".join(f"{name} {version}" for name, version in own.versions.items())
    yield "Settings", " ".join(f"{name}={value}" for name, value in own.settings.items())


def render_comparison(result: NodeComparison, verbose: bool) -> Iterator[Block]:
    yield Text(result.verdict, bold=True)
    rows = [
        (each.what, listing(hosts, len(hosts) if verbose else 4), value, each.usual or "-")
        for each in result.differences
        for value, hosts in each.odd.items()
    ]
    if rows:
        shown = rows if verbose else rows[:40]
        title = "Differences" + (
            f" ({len(shown)} of {len(rows):,}; --verbose has all)" if len(shown) < len(rows) else ""
        )
        yield TextTable(title, ("<What", "<On", "<There", "<On the rest"), shown)
    yield from warning_blocks(result.warnings, None if verbose else 3)
