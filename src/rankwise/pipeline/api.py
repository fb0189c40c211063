"""The functions that `rankwise` exports."""

from collections.abc import Iterable

from rankwise.analysis.diagnose import diagnose
from rankwise.analysis.results import Analysis, Diff, Prediction
from rankwise.pipeline.discover import Paths
from rankwise.pipeline.load import load
from rankwise.pipeline.workers import Progress


def analyze(
    path: Paths, *, job: int | None = None, workers: int | None = None, progress: Progress | None = None
) -> Analysis:
    """Say which ranks hold a job back, why, and what each fix would gain.

    `path` is a folder, a file or a glob, or several. Where they hold several jobs, `job` picks one, counting from 1.
    `progress` is called with the number of files read and their total. Raises `RankwiseError` if nothing is usable.
    """
    return diagnose(load(path, job, workers, progress))


def what_if(
    path: Paths,
    *,
    like_peers: int | Iterable[int] = (),
    kernels: str | Iterable[str] = (),
    group: str | Iterable[int] | None = None,
    speedup: float = 2.0,
    job: int | None = None,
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
    return predict(load(path, job, workers, progress), question)


def diff(
    before: Paths,
    after: Paths,
    *,
    before_job: int | None = None,
    after_job: int | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Diff:
    """Say whether the step time changed between two runs by more than their noise, and where."""
    from rankwise.analysis.diff import compare

    old = load(before, before_job, workers, progress, "--before-job")
    return compare(old, load(after, after_job, workers, progress, "--after-job"))
