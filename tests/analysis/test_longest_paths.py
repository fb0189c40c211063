"""Both ways to find the longest paths, against a plain loop over the edges of random graphs."""

from types import SimpleNamespace

import numpy as np
import pytest

from rankwise.analysis.job.longest_paths import InLevels, InPairs
from rankwise.analysis.rank.dependencies import Dependency
from rankwise.analysis.rank.graph import Edges
from rankwise.core.arrays import NEVER

NODES = 60
UNREACHED = NEVER // 4


def random_job(random):
    """Chains, nodes with one far source or with many, and a few with none."""
    rows = []
    for target in range(1, NODES):
        if random.random() < 0.7:
            rows.append((target - 1, target, random.integers(-5, 50), Dependency.ORDER))
        for _ in range(random.choice([0, 0, 1, 2, 6])):
            link = random.choice([Dependency.ORDER, Dependency.SYNC])
            rows.append((random.integers(target), target, random.integers(-5, 50), link))
    edges = Edges(*np.array(rows).T)
    return SimpleNamespace(
        edges=edges, work=random.integers(0, 1000, NODES), nodes=SimpleNamespace(end=np.arange(NODES))
    )


def with_syncs(edges, work):
    return work[edges.target] + edges.delay


def without_syncs(edges, work):
    return np.where(edges.link == Dependency.SYNC, NEVER // 2, with_syncs(edges, work))


@pytest.mark.parametrize("weigh", [with_syncs, without_syncs])
@pytest.mark.parametrize("way", [InPairs, InLevels])
def test_every_node_ends_after_its_longest_path(way, weigh):
    for seed in range(100):
        job = random_job(np.random.default_rng(seed))
        expected = [0] + [NEVER] * (NODES - 1)
        for source, target, weight in zip(job.edges.source, job.edges.target, weigh(job.edges, job.work), strict=True):
            expected[target] = max(expected[target], expected[source] + weight)

        found = way(job).times(job.work.copy(), weigh)

        assert np.maximum(found, UNREACHED).tolist() == np.maximum(expected, UNREACHED).tolist()
