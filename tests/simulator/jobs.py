"""Descriptions of jobs and faults. Times are microseconds."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Noise:
    """Standard deviations, as shares."""

    kernel: float = 0.02
    rank_step: float = 0.005  # all of one rank's kernels in one step
    rank: float = 0.002  # all of one rank's kernels, always
    step: float = 0.01  # all ranks' kernels in one step
    host: float = 0.1
    transfer: float = 0.03
    tail: float = 0.0  # the chance that a kernel, or a call on the host, takes several times as long


@dataclass(frozen=True)
class Fault:
    """
    compute: `ranks` run kernels whose names hold `kernel` slower by the share `size`; stage: the same, as more work
    data_loading, gc, checkpoint, compile, allocator, host: `ranks` pause for `size` in `steps`, or in every step
    idle: a server's `ranks` do nothing for `size` before `steps`
    rotating_gc, rotating_host, rotating_data_loading: one rank, chosen anew in each step, pauses for `size`
    lengths: each replica's micro-batch varies in work by the share `size`
    experts: the experts of `ranks` draw more tokens by the share `size`; with no ranks, every rank's vary by that much
    link: transfers among exactly `ranks` are slower by the share `size`; nic: so are all that leave those ranks' host

    Work that is dealt out unevenly does not vanish when it is fixed. With `evened`, everyone has the mean of it.
    """

    kind: str
    size: float
    ranks: tuple[int, ...] = ()
    kernel: str = ""
    steps: tuple[int, ...] | None = None
    evened: bool = False


@dataclass(frozen=True)
class Job:
    dp: int = 4
    tp: int = 1
    pp: int = 1
    fsdp: bool = False
    shards: int = 0  # with FSDP, how many of the replicas share one copy; by default all. Fewer is HSDP
    experts: bool = False
    serves: bool = False  # decode steps as CUDA graphs, under SGLang's annotations
    prefill_steps: tuple[int, ...] = ()
    eager_steps: tuple[int, ...] = ()  # decode steps that run outside the graph
    batches: tuple[int, ...] = (8,)  # of the decode steps, in turn; their work grows with it
    evaluation_steps: tuple[int, ...] = ()
    hidden_barrier: str = ""  # "host" or "device": the replicas meet after each forward pass, and no event shows it
    extra_broadcast: tuple[int, ...] = ()  # these ranks alone run one more small collective
    schedule: str = "1f1b"  # or "gpipe", or "interleaved" with two chunks on each stage
    microbatches: int = 1
    layers: int = 4  # in each stage
    split: tuple[int, ...] = ()  # the layers of each stage, where they differ
    head: float = 0  # the last stage's extra work, in units of `kernel_us`
    bucket_bytes: int = 0  # DDP's cap. With none, each layer is a bucket, and no event gives the gradients' sizes
    overlaps: bool = True  # otherwise the ranks stop for each reduction, and gather weights only once they need them
    early_recvs: bool = False  # each is posted a pass before it is needed
    optimizer_share: float = 1  # of the weights, that each rank updates
    steps: int = 6
    kernel_us: float = 800
    launch_us: float = 12
    loader_us: float = 300
    gradient_bytes: int = 40_000_000  # of one layer
    activation_bytes: int = 8_000_000
    bytes_per_us: float = 40_000  # between hosts; five times that within one
    ranks_per_host: int = 4
    syncs: str = "step"  # "step", "layer" or "never"
    metric_reductions: int = 0
    start_skew_us: float = 0
    noise: Noise = field(default_factory=Noise)
    faults: tuple[Fault, ...] = ()
    seed: int = 0

    @property
    def world_size(self):
        return self.dp * self.tp * self.pp

    def place(self, rank):
        """Its stage, replica and shard."""
        return rank // (self.dp * self.tp), rank // self.tp % self.dp, rank % self.tp

    def host_of(self, rank):
        return rank // self.ranks_per_host

    def group(self, rank, axis):
        """The ranks that differ from this one only along one axis: 0 pipeline, 1 data, 2 tensor."""
        size, stride = ((self.pp, self.dp * self.tp), (self.dp, self.tp), (self.tp, 1))[axis]
        first = rank - self.place(rank)[axis] * stride
        return tuple(range(first, first + size * stride, stride))

    def kind_of(self, step):
        if self.serves:
            return "prefill" if step in self.prefill_steps else "decode"
        saves = [fault.steps for fault in self.faults if fault.kind == "checkpoint" and fault.steps]
        if any(step in steps for steps in saves):
            return "saving"
        return "evaluation" if step in self.evaluation_steps else "training"

    def stage_ranks(self, stage):
        return tuple(rank for rank in range(self.world_size) if self.place(rank)[0] == stage)
