"""Groups whose transfers are slower than like transfers in like groups."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwise.analysis.findings.evidence import longest_transfers
from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.outliers import persistent, spikes
from rankwise.analysis.findings.suspect import Caveat, Suspect
from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.job.model import Job
from rankwise.analysis.job.replay import Change
from rankwise.analysis.results import Confidence, FindingKind
from rankwise.core.arrays import Floats, Ints, Mask, groups, median, median_along, sum_by
from rankwise.core.collectives import Kind, Members
from rankwise.core.text import duration, numbered, size

_LEAST_RATIO = 1.15
_LIKE_SIZES = 1.5
_LEAST_RATIO_IN_SOME_STEPS = 2.0
_LEAST_RATIO_TO_ITSELF, _FEWEST_STEPS_ALONE = 3.0, 4
_PARTS_OF_ONE_STEP = 5
_MOST_FINDINGS = 8
# Ranks to a host, to try where the traces name none. Groups of several ranks are laid out to suit the first set.
_USUAL_HOST_SIZES, _OTHER_HOST_SIZES = (2, 4, 8, 16), (3, 6, 12)

_ADVICE = (
    "Find the link: start `-m rankwise bench --pairwise` with the job's own torchrun options, in place of its "
    "script. Then run `rankwise doctor` on the hosts at its ends, for NICs and NVLinks that are down or count "
    "errors. NCCL_DEBUG=INFO shows a fallback to sockets or PCIe."
)


class _Slow(NamedTuple):
    group: int
    collectives: Ints
    own_ns: float
    usual_ns: float
    steps: Mask  # by the ledger's column
    has_like: bool = True  # if not, the usual time is its own in the other steps

    @property
    def excess_ns(self) -> float:
        return (self.own_ns - self.usual_ns) * len(self.collectives)


def find_slow_links(ledger: Ledger) -> Iterator[Suspect]:
    job = ledger.job
    if not ledger.comparable:
        return
    slow = [
        each for like in _like_transfers(ledger) for part in _by_network(ledger, like) for each in _slower(ledger, part)
    ]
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
    for ranks, parts in chains[:_MOST_FINDINGS]:
        yield _suspect(ledger, sorted(ranks), parts)


def _hops(job: Job, parts: list[_Slow]) -> set[int]:
    """The ranks of these transfers, if they are all sends."""
    pairs = [job.groups[part.group] for part in parts]
    return (
        {rank for pair in pairs for rank in pair.members or ()} if all(pair.point_to_point for pair in pairs) else set()
    )


def _like_transfers(ledger: Ledger) -> Iterator[Ints]:
    """Sets of collectives that should take equally long, as far as the traces tell."""
    study, job, collectives = ledger.study, ledger.job, ledger.job.collectives
    usable = np.flatnonzero(collectives.matched & collectives.complete & ledger.holds(collectives.step))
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
            if len(members) > 1 or sized:
                yield from _by_size(job, np.concatenate(members))


def _by_size(job: Job, chosen: Ints) -> Iterator[Ints]:
    chosen = chosen[np.argsort(job.collectives.size_bytes[chosen], kind="stable")]
    sizes = np.nan_to_num(job.collectives.size_bytes[chosen])
    first = 0
    while first < len(chosen):
        last = int(np.searchsorted(sizes, sizes[first] * _LIKE_SIZES, "right"))
        yield chosen[first:last]
        first = last


def _by_network(ledger: Ledger, like: Ints) -> list[Ints]:
    """With no host names, the groups are set apart if the slower ones are just those that would leave a host."""
    job, group = ledger.job, ledger.job.collectives.group[like]
    names = np.unique(group).tolist()
    if None not in job.hosts or len(names) < 2:
        return [like]
    level = np.array([median(job.collectives.transfer[like[own]]) for _, own in groups(group)])
    members = [job.groups[name].members or () for name in names]
    are_pairs = job.groups[names[0]].point_to_point
    for host_size in (*_USUAL_HOST_SIZES, *(_OTHER_HOST_SIZES if are_pairs else ())):
        leaves = np.array([len({rank // host_size for rank in each}) > 1 for each in members])
        if leaves.any() and not leaves.all() and level[leaves].min() > _LEAST_RATIO * median(level[~leaves]):
            across = np.isin(group, np.array(names)[leaves])
            if leaves.sum() == 1:
                _note_lone_link(ledger, like[across], members[int(leaves.argmax())], median(level[~leaves]))
            return [like[across], like[~across]]
    return [like]


def _note_lone_link(ledger: Ledger, collectives: Ints, members: Members, usual_ns: float) -> None:
    job = ledger.job
    own_ns = median(job.collectives.transfer[collectives])
    chosen = np.isin(np.arange(len(job.collectives.kind)), collectives)
    if ledger.gain_ns(Change(job.transfers(chosen, 1 - usual_ns / own_ns))) > ledger.least_ns:
        ledger.notes.append(
            f"Transfers among {numbered('rank', members)} take {duration(own_ns / 1000)}, against "
            f"{duration(usual_ns / 1000)} elsewhere. The traces name no hosts, and this is taken to be the link "
            "between two. If those ranks share a host, test it with `rankwise bench --pairwise`."
        )


def _slower(ledger: Ledger, like: Ints) -> Iterator[_Slow]:
    job, collectives = ledger.job, ledger.job.collectives
    names, row = np.unique(collectives.group[like], return_inverse=True)
    column, opens = np.searchsorted(ledger.columns, collectives.step[like]), ledger.opens
    if ledger.width == 1:  # with one step or none, each collective in turn is a sample
        opens = np.zeros(_PARTS_OF_ONE_STEP, bool)
        for _, positions in groups(row):
            column[np.sort(positions)] = np.arange(len(positions)) * _PARTS_OF_ONE_STEP // len(positions)
    cell, shape = row * len(opens) + column, (len(names), len(opens))
    counts = np.bincount(cell, minlength=shape[0] * shape[1]).reshape(shape)
    times = sum_by(cell, collectives.transfer[like], counts.size).reshape(shape) / np.where(counts, counts, np.nan)
    level: Floats = median_along(times, 1)
    if len(names) < 2:  # with no like group, it can still be set against its own other steps
        steps = (times[0] > _LEAST_RATIO_TO_ITSELF * level[0]) & ~opens
        if job.has_device and ledger.width >= _FEWEST_STEPS_ALONE and steps.any():
            yield _Slow(int(names[0]), like[steps[column]], float(times[0, steps].mean()), level[0], steps, False)
        return
    high = persistent(times, opens).high
    sizes = sum_by(row, np.nan_to_num(collectives.size_bytes[like], nan=1), len(names)) / counts.sum(1)
    # Gloo's transfers wait for a core now and then, so only a device's can be judged by single steps.
    struck = spikes(times, median(level)).high & ~opens & job.has_device & (ledger.width > 1)
    for index, name in enumerate(names.tolist()):
        usual = median(level[~high]) * max(sizes[index] / max(median(sizes[~high]), 1), 1)
        if high[index] and level[index] > _LEAST_RATIO * usual:
            yield _Slow(name, like[row == index], float(level[index]), usual, np.ones(ledger.width, bool))
        elif (steps := struck[index] & (times[index] > _LEAST_RATIO_IN_SOME_STEPS * max(usual, level[index]))).any():
            yield _Slow(name, like[(row == index) & steps[column]], float(times[index, steps].mean()), usual, steps)


def _suspect(ledger: Ledger, ranks: list[int], parts: list[_Slow]) -> Suspect:
    job = ledger.job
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
    steps = np.any([part.steps for part in parts], 0)
    if not steps.all():
        caveats.append(Caveat(Confidence.MEDIUM, "It is slow in some steps only, and the gain is spread over all."))
    if np.isnan(size_bytes):
        caveats.append(Caveat(Confidence.MEDIUM, "The traces give no sizes, so the groups are assumed to send alike."))
    usual = duration(worst.usual_ns / 1000)
    return Suspect(
        kind=FindingKind.SLOW_LINK,
        ranks=ranks,
        cause=None,
        change=Change(job.transfers(share > 0, share)),
        blames=True,
        claim=(
            f"Transfers {where} are slow{'' if steps.all() else f' {ledger.when(steps)}'}: "
            f"each {kind}{'' if np.isnan(size_bytes) else f' of {size(size_bytes)}'} takes "
            f"{duration(worst.own_ns / 1000)} once all have arrived, "
            f"against {usual} in {'like groups' if worst.has_like else 'the other steps'}."
        ),
        advice=_ADVICE,
        evidence=longest_transfers(
            job, np.isin(np.arange(len(share)), worst.collectives), f"of transfer; {usual} is usual"
        ),
        caveats=tuple(caveats),
        steps=() if steps.all() else ledger.step_numbers(steps),
        sporadic=not steps.all(),
        # Sends with no sizes were paired by their times, which another fault's delays can upset.
        counts_if_hidden=not (kind is Kind.SEND and np.isnan(size_bytes)),
    )
