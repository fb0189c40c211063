"""Random jobs with known answers, and the marking of an analysis against them."""

import random
from dataclasses import dataclass, replace

from tests.simulator.jobs import Fault, Job, Noise
from tests.simulator.kineto import Style
from tests.simulator.training import rotating_victim, step_us

FOUR_KINDS = ("straggler", "rotating_straggler", "slow_stage", "slow_link")
LEAST_GAIN = 0.03

_LAYOUTS = {
    "DP": [{"dp": 2}, {"dp": 4}, {"dp": 8}, {"dp": 16}, {"dp": 4, "experts": True}, {"dp": 8, "experts": True}],
    "FSDP": [{"dp": 4, "fsdp": True}, {"dp": 8, "fsdp": True}, {"dp": 4, "tp": 2, "fsdp": True}],
    "TP": [{"dp": 1, "tp": 4}, {"dp": 2, "tp": 4}, {"dp": 4, "tp": 2}],
    "GPipe": [{"dp": 2, "pp": 4}, {"dp": 4, "pp": 2}, {"dp": 2, "tp": 2, "pp": 2}, {"dp": 1, "pp": 4}],
    "1F1B": [{"dp": 2, "pp": 4}, {"dp": 4, "pp": 2}, {"dp": 2, "tp": 2, "pp": 3}, {"dp": 1, "pp": 4}],
}


@dataclass(frozen=True)
class Case:
    layout: str
    job: Job
    style: Style
    step_us: float
    kind: str | None = None  # None for a healthy job
    ranks: tuple[int, ...] = ()
    cause: str | None = None
    gain_us: float = 0.0


def healthy_case(seed):
    draw = random.Random(f"case {seed}")
    layout = draw.choice(list(_LAYOUTS))
    shape = draw.choice(_LAYOUTS[layout])
    piped = "pp" in shape
    spreads = ((0.005, 0.05), (0, 0.02), (0, 0.004), (0, 0.03), (0.03, 0.25), (0.01, 0.1))
    job = Job(
        **shape,
        schedule=layout.lower() if piped else "1f1b",
        microbatches=draw.choice((4, 6)) if piped else 1,
        layers=2 if piped else draw.randint(3, 6),
        steps=draw.randint(5, 10),
        kernel_us=draw.uniform(300, 2500),
        launch_us=draw.uniform(8, 30),
        loader_us=draw.uniform(50, 1000),
        gradient_bytes=draw.randint(10, 80) * 960_000,
        activation_bytes=draw.randint(2, 24) * 1_000_000,
        bytes_per_us=draw.uniform(12_000, 50_000),
        ranks_per_host=draw.choice((2, 4, 4, 8)),
        syncs=draw.choice(("step", "step", "step", "never")),
        noise=Noise(*(draw.uniform(*spread) for spread in spreads)),
        seed=seed,
    )
    step = step_us(job)
    style = Style(
        metadata=draw.choice(("seq", "groups", "none")),
        host_names=draw.random() < 0.5,
        clock_skew_us=draw.choice((0, 500, 50_000)),
        dropped=draw.choice((0, 0, 1, 3)),
    )
    return Case(layout, replace(job, start_skew_us=draw.choice((0, 0.05, 0.5)) * step), style, step)


def faulty_case(seed):
    """Draws until a fault costs 3% of the step or more, as shown by running the job without it."""
    draw = random.Random(f"fault {seed}")
    plant = draw.choice((_one_rank, _one_rank, _one_rank, _one_host, _rotating, _rotating, _stage, _link))
    for attempt in range(1000):
        case = healthy_case(seed * 1000 + attempt)
        share = 0.03 * 15 ** draw.random()
        if planted := plant(case.job, draw, share, share * case.step_us):
            fault, *answer = planted
            job = replace(case.job, faults=(fault,))
            step = step_us(job)
            if step - case.step_us >= LEAST_GAIN * step:
                return Case(case.layout, job, case.style, step, *answer, step - case.step_us)
    raise AssertionError(f"no fault could be planted for seed {seed}")


def is_right(case, finding):
    """Kind, ranks and cause. Rotating faults need only name ranks that were late; a link may be given by its groups."""
    unnamed = case.style and case.style.device_only and case.cause not in (None, "compute")
    if finding is None or (finding["kind"], finding["cause"]) != (case.kind, "host" if unnamed else case.cause):
        return False
    found, planted = set(finding["ranks"]), set(case.ranks)
    return found == planted or (case.kind == "rotating_straggler" and len(found) > 1 and found <= planted)


def _late(job, draw, ranks, share, pause_us):
    cause = draw.choice(("compute", "compute", "data_loading", "gc", "checkpoint", "compile", "host"))
    if cause == "data_loading" and any(job.place(rank)[0] for rank in ranks):
        return None
    if cause != "compute":
        return Fault(cause, pause_us, ranks), "straggler", ranks, cause
    kernel = draw.choice(("", "flash_attention", "gemm"))
    return Fault(cause, share * (3 if kernel == "flash_attention" else 1.3), ranks, kernel), "straggler", ranks, cause


def _one_rank(job, draw, share, pause_us):
    """With one rank to a stage, a slow rank is a slow stage."""
    return job.dp * job.tp > 1 and _late(job, draw, (draw.randrange(job.world_size),), share, pause_us)


def _one_host(job, draw, share, pause_us):
    """A host that holds a whole stage cannot be told from a slow stage."""
    host = job.host_of(draw.randrange(job.world_size))
    ranks = tuple(rank for rank in range(job.world_size) if job.host_of(rank) == host)
    return 2 * job.ranks_per_host <= job.dp * job.tp and _late(job, draw, ranks, share, pause_us)


def _rotating(job, draw, share, pause_us):
    if draw.random() < 0.5:
        fault = Fault("experts", 2 * share) if job.experts else Fault("lengths", share)
        return job.dp > 1 and (fault, "rotating_straggler", tuple(range(job.world_size)), "compute")
    cause = draw.choice(("gc", "gc", "host"))
    fault = Fault(f"rotating_{cause}", pause_us)
    victims = [rotating_victim(job, fault, step) for step in range(1, job.steps + 1)]
    rotates = max(map(victims.count, victims)) < 0.7 * job.steps
    return rotates and (fault, "rotating_straggler", tuple(sorted(set(victims))), cause)


def _stage(job, draw, share, _):
    ranks = job.stage_ranks(draw.choice((job.pp - 1, draw.randrange(job.pp))))
    fault = Fault("stage", 2 * share, ranks, draw.choice(("", "gemm")))
    return job.pp > 1 and (fault, "slow_stage", ranks, "compute")


def _link(job, draw, share, _):
    """Only a group that has a like group, on the same kind of network, can be judged."""
    axis = draw.choice((1, 2))
    groups = sorted({job.group(rank, axis) for rank in range(job.world_size)})
    group = draw.choice(groups)
    hosts = [len({job.host_of(rank) for rank in each}) > 1 for each in groups]
    judged = len(group) > 1 and hosts.count(hosts[groups.index(group)]) > 1
    return judged and (Fault("link", 15 * share, group), "slow_link", group, None)
