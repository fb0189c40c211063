"""Which ranks stand for the job in a plan, and where ranks would sit in a job of another size.

The ranks that split one layer move in step, so one of them stands for the rest, and their collectives count as its
work. That leaves one rank for each stage and replica.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from rankwise.analysis.plan.program import UnsupportedError
from rankwise.analysis.results import GroupPurpose
from rankwise.analysis.study import Study
from rankwise.core.arrays import Ints, Mask, groups, sum_by

# A data group with less of the traffic than this, such as one for metrics, says nothing of who is a replica.
_LEAST_SHARE_OF_TRAFFIC = 0.02
_USUAL_RANKS_PER_HOST = 8


@dataclass(frozen=True)
class Hosts:
    names: dict[int, str | None]  # by rank
    ranks_on_one: int  # as many as are known to fit

    def are_crossed_by(self, ranks: list[int]) -> bool:
        names = {self.names.get(rank) for rank in ranks}
        return self.would_be_crossed_by(ranks) if None in names else len(names) > 1

    def would_be_crossed_by(self, ranks: list[int]) -> bool:
        """If ranks fill one host after another."""
        return min(ranks) // self.ranks_on_one != max(ranks) // self.ranks_on_one


@dataclass(frozen=True)
class Mesh:
    rows: Ints  # by stage and replica
    stride: int  # from one replica's rank to the next one's
    hosts: Hosts

    @property
    def replicas(self) -> int:
        return int(self.rows.shape[1])

    def grows(self, ranks: list[int]) -> bool:
        """Whether the group takes in new replicas. Under HSDP, those that share one copy stay as many."""
        replicas = sorted({rank // self.stride % self.replicas for rank in ranks})
        return len(replicas) == self.replicas > 1 or (len(replicas) > 1 and replicas[1] - replicas[0] > 1)

    def would_span_hosts(self, ranks: list[int], replicas: int) -> bool:
        """With another number of replicas, if ranks fill one host after another."""
        if replicas == self.replicas:
            return self.hosts.are_crossed_by(ranks)
        stage_width = self.stride * self.replicas
        ends = [rank // stage_width * self.stride * replicas + rank % stage_width for rank in (min(ranks), max(ranks))]
        if self.grows(ranks):
            ends[1] += (replicas - self.replicas) * self.stride
        return self.hosts.would_be_crossed_by(ends)


def groups_in_plan(study: Study) -> Mask:
    """By group: its collectives are calls in the programs, and not part of their work."""
    folded_in = (GroupPurpose.TENSOR, GroupPurpose.EXPERT)
    return np.array([purpose not in folded_in for purpose in study.layout.purposes], bool)


def find_mesh(study: Study) -> Mesh:
    """Every rank has a trace, so rows are ranks."""
    job, layout = study.job, study.layout
    stage = np.array(layout.stage or [0] * len(job.ranks))
    replica_groups = _replica_groups(study)
    by_stage = [_replicas_of(int(rows[0]), set(rows.tolist()), replica_groups) for _, rows in groups(stage)]
    if len({len(rows) for rows in by_stage}) > 1:
        raise UnsupportedError("The pipeline's stages have different numbers of replicas, which a plan cannot follow.")
    first_stage = by_stage[0]
    return Mesh(
        rows=np.array(by_stage),
        stride=first_stage[1] - first_stage[0] if len(first_stage) > 1 else 1,
        hosts=find_hosts(study),
    )


def _replica_groups(study: Study) -> list[set[int]]:
    job, collectives = study.job, study.job.collectives
    sized = not np.isnan(collectives.size_bytes).any()
    traffic = sum_by(collectives.group, collectives.size_bytes if sized else collectives.transfer, len(job.groups))
    traffic[np.array(study.layout.purposes) != GroupPurpose.DATA] = 0
    busy = np.flatnonzero(traffic > _LEAST_SHARE_OF_TRAFFIC * traffic.max(initial=0))
    return [set(job.groups[group].members or ()) for group in busy.tolist()]


def _replicas_of(row: int, stage_rows: set[int], replica_groups: list[set[int]]) -> list[int]:
    """Two rounds reach every replica of an HSDP job: along one kind of group, and then along the other."""
    found = {row}
    for _ in range(2):
        found = found.union(*(members for members in replica_groups if not members.isdisjoint(found)))
    return sorted(found & stage_rows)


def find_hosts(study: Study) -> Hosts:
    return Hosts(dict(zip(study.job.ranks, study.job.hosts, strict=True)), _ranks_per_host(study))


def _ranks_per_host(study: Study) -> int:
    job = study.job
    devices = study.summaries[0].header.devices_on_host
    if None in job.hosts:
        return devices if devices > 1 else _USUAL_RANKS_PER_HOST
    on_hosts = Counter(job.hosts)
    if len(on_hosts) > 1:
        return max(on_hosts.values())
    return max(job.world_size, devices if job.has_device else _USUAL_RANKS_PER_HOST)
