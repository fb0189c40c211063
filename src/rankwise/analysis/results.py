"""What an analysis returns. `--json` prints these same fields under the same names."""

from dataclasses import dataclass
from enum import StrEnum

from rankwise.core.confidence import Confidence as Confidence
from rankwise.core.stacks import StackGroup

SCHEMA = 1
ALL_CLEAR = "No rank holds the job back."


class FindingKind(StrEnum):
    """The kind of problem that a finding names."""

    STRAGGLER = "straggler"
    ROTATING_STRAGGLER = "rotating_straggler"
    SLOW_STAGE = "slow_stage"
    SLOW_LINK = "slow_link"
    UNEXPLAINED_WAIT = "unexplained_wait"
    EXPOSED_COMMUNICATION = "exposed_communication"
    INPUT_BOUND = "input_bound"
    LAUNCH_BOUND = "launch_bound"
    HOST_SYNC = "host_sync"
    PIPELINE_BUBBLE = "pipeline_bubble"
    SMALL_COLLECTIVES = "small_collectives"
    RECOMPILE = "recompile"
    CHECKPOINT_STALL = "checkpoint_stall"
    ALLOCATOR_STALL = "allocator_stall"
    SLOW_GEMM = "slow_gemm"
    LAYOUT_CHANGES = "layout_changes"
    TINY_KERNELS = "tiny_kernels"
    STRAY_FP32 = "stray_fp32"
    UNFUSED_NORM = "unfused_norm"
    UNFUSED_CROSS_ENTROPY = "unfused_cross_entropy"
    UNFUSED_ALL_REDUCE = "unfused_all_reduce"
    REDISTRIBUTION = "redistribution"
    # Only the records of a whole run show these.
    SLOWDOWN = "slowdown"
    PERIODIC_STALL = "periodic_stall"
    MEMORY_GROWTH = "memory_growth"
    NO_PROGRESS = "no_progress"


class Cause(StrEnum):
    """What a late rank spends its extra time on."""

    COMPUTE = "compute"
    DATA_LOADING = "data_loading"
    GC = "gc"
    CHECKPOINT = "checkpoint"
    COMPILE = "compile"
    ALLOCATOR = "allocator"
    EXPERTS = "experts"
    HOST = "host"


class GroupPurpose(StrEnum):
    """The kind of parallelism that a process group serves."""

    DATA = "data"
    TENSOR = "tensor"
    PIPELINE = "pipeline"
    EXPERT = "expert"
    OTHER = "other"


@dataclass(frozen=True)
class Evidence:
    """A place to look. `time_us` is a `ts` in that rank's own file: the event is there or begins soon after."""

    rank: int
    step: int | None
    event: str
    time_us: float
    duration_us: float
    note: str


@dataclass(frozen=True)
class Difference:
    """Time per step in one kernel, operator or pause, beside the peers' time in it."""

    name: str
    own_us: float
    peers_us: float


@dataclass(frozen=True)
class Load:
    """What one rank's experts receive in each dispatch, on average."""

    rank: int
    tokens: int | None  # None where the traces give only bytes, or only times
    share: float  # of its group's


@dataclass(frozen=True)
class Imbalance:
    """What a step loses because like work does not take like time on every rank. The three parts add up to it."""

    total_us: float
    explained_us: float  # by the findings
    jitter_us: float
    unexplained_us: float


@dataclass(frozen=True)
class Onset:
    """When a fault began, in a long run."""

    step: int | None
    after_s: float  # since the first record
    time: str  # ISO 8601, in UTC
    from_start: bool  # it was late from the first, so it may have been for longer
    until_step: int | None  # this and the next are set where it recovered
    until_s: float | None


@dataclass(frozen=True)
class Remedy:
    """A part of rankwise that fixes a finding."""

    code: str  # the line to write, after `import rankwise`
    extra: str  # the one to install for it
    gain_us: float
    upper_bound: bool  # what the remedy itself costs is unknown, so the gain is no prediction


@dataclass(frozen=True)
class BestChange:
    """Of the plans that `what-if` can predict, the one that wins most of a finding's gain."""

    options: str  # for `rankwise what-if`, which gives its range and assumptions
    summary: str
    predicted_step_us: float
    gain_us: float  # for as much work as a recorded step does
    gain_share: float


@dataclass(frozen=True)
class Finding:
    """A claim about what holds the job back, with its ranks, cause, gain, confidence, evidence and advice.

    `gain_us` is what this fix alone saves in a step of its kind, or over the whole trace if it has no steps.
    """

    kind: FindingKind
    ranks: tuple[int, ...]
    cause: Cause | None
    gain_us: float
    confidence: Confidence
    summary: str
    advice: str
    gain_share: float
    upper_bound: bool  # it singles out no rank, and its gain is the whole of the cost that it names
    gain_after_others_us: float | None  # set where other findings hide part of this one
    evidence: tuple[Evidence, ...]
    differences: tuple[Difference, ...]
    caveats: tuple[str, ...]  # why the confidence is not high
    began: Onset | None = None  # only from the records of a whole run
    remedy: Remedy | None = None
    step_kind: str | None = None
    steps: tuple[int, ...] = ()  # those that it strikes, if not all
    overall_share: float = 0.0  # its gain as a share of all the recorded steps, of every kind
    gain_range_us: tuple[float, float] | None = None  # where the evidence can be read in two ways
    loads: tuple[Load, ...] = ()  # where the cause is `experts`
    best_change: BestChange | None = None


@dataclass(frozen=True)
class Breakdown:
    """Where a rank's time went. Compute, exposed communication, exposed memory operations and idle add up to the span.

    "Exposed" means not hidden behind compute.
    """

    span_us: float
    compute_us: float
    exposed_comm_us: float
    exposed_memory_us: float
    idle_us: float
    comm_us: float
    overlap: float | None  # the share of `comm_us` hidden behind compute


@dataclass(frozen=True)
class StepKind:
    """Steps that do the same work, such as a server's prefills, or the steps that save a checkpoint."""

    name: str
    steps: int
    step_us: float
    imbalance: Imbalance | None = None  # only from `analyze`


@dataclass(frozen=True)
class Step:
    """One step on one rank: its length, where its time went, and the waiting that the rank did and caused."""

    number: int
    kind: str | None
    duration_us: float
    breakdown: Breakdown
    wait_us: float  # in collectives, for other ranks
    caused_wait_us: float  # the others' waiting that leads back to this rank


@dataclass(frozen=True)
class Total:
    """One kernel's or operator's time over the whole trace."""

    name: str
    count: int
    total_us: float


@dataclass(frozen=True)
class JobTotal:
    """One kernel's or operator's calls and time over the whole trace, on the average rank, and its most on any."""

    name: str
    count: float
    mean_us: float
    most_us: float
    rank: int  # that has the most


@dataclass(frozen=True)
class Rank:
    """One process of the job, by its global number: where its time went, its steps, and its largest kernels."""

    rank: int
    clock_offset_us: float
    device: Breakdown | None
    cpu: Breakdown | None  # stands in for `device` on a CPU-only job
    host: str | None
    files: tuple[str, ...]
    clock_aligned: bool  # false where no collective ties its clock to the lowest rank's
    stage: int | None
    wait_us: float
    caused_wait_us: float
    peak_memory_bytes: int | None  # allocated; on the device if there is one
    peak_reserved_bytes: int | None
    steps: tuple[Step, ...]
    top_kernels: tuple[Total, ...]
    top_operators: tuple[Total, ...]
    last_arrivals: int = 0  # the matched collectives that it came to last

    @classmethod
    def untraced(
        cls, rank: int, host: str, files: tuple[str, ...] = (), wait_us: float = 0.0, caused_wait_us: float = 0.0
    ) -> "Rank":
        """One that is known only from the records of a whole run."""
        return cls(
            rank=rank,
            clock_offset_us=0.0,
            device=None,
            cpu=None,
            host=host,
            files=files,
            clock_aligned=False,
            stage=None,
            wait_us=round(wait_us, 3),
            caused_wait_us=round(caused_wait_us, 3),
            peak_memory_bytes=None,
            peak_reserved_bytes=None,
            steps=(),
            top_kernels=(),
            top_operators=(),
        )


@dataclass(frozen=True)
class Group:
    """A process group, with the number of its collectives. `ranks` is None where its members are unknown."""

    ranks: tuple[int, ...] | None
    name: str | None
    purpose: GroupPurpose
    collectives: int
    label: str | None = None  # the job's own word for it, such as a device mesh's "tp"


@dataclass(frozen=True)
class Bandwidth:
    """The speed of the collectives of one kind, group and size. Times are medians."""

    kind: str
    group: int  # position in `Collectives.groups`
    size_bytes: int | None
    count: int
    wait_us: float
    transfer_us: float
    algorithm_gb_per_s: float | None
    bus_gb_per_s: float | None
    lower_bound: bool  # members are missing, so the transfer may hold waiting
    # The rest are only from traces. A collective lasts from its first member's arrival to its end.
    total_us: float | None = None
    longest_us: float | None = None
    matched: int | None = None  # how many of them. With none, the wait is not known
    last_rank: int | None = None  # the one that most often arrived last
    last_rank_count: int | None = None  # how often it did


@dataclass(frozen=True)
class Collective:
    """One communication operation across a group: how long its members waited, and for whom."""

    kind: str
    group: int
    step: int | None
    size_bytes: int | None
    wait_us: float  # the longest of its members'
    transfer_us: float
    last_rank: int
    blamed_rank: int | None  # the last rank, or the one that made it late; None if one of several with no trace


@dataclass(frozen=True)
class Collectives:
    """The job's communication: its groups, their bandwidth, and the collectives with the longest waits."""

    matched: int
    unmatched: int
    groups: tuple[Group, ...]
    bandwidth: tuple[Bandwidth, ...]
    longest_waits: tuple[Collective, ...]  # up to 200 matched ones, in order of time


@dataclass(frozen=True)
class PathSegment:
    """A stretch of the critical path that stays on one rank."""

    rank: int
    duration_us: float
    mostly: str


@dataclass(frozen=True)
class CriticalPath:
    """The chain of work that sets the step time, as shares by rank and by kind of work."""

    by_rank: dict[int, float]
    by_kind: dict[str, float]
    step: int | None
    segments: tuple[PathSegment, ...]  # through that one step, which is of typical length


@dataclass(frozen=True)
class Shortfall:
    """Collectives of one kind, group and size, beside a benchmark's."""

    kind: str
    group: int
    size_bytes: int
    count: int
    transfer_us: float
    fabric_us: float
    bus_gb_per_s: float
    fabric_bus_gb_per_s: float
    share: float  # of the benchmark's speed
    excess_us: float  # of all of them together
    caveats: tuple[str, ...]  # how the benchmark differs from the job


@dataclass(frozen=True)
class Fabric:
    """The job's transfers against a benchmark of the interconnect, with those that lose most time first."""

    verdict: str
    transfers: tuple[Shortfall, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class RestOfRun:
    """The steps outside the profiled windows, from the run's collective records."""

    steps: int
    step_us: float  # their mean
    missed_share: float  # of their time: what they take beyond steps like the recorded ones
    like_windows: bool  # false if the windows missed where the time goes


@dataclass(frozen=True)
class Alert:
    """A fault in a running job. `gain_us` is what a fix saves in the average step, or 0 if it costs no step time."""

    id: str
    kind: FindingKind
    ranks: tuple[int, ...]  # every rank, where none is singled out
    cause: Cause | None
    step: int  # where it began
    time: str  # of that step, in ISO 8601 and UTC
    gain_us: float
    summary: str
    advice: str
    confidence: Confidence
    detected_step: int
    status: str = "open"  # or "closed"
    end_step: int | None = None
    end_time: str | None = None
    attempt: int = 0  # how often the job had been restarted
    hosts: tuple[str, ...] = ()  # of the ranks that it singles out
    phase: str | None = None  # the one that grew
    share: float = 0.0  # of the run's time, while it lasts
    lost_s: float = 0.0  # in all
    period_steps: float | None = None
    period_s: float | None = None
    profile: str | None = None  # the name of the one that explains it
    stacks: tuple[StackGroup, ...] = ()


@dataclass(frozen=True)
class LostTime:
    """Wall time that did not go into steps at the job's healthy pace."""

    cause: str  # an alert's kind, "warm_up", "restart", "evaluation", "saving", "profiling" or "other_stalls"
    time_s: float
    share: float  # of the wall time
    ranks: tuple[int, ...] = ()  # that an alert singles out
    alert: str | None = None  # its id


@dataclass(frozen=True)
class ProfileTaken:
    """A profile of a watched job. Its page is `profiles/NAME.html` in the run's folder."""

    name: str
    attempt: int
    first_step: int
    steps: int
    time: str
    verdict: str


@dataclass(frozen=True)
class WholeRun:
    """A run from its first step to its latest."""

    started: str
    wall_s: float
    state: str  # "running", "ended", "failed", or "silent" if its records stop with no ending
    restarts: int
    phases_us: dict[str, float]  # of the average step on the average rank
    lost: tuple[LostTime, ...]
    alerts: tuple[Alert, ...]
    profiles: tuple[ProfileTaken, ...]


@dataclass(frozen=True)
class Latency:
    """How long some of a server's steps take. `tokens_per_s` is one replica's, where the annotations count tokens."""

    batch_size: int | None  # in requests; None for steps of every size
    steps: int
    median_us: float
    p90_us: float
    p99_us: float
    tokens_per_s: float | None


@dataclass(frozen=True)
class StepComponent:
    """One part of a server's step, such as attention, on the average rank. The parts add up to that rank's step."""

    name: str
    time_us: float
    share: float
    gain_us: float | None  # in a step, if it were twice as fast; None for waits and gaps


@dataclass(frozen=True)
class ServingKind:
    """A server's prefill, decode or mixed steps."""

    name: str
    latency: Latency
    batches: tuple[Latency, ...]  # by size
    components: tuple[StepComponent, ...]  # the largest first


class SlowCause(StrEnum):
    """Why a server's step took longer than its like."""

    PREFILL = "prefill"
    OUTSIDE_GRAPH = "outside_graph"
    FIRST_STEP = "first_step"
    LATE_RANK = "late_rank"
    LARGER_BATCH = "larger_batch"
    COMPONENT = "component"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class SlowSteps:
    """The steps of one kind that are slow for one cause."""

    step_kind: str
    cause: SlowCause
    rank: int | None  # the late one
    component: str | None  # the one that grew
    count: int
    steps: tuple[int, ...]  # the first 200
    usual_us: float  # of the steps that the longest was set against
    longest_us: float
    excess_us: float  # of all of them together


@dataclass(frozen=True)
class Serving:
    """An inference server's latencies, where its steps go, and what makes the slow ones slow."""

    kinds: tuple[ServingKind, ...]
    between_tokens: Latency | None  # from the end of one step that decodes to the end of the next
    slow_steps: tuple[SlowSteps, ...]  # the costliest cause first


@dataclass(frozen=True)
class AnalysisData:
    """What `analyze` found: the verdict, the findings behind it, and the figures for the job and for each rank."""

    schema: int
    world_size: int
    steps: int
    step_us: float | None
    step_kinds: tuple[StepKind, ...]
    verdict: str
    conclusive: bool  # whether the traces hold enough to name a late rank or to rule one out
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...]
    missing_ranks: tuple[int, ...]
    replay_error: float | None  # None where nothing was replayed
    profiler_overhead_us: float | None  # the time of an operator that does no work
    critical_path: CriticalPath
    collectives: Collectives
    ranks: tuple[Rank, ...]
    unprofiled_step_us: float | None = None  # the step just before the profiler started, where rankwise recorded
    source: str = "traces"  # or, for the records of a whole run, "steps" or "collectives"
    fabric: Fabric | None = None  # where a benchmark was given
    combined_gain_us: float | None = None  # of fixing, all at once, each finding whose gain is not just a bound
    step_kind: str | None = None  # where there are several kinds, the one that figures for a step are of
    imbalance: Imbalance | None = None  # None where ranks cannot be compared
    rest_of_run: RestOfRun | None = None  # where the traces came with records of enough other steps
    run: WholeRun | None = None  # from the records of a whole run, where they mark steps
    top_kernels: tuple[JobTotal, ...] = ()  # without those of collectives
    top_operators: tuple[JobTotal, ...] = ()  # on the host
    serving: Serving | None = None  # where the job has prefill or decode steps


@dataclass(frozen=True)
class Delta:
    """One kernel, operator or other row of a diff: its time and calls per step on the average rank, in both runs."""

    name: str
    before_us: float
    after_us: float
    change_us: float
    before_count: float
    after_count: float
    status: str  # "new", "gone" or "both"


@dataclass(frozen=True)
class RankDelta:
    """A kernel, operator or pause on the rank where its time per step changed most."""

    name: str
    rank: int
    before_us: float
    after_us: float
    change_us: float
    others_change_us: float  # on the median of the other ranks


@dataclass(frozen=True)
class Run:
    """One of the two recordings that `diff` compares. `ranks` is the number that have a usable trace."""

    world_size: int
    ranks: int
    steps: int
    step_us: float
    step_noise_us: float | None  # the standard deviation of its steps
    step_kinds: tuple[StepKind, ...]


@dataclass(frozen=True)
class KindChange:
    """The length of one kind of step in two runs, and whether the change is beyond the steps' own noise."""

    name: str | None
    before_us: float
    after_us: float
    change_us: float
    change_share: float
    noise_us: float | None
    significant: bool | None


@dataclass(frozen=True)
class DiffData:
    """How the step time changed between two recordings, and where.

    Its figures are of one kind of step: the one that clearly slowed most or, if none did, the earlier run's main kind.
    """

    schema: int
    verdict: str
    before: Run
    after: Run
    change_us: float
    change_share: float
    noise_us: float | None  # the change that the steps' scatter could explain, at 95%
    significant: bool | None  # None with too few steps to tell
    kinds: tuple[Delta, ...]
    kernels: tuple[Delta, ...]
    operators: tuple[Delta, ...]
    collectives: tuple[Delta, ...]
    ranks: tuple[Delta, ...]  # each rank's own work, without waits and transfers
    warnings: tuple[str, ...]
    step_kind: str | None
    step_kinds: tuple[KindChange, ...]  # every kind that both runs have
    rank_work: tuple[RankDelta, ...] = ()  # where both runs have the same two ranks or more
