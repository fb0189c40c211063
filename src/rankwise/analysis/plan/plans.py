"""What a user can plan, and how it is put into words."""

from dataclasses import dataclass
from typing import NamedTuple

from rankwise.analysis.plan.layers import Move
from rankwise.analysis.plan.schedules import SCHEDULE_NAMES, Schedule
from rankwise.core.text import count, numbered

GroupChoice = str | tuple[int, ...]  # its name, its purpose, "all", or its ranks


class Rate(NamedTuple):
    group: GroupChoice
    gb_per_s: float  # bus bandwidth


@dataclass(frozen=True)
class Plan:
    """Changes that are made together. What is None or empty stays as recorded."""

    data_parallel: int | None = None
    rates: tuple[Rate, ...] = ()
    bucket_mb: float | None = None
    overlaps: tuple[GroupChoice, ...] = ()
    microbatches: int | None = None
    schedule: Schedule | None = None
    moves: tuple[Move, ...] = ()

    def phrases(self) -> list[str]:
        """Each can follow "with"."""
        phrases = [count(self.data_parallel, "data-parallel rank")] if self.data_parallel else []
        phrases += [f"{group_phrase(rate.group)} at {rate.gb_per_s:g} GB/s" for rate in self.rates]
        if self.bucket_mb:
            phrases.append(f"buckets of {self.bucket_mb:g} MB")
        phrases += [f"the collectives of {group_phrase(group)} overlapped" for group in self.overlaps]
        if self.microbatches:
            phrases.append(microbatches_phrase(self.microbatches))
        if self.schedule:
            phrases.append(f"the {SCHEDULE_NAMES[self.schedule]} schedule")
        return phrases + [
            f"{count(move.layers, 'layer')} moved from stage {move.source} to stage {move.target}"
            for move in self.moves
        ]

    def options(self) -> list[str]:
        """Those of `rankwise what-if` that ask for it."""
        values = [
            ("data-parallel", self.data_parallel),
            *(("bandwidth", f"{group_option(rate.group)}={rate.gb_per_s:g}GB/s") for rate in self.rates),
            ("bucket-mb", self.bucket_mb and f"{self.bucket_mb:g}"),
            *(("overlap", group_option(group)) for group in self.overlaps),
            ("microbatches", self.microbatches),
            ("schedule", self.schedule),
            *(("move-layers", move) for move in self.moves),
        ]
        return [f"--{name} {value}" for name, value in values if value]


def microbatches_phrase(number: int) -> str:
    return f"{number:,} micro-batch{'' if number == 1 else 'es'}"


def group_option(group: GroupChoice) -> str:
    return group if isinstance(group, str) else ",".join(map(str, group))


def group_phrase(group: GroupChoice) -> str:
    if not isinstance(group, str):
        return numbered("rank", group)
    return "every group" if group == "all" else f"group {group}"
