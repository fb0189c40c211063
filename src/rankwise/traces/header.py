"""What a trace says about itself, outside its events."""

import json
import re
from dataclasses import dataclass
from typing import Any

from rankwise.core.collectives import MOST_RANKS, Members, members_of
from rankwise.core.settings import communication_settings

_KEYS = ("distributedInfo", "baseTimeNanoseconds", "host_name", "deviceProperties", "rankwise")
_VALUE = json.JSONDecoder(strict=False)


@dataclass(frozen=True)
class Header:
    rank: int | None = None
    world_size: int | None = None
    backend: str | None = None
    host: str | None = None
    base_ns: int | None = None
    groups: tuple[tuple[str, Members], ...] = ()  # by name, in the order they were made
    device: tuple[str, int] = ("", 0)  # the first one's name and bytes of memory
    group_labels: tuple[tuple[str, str], ...] = ()  # by name: its device-mesh dimension, or else its description
    # The rest is known only where rankwise recorded the trace.
    setup: tuple[tuple[str, str], ...] = ()  # versions and environment variables
    unprofiled_step_us: tuple[float, ...] = ()  # the steps before the profiler started


def parse_header(before: bytes, after: bytes) -> Header:
    """Read the keys on both sides of the events array. Damage to one key does not hide the others."""
    values = _values((before + b'"traceEvents":[]' + after).decode("utf-8", "replace"))
    info = values.get("distributedInfo")
    info = info if isinstance(info, dict) else {}
    world_size = whole_number(info.get("world_size"), MOST_RANKS) or None
    device = next(iter(_objects(values.get("deviceProperties"))), {})
    facts = values.get("rankwise")
    facts = facts if isinstance(facts, dict) else {}
    if not info and facts.get("backend"):  # the group was made after the profiler started
        info, world_size = facts, whole_number(facts.get("world_size"), MOST_RANKS) or None
    groups = list(filter(None, (_group(entry, world_size) for entry in _objects(info.get("pg_config")))))
    own = {str(each.get("name")): parse_members(each.get("ranks"), None) for each in _objects(facts.get("groups"))}
    groups += [(name, members) for name, members in own.items() if members and (name, members) not in groups]
    return Header(
        rank=whole_number(info.get("rank"), MOST_RANKS),
        world_size=world_size,
        backend=_text(info.get("backend")),
        host=_text(values.get("host_name")) or _text(facts.get("host")),
        base_ns=whole_number(values.get("baseTimeNanoseconds"), 2**62),
        groups=tuple(groups),
        device=(_text(device.get("name")) or "", whole_number(device.get("totalGlobalMem")) or 0),
        group_labels=tuple(_group_labels(info, facts).items()),
        setup=tuple(
            _texts(facts.get("versions")) + list(communication_settings(dict(_texts(facts.get("settings")))).items())
        ),
        unprofiled_step_us=tuple(
            each for each in _list(facts.get("unprofiled_step_us")) if type(each) in (int, float) and 0 < each < 1e12
        ),
    )


def _group_labels(info: dict[str, Any], facts: dict[str, Any]) -> dict[str, str]:
    labels = {str(each.get("pg_name")): _text(each.get("pg_desc")) for each in _objects(info.get("pg_config"))}
    labels |= {str(each.get("name")): _text(each.get("description")) for each in _objects(facts.get("groups"))}
    for mesh in _objects(facts.get("meshes")):
        labels.update(zip(map(str, _list(mesh.get("groups"))), map(_text, _list(mesh.get("names"))), strict=False))
    return {name: label for name, label in labels.items() if label and label not in ("default_pg", "undefined")}


def whole_number(value: Any, limit: int = 2**63) -> int | None:
    """The value as an integer from 0 up to the limit, whether it was written as a number or as text."""
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 20:
        value = int(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and 0 <= value < limit else None


def parse_members(listed: Any, size: int | None) -> Members | None:
    """A group's ranks from a list, or from its text. Kineto cuts a list of over 30 short with `...`."""
    cut = isinstance(listed, str) and "..." in listed
    if isinstance(listed, str):
        listed = re.findall(r"\d+", listed.partition("...")[0])
    if not isinstance(listed, list):
        return None
    ranks = [rank for item in listed if (rank := whole_number(item, MOST_RANKS)) is not None]
    members = members_of(ranks) if ranks and len(set(ranks)) == len(listed) else None
    if not cut:
        return members
    if size and isinstance(members, range):
        return range(members.start, members.start + members.step * size, members.step)
    return None


def _values(text: str) -> dict[str, Any]:
    try:
        whole = _VALUE.raw_decode(text.lstrip())[0]
        if isinstance(whole, dict):
            return whole
    except (ValueError, RecursionError):
        pass
    values: dict[str, Any] = {}
    for key in _KEYS:
        if found := re.search(rf'"{key}"\s*:\s*', text):
            try:
                values[key] = _VALUE.raw_decode(text, found.end())[0]
            except (ValueError, RecursionError):
                numbers = re.findall(r'"(rank|world_size)"\s*:\s*(\d+)\s*[,}]', text[found.end() : found.end() + 200])
                values[key] = dict(numbers)
    return values


def _group(entry: dict[str, Any], world_size: int | None) -> tuple[str, Members] | None:
    size = whole_number(entry.get("pg_size"), MOST_RANKS)
    members = parse_members(entry.get("ranks"), size)
    if members is None and size and size == world_size:
        members = range(size)
    return None if members is None else (str(entry.get("pg_name", "")), members)


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in _list(value) if isinstance(item, dict)]


def _texts(value: Any) -> list[tuple[str, str]]:
    return [(_text(key) or "", _text(each) or "") for key, each in value.items()] if isinstance(value, dict) else []


def _text(value: Any) -> str | None:
    return value.encode("utf-8", "replace").decode() if isinstance(value, str) and value else None
