"""Lists the redistributions that DTensor makes on its own."""

import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from rankwise.core.text import count, size
from rankwise.parallel import internals
from rankwise.parallel.internals import OpSchema, TorchDispatchMode, name_of, running_backward_node
from rankwise.parallel.rules import pack
from rankwise.parallel.rules.handlers import HANDLERS

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))
_KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "alltoall")


@dataclass(frozen=True)
class Redistribution:
    op: str
    source: str  # file:line. For a backward pass it is the line of the forward one.
    backward: bool
    before: tuple[str, ...]  # the placements of each input that moved
    after: tuple[str, ...]
    collective: str  # several are joined by " + "
    size_bytes: int  # that this rank put in
    removed_by_pack: bool


@dataclass
class Redistributions:
    redistributions: list[Redistribution] = field(default_factory=list)

    def __iter__(self) -> Iterator[Redistribution]:
        return iter(self.redistributions)

    def __len__(self) -> int:
        return len(self.redistributions)

    def __getitem__(self, index: int) -> Redistribution:
        return self.redistributions[index]

    def __str__(self) -> str:
        if not self.redistributions:
            return "No hidden redistribution."
        removed = sum(each.removed_by_pack for each in self)
        total = size(sum(each.size_bytes for each in self))
        lines = [f"{count(len(self), 'hidden redistribution')}, of {total}. sharding_rules() removes {removed}."]
        for each, times in sorted(Counter(self).items(), key=lambda pair: -pair[0].size_bytes * pair[1]):
            moves = "; ".join(f"{old} -> {new}" for old, new in zip(each.before, each.after, strict=True))
            what = f"{each.op}{' (backward)' * each.backward}: {moves}"
            cost = f"{f'{times} x ' * (times > 1)}{each.collective} of {size(each.size_bytes)}"
            lines.append(f"  {each.source}: {what}, {cost}{', removed by the pack' * each.removed_by_pack}")
        return "\n".join(lines)


class _CollectiveWatcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen: list[tuple[str, int]] = []

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kind := next((each for each in _KINDS if each in name_of(op)), None):
            self.seen.append((kind.replace("alltoall", "all_to_all"), args[0].numel() * args[0].element_size()))
        return op(*args, **(kwargs or {}))


def _source(node: Any) -> str:
    lines = node.metadata.get("traceback_", ()) if node else ()
    places: list[Any] = [own.groups() for line in lines if (own := re.search(r'File "(.*)", line (\d+)', line))]
    places = places or [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)][::-1]
    return next((f"{file}:{line}" for file, line in reversed(places) if not file.startswith(_LIBRARIES)), "unknown")


def _moves(given: OpSchema, wanted: OpSchema) -> list[tuple[Any, Any]]:
    """Taking part of a whole value is free."""
    pairs = zip(internals.specs_in(given), internals.specs_in(wanted), strict=True)
    return [
        (old.placements, new.placements)
        for old, new in pairs
        if any(
            one != other and not one.is_replicate() for one, other in zip(old.placements, new.placements, strict=True)
        )
    ]


def _pack_removes(given: OpSchema) -> bool:
    if given.op in HANDLERS:
        return not any(each.is_partial() for spec in internals.specs_in(given) for each in spec.placements)
    with suppress(RuntimeError):
        decision = pack.decide(given)
        return not decision.needs_redistribute or not _moves(given, decision.redistribute_schema)
    return False


@contextmanager
def explain_redistributions() -> Iterator[Redistributions]:
    """Collect each collective that an operator's sharding rule causes in an eager step. It slows the step."""
    report = Redistributions()

    def watch(given: OpSchema, wanted: OpSchema, redistribute: Callable[[], None]) -> None:
        with _CollectiveWatcher() as mode:
            redistribute()
        if mode.seen:
            node, moves = running_backward_node(), _moves(given, wanted)
            before, after = (tuple("".join(map(str, each[side])) for each in moves) for side in (0, 1))
            kinds, sizes = zip(*mode.seen, strict=True)
            own = (str(given.op), _source(node), node is not None, before, after, " + ".join(kinds), sum(sizes))
            report.redistributions.append(Redistribution(*own, _pack_removes(given)))

    # Anomaly mode is what makes autograd remember where each node was made.
    with torch.autograd.set_detect_anomaly(True, check_nan=False), internals.watching_redistributions(watch):
        yield report
