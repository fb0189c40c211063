"""Reads `nvidia-smi`, in its text and XML forms across driver versions."""

import re
from dataclasses import dataclass
from xml.etree import ElementTree

from rankwise.node.host import Host, Output
from rankwise.node.results import Gpu

QUERY, XML_QUERY = ("nvidia-smi", "-q"), ("nvidia-smi", "-q", "-x")
LINKS, LINK_ERRORS = ("nvidia-smi", "nvlink", "--status"), ("nvidia-smi", "nvlink", "-e")
PEERS = ("nvidia-smi", "topo", "-p2p", "r")
_NOT_GIVEN = re.compile(
    r"n/a|\[n/a\]|\[?not supported\]?|unknown error|\[?insufficient permissions\]?|.*gpu is lost.*|", re.I
)
_FIELD = re.compile(r"(.+?)(?:\s+:\s*(.*))?")
_LOST = re.compile(r"^.*(?:Unable to determine the device handle|GPU is lost|fallen off the bus).*$", re.MULTILINE)


@dataclass(frozen=True)
class NvidiaCard:
    fields: dict[str, str]  # by path, in lower-case letters and digits with slashes between

    def matching(self, pattern: str) -> dict[str, str]:
        """The fields that hold a value. One pattern covers a field's names in both forms."""
        return {
            path: text
            for path, text in self.fields.items()
            if re.fullmatch(pattern, path) and not _NOT_GIVEN.fullmatch(text)
        }

    def raw(self, pattern: str) -> list[str]:
        """Also what stands in the place of a value that could not be read."""
        return [text for path, text in self.fields.items() if re.fullmatch(pattern, path) and text.strip("[]") != "N/A"]

    def get(self, pattern: str) -> str | None:
        return next(iter(self.matching(pattern).values()), None)

    def total(self, pattern: str) -> int:
        return sum(int(text) for text in self.matching(pattern).values() if text.isdecimal() and len(text) < 20)

    def describe(self) -> Gpu:
        memory = re.match(r"(\d{1,12}) MiB", self.get("fbmemoryusage/total") or "")
        firmware = {name: text for name in ("vbios", "gsp") if (text := self.get(f"{name}(firmware)?version"))}
        address = self.get("pci/(pci)?busid")
        about = (self.get("productname"), address and address[-12:].lower(), self.get("productarchitecture"))
        return Gpu("nvidia", *about, int(memory[1]) << 20 if memory else None, firmware)


@dataclass(frozen=True)
class Smi:
    output: Output
    cards: list[NvidiaCard]
    top: NvidiaCard  # the fields outside any GPU

    @property
    def lost(self) -> list[str]:
        return list(dict.fromkeys(line.strip()[:200] for line in _LOST.findall(self.output.text)))

    @property
    def problem(self) -> str | None:
        if self.output.problem or not self.cards:
            return self.output.problem or "nvidia-smi's output cannot be understood"
        whole = self.top.get("attachedgpus") in (None, str(len(self.cards)))
        return None if whole else f"nvidia-smi describes {len(self.cards)} of its {self.top.get('attachedgpus')} GPUs"


def query(host: Host) -> Smi:
    first = parse(host.run(*QUERY))
    if first.cards or first.output.hung or first.output.missing:
        return first
    return second if (second := parse(host.run(*XML_QUERY))).cards else first


def parse(output: Output) -> Smi:
    top, *cards = _from_xml(output.text) if "<nvidia_smi_log" in output.text else _from_text(output.text)
    cards = [fields for fields in cards if "productname" in fields]
    return Smi(output, [NvidiaCard(fields) for fields in cards], NvidiaCard(top))


def _key(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def _from_text(text: str) -> list[dict[str, str]]:
    tables: list[dict[str, str]] = [{}]
    sections: list[tuple[int, str]] = []
    for line in filter(str.strip, text.splitlines()):
        line = line[:300].rstrip()
        if re.match(r"GPU [0-9A-Fa-f]+:", line):
            tables, sections = [*tables, {}], []
            continue
        depth, field = len(line) - len(line.lstrip()), _FIELD.fullmatch(line.strip())
        assert field
        sections = [each for each in sections if each[0] < depth]
        if field[2] is None:
            sections.append((depth, _key(field[1])))
        else:
            tables[-1 if depth else 0]["/".join([*(name for _, name in sections), _key(field[1])])] = field[2]
    return tables


def _from_xml(text: str) -> list[dict[str, str]]:
    def flattened(element: ElementTree.Element, prefix: str = "") -> dict[str, str]:
        fields = {}
        for child in element:
            if not len(child):
                fields[prefix + _key(child.tag)] = (child.text or "").strip()
            elif child.tag != "gpu" and prefix.count("/") < 5:
                fields |= flattened(child, f"{prefix}{_key(child.tag)}/")
        return fields

    try:  # from the root on, so that no DOCTYPE is read
        root = ElementTree.fromstring(text[text.index("<nvidia_smi_log") : text.rfind(">") + 1])
    except ElementTree.ParseError:
        return [{}]
    return [flattened(root), *map(flattened, root.findall("gpu"))]


def by_gpu(text: str) -> dict[str, list[str]]:
    """The lines under each `GPU 0: ...` of `nvidia-smi nvlink`."""
    pieces = re.split(r"^GPU (\d+):.*$", text, flags=re.MULTILINE)[1:]
    return {gpu: lines.strip().splitlines() for gpu, lines in zip(pieces[::2], pieces[1::2], strict=True)}
