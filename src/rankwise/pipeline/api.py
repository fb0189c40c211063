"""The functions that `rankwise` exports."""

from collections.abc import Iterable

from rankwise.analysis.diagnose import diagnose
from rankwise.analysis.ops.results import OperatorProfile
from rankwise.analysis.results import Analysis, Diff, Prediction
from rankwise.pipeline.discover import Paths
from rankwise.pipeline.load import load, reread
from rankwise.pipeline.workers import Progress, Reading


def analyze(
    path: Paths,
    *,
    job: int | None = None,
    step_marker: str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Analysis:
    """Say which ranks hold a job back, why, and what each fix would gain.

    `path` is a folder, a file or a glob, or several. Where they hold several jobs, `job` picks one, counting from 1.
    `step_marker` names the annotation that spans each step, where that is not `ProfilerStep`.
    `progress` is called with the number of files read and their total. Raises `RankwiseError` if nothing is usable.
    """
    return diagnose(load(path, job, Reading(step_marker, workers, progress)))


def ops(
    path: Paths,
    *,
    rank: int | None = None,
    sort: str = "time",
    match: str | Iterable[str] = (),
    family: str | None = None,
    phase: str | None = None,
    device: str | None = None,
    peak_tflops: float | None = None,
    peak_gb_per_s: float | None = None,
    job: int | None = None,
    step_marker: str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> OperatorProfile:
    """Split one rank's time by operator, shape, phase and module. The default rank is the lowest.

    `match` and `family` choose among the operators; `phase` narrows every table. Rates are set against the published
    peaks of `device`, which by default is the one that the trace names, or against the peaks given.
    """
    from rankwise.analysis.ops.profile import Request, profile

    patterns = (match,) if isinstance(match, str) else tuple(match)
    family, phase = (
        each and each.lower().replace("-", "_").replace("optimiser", "optimizer") for each in (family, phase)
    )
    request = Request(patterns, family, phase, sort.lower(), device, peak_tflops, peak_gb_per_s)
    study = load(path, job, Reading(step_marker, workers, progress))
    rank = study.job.ranks[0] if rank is None else rank
    return profile(study, rank, reread(study, rank, step_marker), request)


def what_if(
    path: Paths,
    *,
    like_peers: int | Iterable[int] = (),
    kernels: str | Iterable[str] = (),
    group: str | Iterable[int] | None = None,
    speedup: float = 2.0,
    job: int | None = None,
    step_marker: str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Prediction:
    """Predict the step time with all of the given changes made at once.

    The ranks in `like_peers` become like their peers. Kernels whose names hold one of the `kernels` patterns (`*` and
    `?` are wildcards) run `speedup` times as fast, and so do the transfers of `group`: its ranks, its name, a purpose
    such as "tensor", or "all".
    """
    from rankwise.analysis.what_if import Question, predict

    question = Question(
        like_peers=tuple(like_peers) if isinstance(like_peers, Iterable) else (like_peers,),
        kernels=(kernels,) if isinstance(kernels, str) else tuple(kernels),
        group=group if group is None or isinstance(group, str) else tuple(group),
        speedup=speedup,
    )
    return predict(load(path, job, Reading(step_marker, workers, progress)), question)


def diff(
    before: Paths,
    after: Paths,
    *,
    before_job: int | None = None,
    after_job: int | None = None,
    step_marker: str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Diff:
    """Say whether the step time changed between two runs by more than their noise, and where."""
    from rankwise.analysis.diff import compare

    old = load(before, before_job, Reading(step_marker, workers, progress), "--before-job")
    return compare(old, load(after, after_job, Reading(step_marker, workers, progress), "--after-job"))
