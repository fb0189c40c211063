import gc
import os
import weakref

import pytest
import torch

from rankwise.parallel import ParallelError, synchronize_gc


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def generations():
    seen = []
    gc.callbacks.append(lambda phase, details: phase == "start" and seen.append(details["generation"]))
    yield seen
    gc.callbacks.pop()


def test_full_collections_follow_the_steps_and_not_the_allocations(generations):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    with synchronize_gc(optimizer, every=3):
        generations.clear()
        for number in range(4):
            kept = [[] for _ in range(20_000 * number)]
            optimizer.step()
        assert (generations, len(kept)) == ([0, 0, 2, 0], 60_000)
    assert gc.isenabled()
    generations.clear()
    gc.disable()
    optimizer.step()
    gc.enable()
    assert generations == []


def test_a_steps_own_cycles_go_at_its_end_and_older_ones_at_the_interval():
    with synchronize_gc(every=3) as collector:
        young, held = weakref.ref(Cycle()), Cycle()
        old = weakref.ref(held)
        assert young() is not None
        collector.step()
        del held
        collector.step()
        assert (young(), old() is None) == (None, False)
        collector.step()
        assert old() is None


def test_a_forked_worker_collects_by_itself():
    with synchronize_gc():
        if not (child := os.fork()):
            os._exit(gc.isenabled())
        assert (os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), gc.isenabled()) == (1, False)


@pytest.mark.parametrize(("arguments", "options"), [((100,), {}), ((), {"every": 0}), ((), {"every": 2.5})])
def test_a_mistake_leaves_collection_on(arguments, options):
    with pytest.raises(ParallelError, match="every"):
        synchronize_gc(*arguments, **options)
    assert gc.isenabled()
