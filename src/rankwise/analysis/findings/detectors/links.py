"""Groups whose transfers are slower than like transfers in like groups.

A transfer is the time in a collective once every member has arrived, so a late rank does not lengthen it.

1. Collectives are sorted into sets that should take equally long: one kind, like sizes and like groups.
2. Within a set, a matrix of mean transfer times by group and step shows which groups are slow, always or at times.
3. Slow groups that share ranks are merged into one suspect, since one bad link slows every group that crosses it.
"""

import itertools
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

# How many times the usual time a group's transfers must take: in every step, or in some steps only.
_LEAST_RATIO = 1.15
_LEAST_RATIO_IN_SOME_STEPS = 2.0
# A group with no like group is set against its own other steps. That takes a wider gap, and enough steps.
_LEAST_RATIO_TO_ITSELF = 3.0
_FEWEST_STEPS_ALONE = 4
_LIKE_SIZES = 1.5  # sizes within this factor are compared
_SAMPLES_IN_ONE_STEP = 5  # with no more than one step, it is cut into this many
_MOST_FINDINGS = 8
# Ranks to a host, to try where the traces name none. Groups of several ranks are laid out to suit the first set.
_USUAL_HOST_SIZES = (2, 4, 8, 16)
_OTHER_HOST_SIZES = (3, 6, 12)

_ADVICE = (
    "Find the link: start `-m rankwise bench --pairwise` with the job's own torchrun options, in place of its "
    "script. Then run `rankwise doctor` on the hosts at its ends, for NICs and NVLinks that are down or count "
    "errors. NCCL_DEBUG=INFO shows a fallback to sockets or PCIe."
)


class _Slow(NamedTuple):
    """One group's slow transfers, of one kind and size."""

    group: int
    collectives: Ints
    slow_ns: float
    usual_ns: float
    steps: Mask  # by the ledger's column
    has_like: bool = True  # if not, the usual time is its own in the other steps

    @property
    def excess_ns(self) -> float:
        return (self.slow_ns - self.usual_ns) * len(self.collectives)


class _Cluster(NamedTuple):
    """Slow transfers that one fault explains, and the ranks where it is."""

    ranks: set[int]
    transfers: list[_Slow]  # the first has the most excess


class _Likeness(NamedTuple):
    """What collectives must have in common to be compared."""

    kind: Kind
    traced_members: int
    spans_hosts: bool | None  # None where the traces name no hosts
    sized: bool
    purpose: str


def find_slow_links(ledger: Ledger) -> Iterator[Suspect]:
    if not ledger.comparable:
        return
    slow_transfers: list[_Slow] = []
    for like in _like_transfers(ledger):
        for on_one_network in _by_network(ledger, like):
            slow_transfers += _slower(ledger, on_one_network)
    clusters = _join_pipeline_hops(ledger.job, _by_shared_ranks(ledger.job, slow_transfers))
    for cluster in clusters[:_MOST_FINDINGS]:
        yield _suspect(ledger, sorted(cluster.ranks), cluster.transfers)


def _by_shared_ranks(job: Job, transfers: list[_Slow]) -> list[_Cluster]:
    """One bad link slows every group that crosses it, and the ranks that they share are where it is."""
    clusters: list[_Cluster] = []
    for slow in sorted(transfers, key=lambda slow: -slow.excess_ns):
        members = set(job.groups[slow.group].members or ())
        overlapping = next((cluster for cluster in clusters if cluster.ranks & members), None)
        if overlapping is None:
            clusters.append(_Cluster(members, [slow]))
        else:
            overlapping.ranks.intersection_update(members)
            overlapping.transfers.append(slow)
    return clusters


def _join_pipeline_hops(job: Job, clusters: list[_Cluster]) -> list[_Cluster]:
    """Slow hops along one pipeline that no single rank explains are that whole group's."""
    chains: list[_Cluster] = []
    for cluster in clusters:
        ranks = _ranks_of_sends(job, cluster.transfers)
        touching = next((chain for chain in chains if ranks & _ranks_of_sends(job, chain.transfers)), None)
        if touching is None:
            chains.append(cluster)
        else:
            touching.transfers.extend(cluster.transfers)
            touching.ranks.update(_ranks_of_sends(job, touching.transfers))
    return chains


def _ranks_of_sends(job: Job, transfers: list[_Slow]) -> set[int]:
    """The ranks of these transfers, if they are all sends."""
    pairs = [job.groups[slow.group] for slow in transfers]
    if not all(pair.point_to_point for pair in pairs):
        return set()
    return {rank for pair in pairs for rank in pair.members or ()}


# By the roles of a group's members: the collectives of each such group.
_ByRoles = dict[tuple[int, ...], list[Ints]]


def _like_transfers(ledger: Ledger) -> Iterator[Ints]:
    """Sets of collectives that should take equally long, as far as the traces tell."""
    for likeness, by_roles in _by_likeness(ledger).items():
        sets = list(by_roles.values())
        if not _roles_stay_apart(likeness, by_roles):
            sets = [list(itertools.chain.from_iterable(sets))]
        for by_group in sets:
            if len(by_group) > 1 or likeness.sized:
                yield from _by_size(ledger.job, np.concatenate(by_group))


def _by_likeness(ledger: Ledger) -> dict[_Likeness, _ByRoles]:
    job, collectives, layout = ledger.job, ledger.job.collectives, ledger.study.layout
    usable = np.flatnonzero(collectives.matched & collectives.complete & ledger.holds(collectives.step))
    row_of = {rank: row for row, rank in enumerate(job.ranks)}
    sets: dict[_Likeness, _ByRoles] = defaultdict(lambda: defaultdict(list))
    for group_and_kind, positions in groups(collectives.group[usable] * len(KINDS) + collectives.kind[usable]):
        group, kind = divmod(group_and_kind, len(KINDS))
        rows = [row_of[rank] for rank in job.groups[group].members or () if rank in row_of]
        if not rows:
            continue
        hosts = {job.hosts[row] for row in rows}
        in_group = usable[positions]
        likeness = _Likeness(
            kind=KINDS[kind],
            traced_members=len(rows),
            spans_hosts=None if None in hosts else len(hosts) > 1,
            sized=not np.isnan(collectives.size_bytes[in_group]).any(),
            purpose=layout.purposes[group],
        )
        roles = tuple(sorted({layout.role[row] for row in rows}))
        sets[likeness][roles].append(in_group)
    return sets


def _roles_stay_apart(likeness: _Likeness, by_roles: _ByRoles) -> bool:
    """Whether a group is compared only with groups whose members have the same roles."""
    if likeness.sized and likeness.spans_hosts is not None:
        return False
    # A pipeline's stages have the same layers and activations, so only its unsized transfers may be alike.
    if not likeness.sized and likeness.kind is not Kind.SEND:
        return True
    # Roles are mixed only where some group would otherwise have nothing to be compared with.
    return all(len(by_group) > 1 for by_group in by_roles.values())


def _by_size(job: Job, chosen: Ints) -> Iterator[Ints]:
    """Splits collectives into sets of like sizes."""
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
    level = np.array([median(job.collectives.transfer[like[positions]]) for _, positions in groups(group)])
    members = [job.groups[name].members or () for name in names]
    are_pairs = job.groups[names[0]].point_to_point
    host_sizes = _USUAL_HOST_SIZES + _OTHER_HOST_SIZES if are_pairs else _USUAL_HOST_SIZES
    for host_size in host_sizes:
        leaves = np.array([len({rank // host_size for rank in ranks}) > 1 for ranks in members])
        if leaves.any() and not leaves.all() and level[leaves].min() > _LEAST_RATIO * median(level[~leaves]):
            across = np.isin(group, np.array(names)[leaves])
            if leaves.sum() == 1:
                _note_lone_link(ledger, like[across], members[int(leaves.argmax())], median(level[~leaves]))
            return [like[across], like[~across]]
    return [like]


def _note_lone_link(ledger: Ledger, collectives: Ints, members: Members, usual_ns: float) -> None:
    job = ledger.job
    slow_ns = median(job.collectives.transfer[collectives])
    chosen = np.isin(np.arange(len(job.collectives.kind)), collectives)
    if ledger.gain_ns(Change(job.transfers(chosen, 1 - usual_ns / slow_ns))) > ledger.least_ns:
        ledger.notes.append(
            f"Transfers among {numbered('rank', members)} take {duration(slow_ns / 1000)}, against "
            f"{duration(usual_ns / 1000)} elsewhere. The traces name no hosts, and this is taken to be the link "
            "between two. If those ranks share a host, test it with `rankwise bench --pairwise`."
        )


class _TransferTimes(NamedTuple):
    """Like collectives, in a matrix with a row for each group and a column for each step."""

    collectives: Ints
    row: Ints  # by collective
    column: Ints  # by collective
    groups: list[int]  # by row
    opens: Mask  # by column
    mean_ns: Floats  # by row and column, and NaN where there is no collective


def _tabulated(ledger: Ledger, like: Ints) -> _TransferTimes:
    collectives = ledger.job.collectives
    distinct_groups, row = np.unique(collectives.group[like], return_inverse=True)
    column = np.searchsorted(ledger.columns, collectives.step[like])
    opens = ledger.opens
    if ledger.width == 1:  # with one step or none, each group's collectives are cut into samples in their order
        opens = np.zeros(_SAMPLES_IN_ONE_STEP, bool)
        for _, positions in groups(row):
            column[np.sort(positions)] = np.arange(len(positions)) * _SAMPLES_IN_ONE_STEP // len(positions)
    shape = (len(distinct_groups), len(opens))
    cell = row * len(opens) + column
    counts = np.bincount(cell, minlength=shape[0] * shape[1]).reshape(shape)
    total_ns = sum_by(cell, collectives.transfer[like], counts.size).reshape(shape)
    return _TransferTimes(
        collectives=like,
        row=row,
        column=column,
        groups=distinct_groups.tolist(),
        opens=opens,
        mean_ns=total_ns / np.where(counts, counts, np.nan),
    )


def _slower(ledger: Ledger, like: Ints) -> Iterator[_Slow]:
    """The groups whose transfers are slow among these like ones."""
    job, table = ledger.job, _tabulated(ledger, like)
    times, opens = table.mean_ns, table.opens
    level = median_along(times, 1)
    if len(table.groups) < 2:  # with no like group, it can still be set against its own other steps
        steps = (times[0] > _LEAST_RATIO_TO_ITSELF * level[0]) & ~opens
        if job.has_device and ledger.width >= _FEWEST_STEPS_ALONE and steps.any():
            yield _slow_in_steps(table, row=0, steps=steps, usual_ns=level[0])._replace(has_like=False)
        return
    high = persistent(times, opens).high
    # Gloo's transfers wait for a core now and then, so only a device's can be judged by single steps.
    struck = np.zeros(times.shape, bool)
    if job.has_device and ledger.width > 1:
        struck = spikes(times, beyond_any_noise=median(level)).high & ~opens
    sizes = np.nan_to_num(job.collectives.size_bytes[like], nan=1)
    mean_size = sum_by(table.row, sizes, len(table.groups)) / np.bincount(table.row)
    healthy_ns, healthy_size = median(level[~high]), max(median(mean_size[~high]), 1)
    for row, group in enumerate(table.groups):
        usual_ns = healthy_ns * max(mean_size[row] / healthy_size, 1)  # a group that sends more may take longer
        slow_steps = struck[row] & (times[row] > _LEAST_RATIO_IN_SOME_STEPS * max(usual_ns, level[row]))
        if high[row] and level[row] > _LEAST_RATIO * usual_ns:
            yield _Slow(
                group=group,
                collectives=like[table.row == row],
                slow_ns=float(level[row]),
                usual_ns=usual_ns,
                steps=np.ones(ledger.width, bool),
            )
        elif slow_steps.any():
            yield _slow_in_steps(table, row, slow_steps, usual_ns)


def _slow_in_steps(table: _TransferTimes, row: int, steps: Mask, usual_ns: float) -> _Slow:
    return _Slow(
        group=table.groups[row],
        collectives=table.collectives[(table.row == row) & steps[table.column]],
        slow_ns=float(table.mean_ns[row, steps].mean()),
        usual_ns=usual_ns,
        steps=steps,
    )


def _suspect(ledger: Ledger, ranks: list[int], transfers: list[_Slow]) -> Suspect:
    job = ledger.job
    saved_share = np.zeros(len(job.collectives.kind))
    for slow in transfers:
        saved_share[slow.collectives] = 1 - slow.usual_ns / slow.slow_ns
    steps = np.any([slow.steps for slow in transfers], 0)
    worst = transfers[0]
    kind = KINDS[job.collectives.kind[worst.collectives[0]]]
    size_bytes = job.collectives.size_bytes[worst.collectives[0]]
    is_unsized = bool(np.isnan(size_bytes))

    caveats = []
    if not steps.all():
        caveats.append(Caveat(Confidence.MEDIUM, "It is slow in some steps only, and the gain is spread over all."))
    if is_unsized:
        caveats.append(Caveat(Confidence.MEDIUM, "The traces give no sizes, so the groups are assumed to send alike."))
    group_count = len({job.groups[slow.group].members for slow in transfers})
    if group_count > 1:
        where = f"through {numbered('rank', ranks)}, in {group_count} groups,"
    else:
        where = f"among {numbered('rank', job.groups[worst.group].members or ())}"
    when = "" if steps.all() else f" {ledger.when(steps)}"
    of_size = "" if is_unsized else f" of {size(size_bytes)}"
    usual = duration(worst.usual_ns / 1000)
    reference = "like groups" if worst.has_like else "the other steps"
    in_worst = np.isin(np.arange(len(job.collectives.kind)), worst.collectives)
    return Suspect(
        kind=FindingKind.SLOW_LINK,
        ranks=ranks,
        cause=None,
        change=Change(job.transfers(saved_share > 0, saved_share)),
        blames=True,
        claim=(
            f"Transfers {where} are slow{when}: each {kind}{of_size} takes {duration(worst.slow_ns / 1000)} once all "
            f"have arrived, against {usual} in {reference}."
        ),
        advice=_ADVICE,
        evidence=longest_transfers(job, in_worst, f"of transfer; {usual} is usual"),
        caveats=tuple(caveats),
        steps=ledger.steps_unless_all(steps),
        sporadic=not steps.all(),
        # Sends with no sizes were paired by their times, which another fault's delays can upset.
        counts_if_hidden=not (kind is Kind.SEND and is_unsized),
    )
