"""Groups whose transfers are slower than like transfers in like groups."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwise.analysis.findings import advice
from rankwise.analysis.findings.contrast import persistent
from rankwise.analysis.findings.evidence import longest_transfers
from rankwise.analysis.findings.suspect import Caveat, Suspect
from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.job.model import Job
from rankwise.analysis.job.replay import Change
from rankwise.analysis.results import Confidence, FindingKind
from rankwise.analysis.study import Study
from rankwise.core.arrays import Floats, Ints, groups, median, median_along, sum_by
from rankwise.core.collectives import Kind
from rankwise.core.text import duration, numbered, size

_LEAST_RATIO = 1.15
_LIKE_SIZES = 1.5


class _Slow(NamedTuple):
    group: int
    collectives: Ints
    own_ns: float
    usual_ns: float
    doubtful: bool  # it may be slower only because it leaves its host

    @property
    def excess_ns(self) -> float:
        return (self.own_ns - self.usual_ns) * len(self.collectives)


def find_slow_links(study: Study) -> Iterator[Suspect]:
    job = study.job
    slow = [each for like, doubtful in _like_transfers(study) for each in _slower(job, like, doubtful)]
    # One bad link slows every group that crosses it, and the ranks that they share are where it is.
    clusters: list[tuple[set[int], list[_Slow]]] = []
    for each in sorted(slow, key=lambda each: -each.excess_ns):
        members = set(job.groups[each.group].members or ())
        shared = next((cluster for cluster in clusters if cluster[0] & members), None)
        if shared is None:
            clusters.append((members, [each]))
        else:
            shared[0].intersection_update(members)
            shared[1].append(each)
    # Slow hops along one pipeline that no single rank explains are that whole group's.
    chains: list[tuple[set[int], list[_Slow]]] = []
    for ranks, parts in clusters:
        hops = _hops(job, parts)
        if chain := next((each for each in chains if hops & _hops(job, each[1])), None):
            chain[1].extend(parts)
            chain[0].update(_hops(job, chain[1]))
        else:
            chains.append((ranks, parts))
    for ranks, parts in chains[:8]:
        yield _suspect(job, sorted(ranks), parts)


def _hops(job: Job, parts: list[_Slow]) -> set[int]:
    """The ranks of these transfers, if they are all sends."""
    pairs = [job.groups[part.group] for part in parts]
    return (
        {rank for pair in pairs for rank in pair.members or ()} if all(pair.point_to_point for pair in pairs) else set()
    )


def _like_transfers(study: Study) -> Iterator[tuple[Ints, bool]]:
    """Sets of collectives that should take equally long, and whether they may cross different networks."""
    job, collectives = study.job, study.job.collectives
    usable = np.flatnonzero(collectives.matched & collectives.complete & (collectives.step >= 0))
    row_of = {rank: row for row, rank in enumerate(job.ranks)}
    sets: dict[tuple[int, int, bool | None, bool, str], dict[tuple[int, ...], list[Ints]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for key, positions in groups(collectives.group[usable] * len(KINDS) + collectives.kind[usable]):
        group, kind = divmod(key, len(KINDS))
        rows = [row_of[rank] for rank in job.groups[group].members or () if rank in row_of]
        hosts = {job.hosts[row] for row in rows}
        own = usable[positions]
        sized = not np.isnan(collectives.size_bytes[own]).any()
        roles = tuple(sorted({study.layout.role[row] for row in rows}))
        if rows:
            reach = None if None in hosts else len(hosts) > 1
            sets[kind, len(rows), reach, sized, study.layout.purposes[group]][roles].append(own)
    for (kind, _, reach, sized, _), by_roles in sets.items():
        # A pipeline's stages have the same layers and activations, so even unsized transfers may be alike.
        between_stages = KINDS[kind] is Kind.SEND
        apart = not (sized and reach is not None) and all(len(each) > 1 for each in by_roles.values())
        apart |= not sized and not between_stages
        for members in by_roles.values() if apart else [[own for each in by_roles.values() for own in each]]:
            doubtful = reach is None and not apart and len(by_roles) > 1
            yield from ((like, doubtful) for like in _by_size(job, np.concatenate(members)) if len(members) > 1)


def _by_size(job: Job, chosen: Ints) -> Iterator[Ints]:
    chosen = chosen[np.argsort(job.collectives.size_bytes[chosen], kind="stable")]
    sizes = np.nan_to_num(job.collectives.size_bytes[chosen])
    first = 0
    while first < len(chosen):
        last = int(np.searchsorted(sizes, sizes[first] * _LIKE_SIZES, "right"))
        yield chosen[first:last]
        first = last


def _slower(job: Job, like: Ints, doubtful: bool) -> Iterator[_Slow]:
    collectives = job.collectives
    names, row = np.unique(collectives.group[like], return_inverse=True)
    if len(names) < 2:
        return
    column, opens = collectives.step[like], job.steps.opens
    if len(opens) == 1:  # with one step or none, each collective in turn is a sample
        column, opens = np.zeros(len(like), np.int64), np.zeros(5, bool)
        for _, positions in groups(row):
            column[np.sort(positions)] = np.arange(len(positions)) * 5 // len(positions)
    cell, shape = row * len(opens) + column, (len(names), len(opens))
    counts = np.bincount(cell, minlength=shape[0] * shape[1]).reshape(shape)
    times = sum_by(cell, collectives.transfer[like], counts.size).reshape(shape) / np.where(counts, counts, np.nan)
    high = persistent(times, opens).high
    level: Floats = median_along(times, 1)
    sizes = sum_by(row, np.nan_to_num(collectives.size_bytes[like], nan=1), len(names)) / counts.sum(1)
    for index in np.flatnonzero(high).tolist():
        usual = median(level[~high]) * max(sizes[index] / max(median(sizes[~high]), 1), 1)
        if level[index] > _LEAST_RATIO * usual:
            yield _Slow(int(names[index]), like[row == index], float(level[index]), usual, doubtful)


def _suspect(job: Job, ranks: list[int], parts: list[_Slow]) -> Suspect:
    share = np.zeros(len(job.collectives.kind))
    for part in parts:
        share[part.collectives] = 1 - part.usual_ns / part.own_ns
    worst = parts[0]
    kind, size_bytes = (
        KINDS[job.collectives.kind[worst.collectives[0]]],
        job.collectives.size_bytes[worst.collectives[0]],
    )
    group = numbered("rank", job.groups[worst.group].members or ())
    crossed = len({job.groups[part.group].members for part in parts})
    where = f"through {numbered('rank', ranks)}, in {crossed} groups," if crossed > 1 else f"among {group}"
    caveats = []
    if worst.doubtful:
        text = "The traces name no hosts, so this may simply be the link that leaves a host."
        caveats.append(Caveat(Confidence.MEDIUM, text))
    if np.isnan(size_bytes):
        caveats.append(Caveat(Confidence.MEDIUM, "The traces give no sizes, so the groups are assumed to send alike."))
    usual = duration(worst.usual_ns / 1000)
    return Suspect(
        kind=FindingKind.SLOW_LINK,
        rows=np.searchsorted(job.ranks, ranks).tolist(),
        cause=None,
        change=Change(job.transfers(share > 0, share)),
        claim=(
            f"Transfers {where} are slow: each {kind}{'' if np.isnan(size_bytes) else f' of {size(size_bytes)}'} takes "
            f"{duration(worst.own_ns / 1000)} once all have arrived, against {usual} in like groups."
        ),
        advice=advice.BY_KIND[FindingKind.SLOW_LINK],
        evidence=longest_transfers(
            job, np.isin(np.arange(len(share)), worst.collectives), f"of transfer; {usual} is usual"
        ),
        caveats=tuple(caveats),
    )
