"""The GPUs' drivers and health."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from rankwise.core.text import count, listing, numbered
from rankwise.node import nvidia
from rankwise.node.checks.definition import FAIL, OK, SKIPPED, UNKNOWN, WARN, Seen, check
from rankwise.node.host import Host
from rankwise.node.node import Node
from rankwise.node.results import Status
from rankwise.node.software import numbers

_LEAST_DRIVER = {11: 450, 12: 525, 13: 580}  # by CUDA's major version
UNCORRECTABLE = "eccerrors/volatile/(.ramuncorrectable.*|doublebit/total)"
_SLOWDOWNS = {
    "hwpowerbrakeslowdown": (FAIL, "the power brake is on"),
    "hwthermalslowdown": (FAIL, "a hardware thermal slowdown is on"),
    "hwslowdown": (FAIL, "a hardware slowdown is on"),
    "swthermalslowdown": (WARN, "a thermal slowdown is on"),
    "swpowercap": (OK, "the power cap is reached, as is usual under load,"),
}


def on_each_nvidia_card(node: Node, look: Callable[[nvidia.NvidiaCard], Iterable[tuple[Status, str]]]) -> Seen:
    """Says each thing once, with the GPUs that show it."""
    if node.has_nvidia and node.smi.problem:
        yield UNKNOWN, node.smi.problem
    found = defaultdict(list)
    for index, card in enumerate(node.smi.cards):
        for seen in look(card):
            found[seen].append(index)
    yield from ((status, f"{text} for {numbered('GPU', indexes)}") for (status, text), indexes in found.items())


@check(
    "A tool that hangs or fails most often means a driver or a GPU in trouble, and much else cannot be checked "
    "without it.",
    "Run the tool by hand, and read dmesg. After a driver's upgrade, restart the node.",
)
def vendor_tools(node: Node) -> Seen:
    yield SKIPPED, "there is no NVIDIA or AMD GPU"
    for vendor, tool, present, found in (
        ("nvidia", "nvidia-smi", node.has_nvidia, node.smi),
        ("amd", node.rocm.tool, node.has_amd, node.rocm),
    ):
        on_bus = vendor in node.pci_gpus.values()
        if present and found.problem:
            broken = found.output.hung or (on_bus and found.output.problem and not found.output.missing)
            yield FAIL if broken else UNKNOWN, found.problem
        elif present:
            yield OK, f"{tool} answers"


@check(
    "The job does not start, or runs on other libraries than were meant.",
    "Upgrade the driver or install a build of torch that suits it, and take other ROCm or NCCL folders out of "
    "LD_LIBRARY_PATH.",
)
def driver_runtime(node: Node) -> Seen:
    yield SKIPPED, "there is no NVIDIA or AMD GPU"
    versions, library_path = node.versions, node.host.environment.get("LD_LIBRARY_PATH", "")
    for present, runtime, name in ((node.has_nvidia, "cuda", "nvidia_driver"), (node.has_amd, "hip", "amd_driver")):
        built, driver = numbers(versions.get(runtime)), numbers(versions.get(name))
        if not present:
            continue
        if "torch" not in versions:
            yield UNKNOWN, "torch is not installed beside rankwise, so its runtime is not known"
        elif built is None:
            yield WARN, f"torch {versions['torch']} is not built for {runtime.upper()}"
        elif runtime == "hip":
            yield OK, f"torch's HIP is {versions['hip']}, and ROCm is {versions.get('rocm', 'not installed apart')}"
        elif driver is None or built[0] not in _LEAST_DRIVER:
            yield UNKNOWN, f"the driver is {versions.get(name, 'unreadable')}, and torch's CUDA is {versions[runtime]}"
        else:
            least = _LEAST_DRIVER[built[0]]
            text = f"the driver is {versions[name]}, and torch's CUDA {versions[runtime]} needs {least} or later"
            if driver[0] >= least:
                yield OK, text
            elif "compat" in library_path or node.host.exists("/usr/local/cuda/compat"):
                yield WARN, f"{text}. CUDA's compatibility package may cover that"
            else:
                yield FAIL, text
    if node.torch and node.has_gpus:
        yield from _hidden_libraries(node.host, node.torch, library_path)


def _hidden_libraries(host: Host, torch: Path, library_path: str) -> Seen:
    for folder in filter(None, library_path.split(":")):
        for library in ("libamdhip64.so", "librccl.so", "libnccl.so.2"):
            own = [place for place in (torch / "lib", torch.parent / "nvidia/nccl/lib") if host.exists(place / library)]
            if own and host.exists(f"{folder}/{library}") and host.path(folder).resolve() != own[0].resolve():
                yield WARN, f"{folder}/{library} in LD_LIBRARY_PATH may hide the wheel's"


@check(
    "Such a GPU crashes jobs or gives wrong results.",
    "Drain the node and reset the GPU. If a remapping failed, or Xid 64 comes back, replace it.",
)
def gpu_health(node: Node) -> Seen:
    yield SKIPPED, "there is no NVIDIA or AMD GPU"
    yield from on_each_nvidia_card(node, _memory_health)
    yield from ((FAIL, line) for line in node.smi.lost)
    for index, card in enumerate(node.rocm.cards):
        texts = [
            node.host.read(each) or ""
            for each in (node.host.glob("ras/*_err_count", card.folder) if card.folder else ())
        ]
        errors = [int(found[1]) for text in texts if (found := re.search(r"^ue: (\d{1,18})", text, re.MULTILINE))]
        if any(errors):
            yield FAIL, f"{count(sum(errors), 'uncorrectable error')} on GPU {index}"
        else:
            yield (OK, "no uncorrectable error") if errors else (UNKNOWN, "not every GPU's error counts can be read")
    if node.has_amd and not node.rocm.cards:
        yield UNKNOWN, node.rocm.problem or ""


def _memory_health(card: nvidia.NvidiaCard) -> Seen:
    flags = {
        "remappedrows/(remappedrow)?pending": "a row's remapping is pending",
        "remappedrows/(remappingfailureoccurred|remappedrowfailure)": "a row's remapping failed",
        "retiredpages/pending.*": "a page's retirement is pending",
        "gpuresetstatus/.*": "a reset is needed",
        "eccerrors/(aggregate/sramthresholdexceeded|.*repairpending|unrepairablememory)": "memory needs repair",
    }
    faults = [text for pattern, text in flags.items() if "Yes" in card.matching(pattern).values()]
    faults += [count(errors, "uncorrectable ECC error")] if (errors := card.total(UNCORRECTABLE)) else []
    faults += (
        [f"the driver asks for: {action}"] if (action := card.get("gpurecoveryaction")) not in (None, "None") else []
    )
    yield from ((FAIL, fault) for fault in faults)
    counts = card.raw(UNCORRECTABLE)
    answers = [text for pattern in flags for text in card.raw(pattern)]
    if any(not text.isdecimal() for text in counts) or set(answers) - {"Yes", "No"}:
        yield UNKNOWN, "the memory's state cannot be understood"
    elif counts or card.raw("remappedrows/(remappedrow)?pending"):
        yield OK, "no memory fault"
    else:
        yield UNKNOWN, "no error counts are given, as when ECC is off,"


@check("A GPU that is gone fails every job that expects it.", "Look for Xid 79 in dmesg, and restart the node.")
def gpu_count(node: Node) -> Seen:
    found = max(len(node.smi.cards), len(node.rocm.cards))  # beside one vendor's, another's is a display adapter
    attached = (numbers(node.smi.top.get("attachedgpus")) or (0,))[0]
    dead = [
        each.name
        for each, vendor in node.pci_gpus.items()
        if vendor != "intel" and node.host.read(each / "revision") == "0xff"
    ]
    if dead:
        yield FAIL, f"the GPU at {listing(dead)} does not answer on the bus"
    if node.has_gpus and not found:
        yield UNKNOWN, "the GPUs cannot be listed"
    elif attached > len(node.smi.cards) and attached >= (node.expected_gpus or 0):
        yield UNKNOWN, f"nvidia-smi counts {attached} GPUs, and describes {len(node.smi.cards)}"
    elif node.expected_gpus is not None:
        yield FAIL if found < node.expected_gpus else OK, f"{found} of the {count(node.expected_gpus, 'GPU')} expected"
    else:  # a container or a job's share may rightly see fewer than the bus has
        yield (OK, f"{count(found, 'GPU')}. --gpus N checks the number") if found else (SKIPPED, "there is no GPU")


@check(
    "A slowed GPU is a straggler, and every other rank waits for it.",
    "Check the node's power supplies and cooling. Some slowdowns show only under load.",
)
def throttling(node: Node) -> Seen:
    yield SKIPPED, "there is no NVIDIA GPU"
    yield from on_each_nvidia_card(node, _slowdowns)
    if node.has_amd:
        yield UNKNOWN, "AMD's throttling is not read here: see amd-smi metric --violation under load"


def _slowdowns(card: nvidia.NvidiaCard) -> Seen:
    states = {
        name: card.get(f"clocks(event|throttle)reasons/(clocks(event|throttle)reason)?{name}") for name in _SLOWDOWNS
    }
    active = [name for name, state in states.items() if state == "Active"]
    if {"hwpowerbrakeslowdown", "hwthermalslowdown"} & set(active):  # they say which kind it is
        active = [name for name in active if name != "hwslowdown"]
    yield from (_SLOWDOWNS[name] for name in active)
    read = {name for name, state in states.items() if state in ("Active", "Not Active")}
    if not read >= {"hwslowdown", "swthermalslowdown"} or any(states[name] for name in states.keys() - read):
        yield UNKNOWN, "the clock reasons cannot all be read"
    elif not active:
        yield OK, "no slowdown"


CHECKS = (vendor_tools, driver_runtime, gpu_count, gpu_health, throttling)
