"""Reads the keys around the events array. Damage to one key does not hide the others.

PyTorch describes the job under `distributedInfo`. Where rankwise recorded the trace, it adds notes under `rankwise`.
"""

import json
import re
from typing import Any

from rankwise.core.collectives import MOST_RANKS, Members
from rankwise.core.settings import communication_settings
from rankwise.traces.header import Header
from rankwise.traces.values import parse_members, whole_number

_Object = dict[str, Any]

_KEYS = ("distributedInfo", "baseTimeNanoseconds", "host_name", "deviceProperties", "rankwise")
_VALUE = json.JSONDecoder(strict=False)
_RANK_OR_WORLD_SIZE = re.compile(r'"(rank|world_size)"\s*:\s*(\d+)\s*[,}]')
_SALVAGED_CHARS = 200  # how far into a damaged value to look for those two
_PLACEHOLDER_LABELS = ("default_pg", "undefined")
# Some ROCm releases leave the name empty. By the architecture's two numbers, the compute units and the GiB of memory.
_UNNAMED_DEVICES: dict[tuple[int | None, ...], str] = {
    (9, 4, 304, 192): "AMD Instinct MI300X",
    (9, 4, 304, 256): "AMD Instinct MI325X",
}
# Values past these limits are taken for damage.
_LATEST_BASE_NS = 2**62
_LONGEST_STEP_US = 1e12  # 11 days


def parse_header(before: bytes, after: bytes) -> Header:
    """From the text on both sides of the events array."""
    values = _top_level_values(before, after)
    distributed = _object(values.get("distributedInfo"))
    notes = _object(values.get("rankwise"))
    if not distributed and notes.get("backend"):  # the group was made after the profiler started
        distributed = notes
    world_size = whole_number(distributed.get("world_size"), MOST_RANKS) or None
    devices = list(_objects(values.get("deviceProperties")))
    return Header(
        rank=whole_number(distributed.get("rank"), MOST_RANKS),
        world_size=world_size,
        backend=_text(distributed.get("backend")),
        host=_text(values.get("host_name")) or _text(notes.get("host")),
        base_ns=whole_number(values.get("baseTimeNanoseconds"), _LATEST_BASE_NS),
        groups=_groups(distributed, notes, world_size),
        device=_device(devices[0] if devices else {}),
        devices_on_host=len(devices),
        group_labels=_group_labels(distributed, notes),
        setup=_setup(notes),
        absent=tuple(_text_items(notes.get("absent"))),
        unprofiled_step_us=_step_times_us(notes.get("unprofiled_step_us")),
    )


def own_notes(before: bytes, after: bytes) -> _Object:
    """What rankwise added to a trace that it recorded, unchecked."""
    return _object(_top_level_values(before, after).get("rankwise"))


def _top_level_values(before: bytes, after: bytes) -> _Object:
    """The whole object if it parses, and otherwise each of the wanted keys by itself."""
    text = (before + b'"traceEvents":[]' + after).decode("utf-8", "replace")
    try:
        whole = _VALUE.raw_decode(text.lstrip())[0]
        if isinstance(whole, dict):
            return whole
    except (ValueError, RecursionError):
        pass
    values: _Object = {}
    for key in _KEYS:
        if found := re.search(rf'"{key}"\s*:\s*', text):
            try:
                values[key] = _VALUE.raw_decode(text, found.end())[0]
            except (ValueError, RecursionError):
                values[key] = dict(_RANK_OR_WORLD_SIZE.findall(text[found.end() : found.end() + _SALVAGED_CHARS]))
    return values


def _device(properties: _Object) -> tuple[str, int]:
    memory_bytes = whole_number(properties.get("totalGlobalMem")) or 0
    described = [whole_number(properties.get(key)) for key in ("computeMajor", "computeMinor", "numSms")]
    unnamed = _UNNAMED_DEVICES.get((*described, round(memory_bytes / 2**30)), "")
    return _text(properties.get("name")) or unnamed, memory_bytes


def _groups(distributed: _Object, notes: _Object, world_size: int | None) -> tuple[tuple[str, Members], ...]:
    """The groups that PyTorch lists, and then those that only rankwise noted."""
    groups: list[tuple[str, Members]] = []
    for config in _objects(distributed.get("pg_config")):
        size = whole_number(config.get("pg_size"), MOST_RANKS)
        members = parse_members(config.get("ranks"), size)
        if members is None and size and size == world_size:
            members = range(size)
        if members is not None:
            groups.append((str(config.get("pg_name", "")), members))
    noted = {str(group.get("name")): parse_members(group.get("ranks"), None) for group in _objects(notes.get("groups"))}
    groups += [(name, members) for name, members in noted.items() if members and (name, members) not in groups]
    return tuple(groups)


def _group_labels(distributed: _Object, notes: _Object) -> tuple[tuple[str, str], ...]:
    """Each of the three places overrides the ones before it."""
    labels: dict[str, str | None] = {}
    for config in _objects(distributed.get("pg_config")):
        labels[str(config.get("pg_name"))] = _text(config.get("pg_desc"))
    for group in _objects(notes.get("groups")):
        labels[str(group.get("name"))] = _text(group.get("description"))
    for mesh in _objects(notes.get("meshes")):
        for name, dimension in zip(_list(mesh.get("groups")), _list(mesh.get("names")), strict=False):
            labels[str(name)] = _text(dimension)
    return tuple((name, label) for name, label in labels.items() if label and label not in _PLACEHOLDER_LABELS)


def _setup(notes: _Object) -> tuple[tuple[str, str], ...]:
    settings = communication_settings(dict(_text_items(notes.get("settings"))))
    return (*_text_items(notes.get("versions")), *settings.items())


def _step_times_us(listed: Any) -> tuple[float, ...]:
    return tuple(time for time in _list(listed) if type(time) in (int, float) and 0 < time < _LONGEST_STEP_US)


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _object(value: Any) -> _Object:
    return value if isinstance(value, dict) else {}


def _objects(value: Any) -> list[_Object]:
    return [item for item in _list(value) if isinstance(item, dict)]


def _text_items(value: Any) -> list[tuple[str, str]]:
    return [(_text(key) or "", _text(item) or "") for key, item in _object(value).items()]


def _text(value: Any) -> str | None:
    """JSON can escape a lone surrogate, which could not be written out again, so those are replaced."""
    return value.encode("utf-8", "replace").decode() if isinstance(value, str) and value else None
