"""Turns the values that a user gave into plans: one for each combination."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import product
from typing import Any, TypeVar

from rankwise.analysis.plan.layers import Move
from rankwise.analysis.plan.plans import GroupChoice, Plan, Rate
from rankwise.analysis.plan.schedules import Schedule
from rankwise.core.collectives import MOST_RANKS
from rankwise.core.errors import RankwiseError
from rankwise.core.ranges import parse_numbers

Value = str | float
Values = Value | Iterable[Value] | None  # one, several, or several in one text with commas
Bandwidths = str | Iterable[str] | Mapping[str, Values] | None
Moves = str | tuple[int, int, int] | Iterable[str | tuple[int, int, int]] | None

MOST_PLANS = 256
_MOST_MICROBATCHES = 4096
_LEAST_BUCKET_MB, _MOST_BUCKET_MB = 0.001, 1e7
_LEAST_GB_PER_S, _MOST_GB_PER_S = 1e-6, 1e6

_NUMBER = r"(\d{1,12}(?:\.\d*)?(?:e[-+]?\d{1,2})?|\.\d+)"
_RATE = re.compile(rf"{_NUMBER}\s*(?:([KMGTkmgt])(i?)(B|b|(?i:bit|byte)s?)(?:/s|ps)?)?", re.ASCII)
_SCHEDULES = {
    "gpipe": Schedule.GPIPE,
    "1f1b": Schedule.ONE_F_ONE_B,
    "interleaved": Schedule.INTERLEAVED,
    "interleaved1f1b": Schedule.INTERLEAVED,
}

_Parsed = TypeVar("_Parsed")


def plans_of(
    *,
    data_parallel: Values,
    bandwidth: Bandwidths,
    bucket_mb: Values,
    overlap: str | Iterable[str],
    microbatches: Values,
    schedule: Values,
    move_layers: Moves,
) -> list[Plan]:
    rates = _rates(bandwidth)
    choices: tuple[list[Any], ...] = (
        _choices(data_parallel, lambda text: _whole(text, "--data-parallel", MOST_RANKS)),
        _choices(bucket_mb, _bucket_mb),
        _choices(microbatches, lambda text: _whole(text, "--microbatches", _MOST_MICROBATCHES)),
        _choices(schedule, _schedule),
        move_choices(move_layers),
    )
    if (number := math.prod(len(values) for values in (*choices, *rates))) > MOST_PLANS:
        raise RankwiseError(f"Those values make {number:,} combinations, and the most is {MOST_PLANS}. Give fewer.")
    texts = _listed(overlap)
    overlaps = tuple(
        group_of(group, "--overlap") for text in texts for group in re.split(r",(?=\s*[^\d\s])", text) if group.strip()
    )
    return [
        Plan(
            data_parallel=replicas,
            rates=its_rates,
            bucket_mb=cap_mb,
            overlaps=overlaps,
            microbatches=count,
            schedule=name,
            moves=moves,
        )
        for replicas, cap_mb, count, name, moves in product(*choices)
        for its_rates in product(*rates)
    ]


def group_of(text: str, option: str) -> GroupChoice:
    """PyTorch names groups with single numbers, and no group has a single rank. So several numbers are ranks."""
    text = text.strip()
    lists_ranks = not text.strip("0123456789,-[] ") and any(mark in text for mark in ",- ")
    return tuple(parse_numbers(text, option)) if lists_ranks else text


def _listed(values: object) -> list[str]:
    if values is None:
        return []
    return [
        str(value) for value in (values if isinstance(values, Iterable) and not isinstance(values, str) else [values])
    ]


def _texts(values: Values) -> list[str]:
    return [item.strip() for value in _listed(values) for item in value.split(",") if item.strip()]


def _choices(values: Values, parse: Callable[[str], _Parsed]) -> list[_Parsed | None]:
    return list(dict.fromkeys(map(parse, _texts(values)))) or [None]


def _whole(text: str, option: str, most: int) -> int:
    if not re.fullmatch(r"\d{1,9}(?:\.0)?", text, re.ASCII) or not 1 <= float(text) <= most:
        raise RankwiseError(f"{option} takes whole numbers from 1 to {most:,}, such as 8 or 8,16,32, not {text!r}.")
    return int(float(text))


def _bucket_mb(text: str) -> float:
    found = re.fullmatch(rf"{_NUMBER}\s*(?:Mi?B?)?", text, re.ASCII | re.IGNORECASE)
    if not found or not _LEAST_BUCKET_MB <= float(found[1]) <= _MOST_BUCKET_MB:
        raise RankwiseError(
            f"--bucket-mb takes megabytes from {_LEAST_BUCKET_MB}, such as 25 or 5,25,100, not {text!r}."
        )
    return float(found[1])


def _schedule(text: str) -> Schedule:
    """Also under PyTorch's names, such as `ScheduleInterleaved1F1B`."""
    name = re.sub(r"[-_ ]", "", text.lower()).removeprefix("schedule")
    if name not in _SCHEDULES:
        raise RankwiseError(f"--schedule takes gpipe, 1f1b or interleaved, not {text!r}.")
    return _SCHEDULES[name]


def _rates(bandwidth: Bandwidths) -> list[list[Rate]]:
    """For each group, its choices."""
    if isinstance(bandwidth, Mapping):
        given = [(str(group), _texts(values)) for group, values in bandwidth.items()]
    else:
        texts = _listed(bandwidth)
        settings = (setting for text in texts for setting in re.split(r",(?=\s*[A-Za-z][^,=]*=)", text))
        given = [(group, _texts(values)) for group, _, values in (setting.rpartition("=") for setting in settings)]
    by_group: dict[GroupChoice, list[Rate]] = {}
    for name, values in given:
        if not (name.strip() and values):
            raise RankwiseError("--bandwidth takes a group and a rate, such as data=50GB/s or data=100,200,400Gbit/s.")
        group = group_of(name, "--bandwidth")
        by_group.setdefault(group, []).extend(Rate(group, rate) for rate in _gb_per_s(values))
    return [list(dict.fromkeys(rates)) for rates in by_group.values()]


def _gb_per_s(texts: list[str]) -> Iterable[float]:
    """A number without a unit has that of the next one that has any, or else is in GB/s."""
    unit, rates = 1.0, []
    for text in reversed(texts):
        found = _RATE.fullmatch(text)
        if found and found[2]:
            _, prefix, binary, word = found.groups()
            if prefix.islower() and word == "b" and not text.endswith("ps"):
                raise RankwiseError(
                    f"{text!r} could be bytes or bits. Write {prefix.upper()}B/s or {prefix.upper()}bit/s."
                )
            is_bytes = word == "B" or word.lower().startswith("byte")
            unit = (1024 if binary else 1000) ** (1 + "kmgt".index(prefix.lower())) / 1e9 / (1 if is_bytes else 8)
        if not found or not _LEAST_GB_PER_S <= float(found[1]) * unit <= _MOST_GB_PER_S:
            raise RankwiseError(f"--bandwidth takes a rate above 0, such as 50GB/s or 400Gbit/s, not {text!r}.")
        rates.append(float(f"{float(found[1]) * unit:.6g}"))
    return reversed(rates)


def move_choices(moves: Moves) -> list[tuple[Move, ...]]:
    """Commas part the choices, and plus signs the moves of one choice. A bare number repeats the last two stages."""
    items = list(moves) if isinstance(moves, list | tuple) else _listed(moves)
    if items and all(isinstance(item, int) for item in items):
        items = [":".join(map(str, items))]
    choices: list[tuple[Move, ...]] = []
    for text in _texts([item if isinstance(item, str) else ":".join(map(str, item)) for item in items]):
        if text.isdigit() and choices:
            *earlier, last = choices[-1]
            text = "+".join([*map(str, earlier), f"{last.source}:{last.target}:{text}"])
        choices.append(tuple(map(_move, text.split("+"))))
    return list(dict.fromkeys(choices)) or [()]


def _move(text: str) -> Move:
    found = re.fullmatch(r"\s*(\d{1,6}):(\d{1,6}):(\d{1,6})\s*", text, re.ASCII)
    move = found and Move(*map(int, found.groups()))
    if not move or move.source == move.target or not move.layers:
        raise RankwiseError(
            f"--move-layers takes two stages, counted from 0, and a number of layers, such as 3:2:1, not {text!r}."
        )
    return move
