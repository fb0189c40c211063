"""What `ops` returns. Times and counts cover one rank's whole trace."""

from dataclasses import dataclass

from rankwise.analysis.results import Finding, StepKind


@dataclass(frozen=True)
class Operator:
    """One operator with one set of shapes and dtype. Work that has no operator goes by its kernel's name."""

    name: str
    shapes: tuple[tuple[int, ...], ...]
    count: int
    device_us: float
    tflops: float | None
    dtype: str | None
    family: str
    gb_per_s: float | None
    bound: str | None  # "compute" or "memory": the roof that it is under
    peak_share: float | None  # of that roof
    origin: str  # "operator", "graph" (a graph's kernel that no capture explains) or "unattributed"
    step_kind: str | None
    phases: dict[str, float]
    # The rest give where most of its time is.
    kernel: str | None
    module: str | None
    annotation: str | None
    source: str | None
    forward_operator: str | None


@dataclass(frozen=True)
class Share:
    name: str
    device_us: float
    share: float  # of all the work
    compute_share: float | None = None  # of the work that is neither communication nor a memory operation


@dataclass(frozen=True)
class LayerKernel:
    """One kernel's calls and time in the average layer."""

    name: str
    family: str
    calls: float
    device_us: float


@dataclass(frozen=True)
class GraphBreakdown:
    """The launches of graphs that have the same kernels. Times are of one launch."""

    step_kind: str | None
    launches: int
    kernels: int
    device_us: float
    attributed_share: float  # that a capture ties to operators
    families: tuple[Share, ...]
    layers: int | None  # None where nothing repeats
    layer_us: float | None
    layer_kernels: tuple[LayerKernel, ...]  # in their order


@dataclass(frozen=True)
class Peaks:
    device: str
    tflops: dict[str, float]  # dense, by dtype
    gb_per_s: float | None
    source: str


@dataclass(frozen=True)
class Utilization:
    """From the GEMMs, convolutions and attention whose FLOPs could be counted."""

    tflops: float
    share: float | None  # of the peak, over the steps' whole length
    share_without_recompute: float | None
    counted: float  # the share of those families' time that had a count; below 1, the others are lower bounds


@dataclass(frozen=True)
class Sync:
    operator: str
    source: str | None
    count: int
    blocked_us: float
    idle_after_us: float


@dataclass(frozen=True)
class HostSide:
    launches: int
    launch_delay_median_us: float  # from the start of a launch to the start of its work
    launch_delay_p90_us: float
    queue_depth_median: float  # work launched and not yet begun, at each launch
    queue_depth_max: int
    idle_us: dict[str, float]  # by reason
    syncs: tuple[Sync, ...]


@dataclass(frozen=True)
class OperatorProfile:
    """What `rankwise.ops` returns: one rank's time by operator, shape, phase and module."""

    schema: int
    rank: int
    world_size: int
    steps: int
    step_us: float | None  # the job's, as in `analyze`
    step_kind: str | None  # the kind that `step_us` is of
    step_kinds: tuple[StepKind, ...]
    has_device: bool  # if not, every `device_us` is the operators' own time on the CPU
    device_us: float
    unattributed_us: float  # tied to no operator
    graph_us: float  # in graph launches that no capture explains, which are split by kernel only
    operators: tuple[Operator, ...]
    families: tuple[Share, ...]
    phases: tuple[Share, ...]
    modules: tuple[Share, ...]
    annotations: tuple[Share, ...]
    sources: tuple[Share, ...]
    backward_by_forward_operator: tuple[Share, ...]
    peaks: Peaks | None
    utilization: Utilization | None
    host: HostSide | None
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...]
    captured_us: float = 0.0  # in graph launches, and tied to operators by the graph's capture
    graphs: tuple[GraphBreakdown, ...] = ()  # the costliest first
