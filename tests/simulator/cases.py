"""Random jobs with known answers, in families, and the marking of an analysis against them."""

import random
from dataclasses import dataclass, replace
from typing import NamedTuple

from tests.simulator.jobs import Fault, Job, Noise
from tests.simulator.kineto import Style
from tests.simulator.ranks import rotating_victim
from tests.simulator.runs import step_us, true_gain_us

LEAST_GAIN = 0.03

_TRAINING = {
    "DP": [{"dp": 2}, {"dp": 4}, {"dp": 8}, {"dp": 16}],
    "FSDP": [{"dp": 4, "fsdp": True}, {"dp": 8, "fsdp": True}, {"dp": 4, "tp": 2, "fsdp": True}],
    "HSDP": [{"dp": 8, "fsdp": True, "shards": 4}, {"dp": 4, "fsdp": True, "shards": 2}],
    "TP": [{"dp": 1, "tp": 4}, {"dp": 2, "tp": 4}, {"dp": 4, "tp": 2}],
    "Experts": [{"dp": 4, "experts": True}, {"dp": 8, "experts": True}],
    "GPipe": [{"dp": 2, "pp": 4}, {"dp": 4, "pp": 2}, {"dp": 2, "tp": 2, "pp": 2}, {"dp": 1, "pp": 4}],
    "1F1B": [{"dp": 2, "pp": 4}, {"dp": 4, "pp": 2}, {"dp": 2, "tp": 2, "pp": 3}, {"dp": 1, "pp": 4}],
}
_LAYOUTS = _TRAINING | {"Decode": [{"dp": 1, "tp": size, "serves": True} for size in (2, 4, 8)]}
_HEAVY_NOISE = Noise(kernel=0.1, rank_step=0.025, rank=0.004, step=0.05, host=0.4, transfer=0.2, tail=0.02)
_STALLS = {"compile": "recompile", "checkpoint": "checkpoint_stall", "allocator": "allocator_stall"}


class Answer(NamedTuple):
    kind: str
    ranks: tuple[int, ...]
    cause: str | None


@dataclass(frozen=True)
class Case:
    family: str
    layout: str
    job: Job | None
    style: Style | None
    answers: tuple[Answer, ...] = ()  # one for each finding that must blame ranks; none for a healthy job
    step_kind: str | None = None  # the kind of step that the faults are in, where the job has several
    step_us: float = 0.0
    gain_us: float = 0.0  # of fixing every fault


def healthy_case(seed):
    """A sound job, with one of the things that can make it look otherwise."""
    draw = random.Random(f"healthy {seed}")
    family = draw.choice(list(_QUIRKS))
    for attempt in range(1000):
        if case := _QUIRKS[family](_plain_case(seed * 1000 + attempt, _LAYOUTS), draw):
            return replace(case, family=family)
    raise AssertionError(f"no job could be drawn for seed {seed}")


def faulty_case(seed, family=None):
    """Draws until the faults cost 3% of the step or more, as shown by running the job without them."""
    draw = random.Random(f"fault {seed}")
    family = family or list(FAMILIES)[seed % len(FAMILIES)]
    for attempt in range(1000):
        plain = _plain_case(seed * 1000 + attempt, _LAYOUTS if family == "graph decode" else _TRAINING)
        if not (case := FAMILIES[family](plain, draw, LEAST_GAIN * 15 ** draw.random())):
            continue
        job = case.job
        kinds = {step: job.kind_of(step) for step in range(1, job.steps + 1)}
        steps = [
            step for step, kind in kinds.items() if kind == (case.step_kind or ("decode" if job.serves else "training"))
        ]
        length_us, gain_us = step_us(job, steps), true_gain_us(job, *job.faults, steps=steps)
        if gain_us >= _least_gain(family) * length_us:
            return replace(case, family=family, step_us=length_us, gain_us=gain_us)
    raise AssertionError(f"no fault could be planted for seed {seed}")


def _least_gain(family):
    """One step, or a few noisy ones, cannot tell a smaller fault from noise."""
    return {"one step": 0.12, "heavy noise": 0.08}.get(family, LEAST_GAIN)


def blaming(result):
    return [finding for finding in result.findings if not finding.upper_bound]


def is_right(case, result):
    """The findings that blame ranks begin with the planted ones, by kind, ranks and cause."""
    found = [each for each in blaming(result) if case.step_kind in (None, each.step_kind)][: len(case.answers)]
    if not case.answers:
        return not blaming(result)
    return all(any(_matches(case, answer, finding) for finding in found) for answer in case.answers)


def innocents(case, result):
    """The ranks that a finding blames and no fault is on. A rank with no trace may stand among its like."""
    guilty = {rank for answer in case.answers for rank in answer.ranks}
    absent = {*case.style.missing, *case.style.truncated} if case.style else set()
    return (
        {rank for finding in blaming(result) for rank in finding.ranks}
        - guilty
        - (absent if guilty & absent else set())
    )


def _matches(case, answer, finding):
    """A rotating fault need only name ranks that were late. A rank with no trace need only be among those named."""
    if (finding.kind, finding.cause) != (answer.kind, answer.cause):
        return False
    found, planted = set(finding.ranks), set(answer.ranks)
    if answer.kind == "straggler" and answer.cause is None:
        return planted <= found <= {*case.style.missing, *case.style.truncated}
    return found == planted or (answer.kind == "rotating_straggler" and len(found) > 1 and found <= planted)


def _plain_case(seed, layouts):
    draw = random.Random(f"case {seed}")
    layout = draw.choice(list(layouts))
    shape = draw.choice(layouts[layout])
    piped, serves = "pp" in shape, "serves" in shape
    spreads = ((0.005, 0.05), (0, 0.02), (0, 0.004), (0, 0.03), (0.03, 0.25), (0.01, 0.1))
    job = Job(
        **shape,
        schedule=layout.lower() if piped else "1f1b",
        microbatches=draw.choice((4, 6)) if piped else 1,
        layers=2 if piped else draw.randint(12, 20) if serves else draw.randint(3, 6),
        steps=draw.randint(5, 10),
        prefill_steps=draw.choice(((), (1,), (3,))) if serves else (),
        kernel_us=draw.uniform(40, 120) if serves else draw.uniform(300, 2500),
        launch_us=draw.uniform(8, 30),
        loader_us=draw.uniform(50, 1000),
        gradient_bytes=draw.randint(10, 80) * 960_000,
        activation_bytes=draw.randint(2, 24) * (20_000 if serves else 1_000_000),
        bytes_per_us=draw.uniform(12_000, 50_000),
        ranks_per_host=8 if serves else draw.choice((2, 4, 4, 8)),
        syncs=draw.choice(("step", "never") if serves else ("step", "step", "step", "never")),
        noise=Noise(*(draw.uniform(*spread) for spread in spreads)),
        seed=seed,
    )
    style = Style(
        metadata=draw.choice(("seq", "groups", "none")),
        host_names=draw.random() < 0.5,
        clock_skew_us=draw.choice((0, 500, 50_000)),
        dropped=draw.choice((0, 0, 1, 3)),
        dependent_launches=serves and draw.random() < 0.5,
    )
    passes = 1 if serves else 3 * (job.microbatches + job.pp - 1)  # a backward pass takes twice as long as a forward
    rough_us = 4.2 * job.kernel_us * job.layers * passes
    return Case("", layout, replace(job, start_skew_us=draw.choice((0, 0.05, 0.5)) * rough_us), style, step_us=rough_us)


# What a sound job may also have. Each gives the case with that added, or nothing where it does not suit the job.


def _with(case, style=None, **job):
    return replace(case, job=replace(case.job, **job), style=replace(case.style, **style or {}))


def _heavy_noise(case, _draw):
    return _with(case, noise=_HEAVY_NOISE)


def _hidden_barrier(case, draw):
    suits = case.job.dp > 1 and case.job.pp == 1
    return suits and _with(case, hidden_barrier=draw.choice(("host", "device")))


def _extra_collective(case, draw):
    job = case.job
    rank = draw.randrange(job.world_size)
    members = job.group(rank, 0) if job.pp > 1 else tuple(sorted({rank, draw.randrange(job.world_size)}))
    # Only a trace that names its groups can say who was in it.
    suits = 1 < len(members) < job.world_size and case.style.metadata != "none" and not job.serves
    return suits and _with(case, extra_broadcast=members)


def _evaluation(case, draw):
    steps = tuple(sorted(draw.sample(range(2, case.job.steps + 3), 2)))
    return not case.job.serves and _with(case, steps=case.job.steps + 2, evaluation_steps=steps)


def _some_ranks_missing(case, draw, culprit=None):
    """One trace is lost or cut short, or only the first rank of each host was recorded."""
    job = case.job
    lost = draw.randrange(job.world_size) if culprit is None else culprit
    others = tuple(rank for rank in range(job.world_size) if rank % job.ranks_per_host)
    how = draw.choice(({"missing": (lost,)}, {"truncated": (lost,)}, {"missing": others}))
    (absent,) = how.values()
    suits = job.world_size - len(absent) > 1 and lost in absent and case.style.metadata != "none"
    return suits and _with(case, style=how)


_QUIRKS = {
    "plain": lambda case, _: case,
    "heavy noise": _heavy_noise,
    "unrecorded wait": _hidden_barrier,
    "extra collective": _extra_collective,
    "kinds of step": _evaluation,
    "missing ranks": _some_ranks_missing,
    "one step": lambda case, _: _with(case, steps=1, prefill_steps=()),
}


# The faults. `share` is roughly what one is to cost, and each gives nothing where traces could not settle the case.


def _planted(case, fault, *answer, **changes):
    job = replace(case.job, faults=(*case.job.faults, fault))
    return replace(case, job=job, answers=(*case.answers, Answer(*answer)), **changes)


def _late(
    case, draw, share, ranks, causes=("compute", "compute", "data_loading", "gc", "checkpoint", "compile", "host")
):
    cause = draw.choice(causes)
    if cause == "data_loading" and any(case.job.place(rank)[0] for rank in ranks):
        return None
    if cause != "compute":
        return _planted(case, Fault(cause, share * case.step_us, ranks), "straggler", ranks, cause)
    kernel = draw.choice(("", "flash_attention", "gemm"))
    fault = Fault(cause, share * (3 if kernel == "flash_attention" else 1.3), ranks, kernel)
    return _planted(case, fault, "straggler", ranks, cause)


def _one_rank(case, draw, share, rank=None, **options):
    """With one rank to a stage, a slow rank is a slow stage."""
    if not case or case.job.dp * case.job.tp == 1:
        return None
    return _late(case, draw, share, (draw.randrange(case.job.world_size) if rank is None else rank,), **options)


def _one_host(case, draw, share):
    """A host that holds a whole stage cannot be told from a slow stage."""
    job = case.job
    host = job.host_of(draw.randrange(job.world_size))
    ranks = tuple(rank for rank in range(job.world_size) if job.host_of(rank) == host)
    return 2 * job.ranks_per_host <= job.dp * job.tp and _late(case, draw, share, ranks)


def _rotating_pauses(case, draw, share):
    job, cause = case.job, draw.choice(("gc", "gc", "host"))
    fault = Fault(f"rotating_{cause}", share * case.step_us)
    victims = [rotating_victim(job, fault, step) for step in range(1, job.steps + 1)]
    rotates = max(map(victims.count, victims)) < 0.7 * job.steps
    return rotates and _planted(case, fault, "rotating_straggler", tuple(sorted(set(victims))), cause)


def _uneven_lengths(case, _draw, share):
    everyone = tuple(range(case.job.world_size))
    return case.job.dp > 1 and _planted(case, Fault("lengths", share), "rotating_straggler", everyone, "compute")


def _uneven_routing(case, draw, share):
    job = case.job
    if not job.experts:
        return None
    if draw.random() < 0.5:
        return _planted(case, Fault("experts", 2 * share), "rotating_straggler", tuple(range(job.dp)), "experts")
    ranks = tuple(sorted(draw.sample(range(job.dp), draw.choice((1, job.dp // 4)))))
    return _planted(case, Fault("experts", 5 * share, ranks), "straggler", ranks, "experts")


def _stage(case, draw, share):
    job = case.job
    ranks = job.stage_ranks(draw.choice((job.pp - 1, draw.randrange(job.pp))))
    fault = Fault("stage", 3 * share, ranks, draw.choice(("", "gemm")))
    return job.pp > 1 and _planted(case, fault, "slow_stage", ranks, "compute")


def _link(case, draw, share):
    """Only a group that has a like group, on the same kind of network, can be judged."""
    job, axis = case.job, draw.choice((1, 2))
    groups = sorted({job.group(rank, axis) for rank in range(job.world_size)})
    group = draw.choice(groups)
    hosts = [len({job.host_of(rank) for rank in each}) > 1 for each in groups]
    judged = len(group) > 1 and hosts.count(hosts[groups.index(group)]) > 1
    return judged and _planted(case, Fault("link", 15 * share, group), "slow_link", group, None)


def _few_steps(case, draw, share):
    job, cause = case.job, draw.choice(("compute", "compute", "host", "host", "gc", "data_loading", "compile"))
    steps = tuple(sorted(draw.sample(range(2, job.steps + 1), draw.choice((1, 2, 2, 3)))))
    rank, size = draw.randrange(job.world_size), share * job.steps / len(steps)
    if cause == "data_loading" and (job.place(rank)[0] or job.dp * job.tp == 1):
        return None
    fault = Fault(cause, size if cause == "compute" else size * case.step_us, (rank,), steps=steps)
    return _planted(case, fault, _STALLS.get(cause, "straggler"), (rank,), cause)


def _stall(case, draw, share):
    """One rank's allocator stalls in every step, or it alone saves in one."""
    rank = draw.randrange(case.job.world_size)
    if draw.random() < 0.5:
        return _planted(
            case, Fault("allocator", share * case.step_us, (rank,)), "allocator_stall", (rank,), "allocator"
        )
    fault = Fault("checkpoint", 5 * share * case.step_us, (rank,), steps=(draw.randint(2, case.job.steps),))
    return _planted(case, fault, "checkpoint_stall", (rank,), "checkpoint", step_kind="saving")


def _one_step(case, draw, share):
    case = _with(case, steps=1, syncs="step", style={"dropped": 0})
    return _one_rank(case, draw, share, causes=("compute", "compute", "host", "gc"))


def _late_stage_pause(case, draw, share):
    """The last stage idles until the first micro-batch reaches it. This pause lasts a little longer than that."""
    job = case.job
    if job.pp == 1 or job.syncs == "never":
        return None
    rank, cause = draw.choice(job.stage_ranks(job.pp - 1)), draw.choice(("compile", "gc", "host"))
    long_pause = Fault(cause, case.step_us, (rank,))
    bubble_us = long_pause.size - true_gain_us(replace(job, faults=(long_pause,)), long_pause)
    fault = Fault(cause, bubble_us + min(share, 0.06) * case.step_us, (rank,))
    return _planted(case, fault, "straggler", (rank,), cause)


def _late_rank_missing(case, draw, share):
    rank = draw.randrange(case.job.world_size)
    case = _one_rank(
        _some_ranks_missing(case, draw, rank), draw, share, rank, causes=("compute", "host", "data_loading")
    )
    return case and replace(case, answers=(Answer("straggler", (rank,), None),))


def _extra_collective_on_the_culprit(case, draw, share):
    case = _extra_collective(case, draw)
    return case and _one_rank(case, draw, share, draw.choice(case.job.extra_broadcast))


def _two_faults(case, draw, share):
    """Each would cost 3% alone. With one cause they are one finding."""
    if case.job.dp * case.job.tp < 4:
        return None
    ranks = draw.sample(range(case.job.world_size), 2)
    alone = [_one_rank(case, draw, share * draw.uniform(0.7, 1.4), rank) for rank in ranks]
    if not all(alone) or any(
        true_gain_us(each.job, *each.job.faults) < LEAST_GAIN * step_us(each.job) for each in alone
    ):
        return None
    answers = tuple(each.answers[0] for each in alone)
    if answers[0].cause == answers[1].cause:
        answers = (answers[0]._replace(ranks=tuple(sorted(ranks))),)
    return replace(_with(case, faults=tuple(each.job.faults[0] for each in alone)), answers=answers)


def _graph_decode(case, draw, share):
    case = case.job.serves and _one_rank(case, draw, share, causes=("compute", "compute", "host", "gc"))
    return case and replace(case, step_kind="decode")


def _beside_evaluation(case, draw, share):
    case = _one_rank(_evaluation(case, draw), draw, share)
    return case and replace(case, step_kind="training")


FAMILIES = {
    "one rank": _one_rank,
    "one host": _one_host,
    "rotating pauses": _rotating_pauses,
    "uneven lengths": _uneven_lengths,
    "uneven routing": _uneven_routing,
    "slow stage": _stage,
    "slow link": _link,
    "few steps": _few_steps,
    "stalls": _stall,
    "one step": _one_step,
    "late stage's pause": _late_stage_pause,
    "late rank missing": _late_rank_missing,
    "extra collective": _extra_collective_on_the_culprit,
    "unrecorded wait": lambda case, draw, share: _one_rank(_hidden_barrier(case, draw), draw, share),
    "kinds of step": _beside_evaluation,
    "graph decode": _graph_decode,
    "host runs ahead": lambda case, draw, share: _one_rank(_with(case, syncs="never"), draw, share),
    "heavy noise": lambda case, draw, share: _one_rank(_heavy_noise(case, draw), draw, share),
    "two faults": _two_faults,
}
