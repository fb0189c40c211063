"""What `what_if` returns. `--json` prints these fields under these names."""

from dataclasses import dataclass

from rankwise.analysis.results import Confidence


@dataclass(frozen=True)
class KindPrediction:
    """The predicted time and gain for one kind of step."""

    name: str
    steps: int
    step_us: float
    predicted_step_us: float
    gain_us: float
    gain_share: float


@dataclass(frozen=True, kw_only=True)
class PlanPrediction:
    """The predicted step with one value of each option."""

    question: str
    options: tuple[str, ...] = ()  # those of `rankwise what-if` that plan it
    predicted_step_us: float
    predicted_range_us: tuple[float, float]  # meant to hold a rerun's mean step nine times in ten
    gain_us: float
    gain_share: float
    throughput_ratio: float  # samples a second, against the recorded job's
    confidence: Confidence
    caveats: tuple[str, ...]
    assumptions: tuple[str, ...]
    # The rest is None where the plan does not bear on it.
    data_parallel: int | None = None
    bandwidth_gb_per_s: dict[str, float] | None = None  # by group
    bucket_mb: float | None = None
    microbatches: int | None = None
    schedule: str | None = None
    move_layers: str | None = None
    scaling_efficiency: float | None = None  # each rank's throughput, against that with the recorded number of ranks
    microbatches_per_s: float | None = None  # of all replicas together
    activations_held: tuple[float, ...] | None = None  # by stage: of how many micro-batches at once
    recorded_activations_held: tuple[float, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class PredictionData(PlanPrediction):
    """The step time that `what_if` predicts for a change. With no steps in the traces, a step is the whole trace.

    Where an option has several values, `sweep` has every plan, and the figures here are those of the one with the most
    throughput.
    """

    schema: int
    step_us: float
    matched: tuple[str, ...]  # the kernels and operators that the patterns chose
    warnings: tuple[str, ...]
    step_kind: str | None  # the kind that the figures above are of
    step_kinds: tuple[KindPrediction, ...]
    sweep: tuple[PlanPrediction, ...] = ()
