"""The functions that `rankwise` exports."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypedDict, Unpack

from rankwise.analysis.diagnose import diagnose
from rankwise.analysis.findings.judge import judge
from rankwise.analysis.ops.results import OperatorProfile
from rankwise.analysis.plan.sweeps import Bandwidths, Moves, Values, group_of, plans_of
from rankwise.analysis.study import Study
from rankwise.core.text import listing
from rankwise.inputs.discover import Paths, listed
from rankwise.pipeline.captures import capture_traces
from rankwise.pipeline.load import find_files, load, watched_folder
from rankwise.pipeline.results import Analysis, Diff, Prediction
from rankwise.pipeline.workers import Progress, ReadSettings


class ReadingOptions(TypedDict, total=False):
    step_marker: str | None  # the annotation that spans each step, where that is not `ProfilerStep`
    workers: int | None  # how many files to read at once; by default one for each core
    progress: Progress | None  # called with the number of files read and their total
    cache: bool  # whether to keep and reuse rank summaries; by default true
    scheduler: str | None  # the address of a Dask scheduler whose workers are to read the files


def analyze(
    path: Paths, *, job: int | None = None, fabric: Paths | None = None, **reading: Unpack[ReadingOptions]
) -> Analysis:
    """Say which ranks hold a job back, why, and what each fix would gain.

    `path` is a folder, a file, a glob or an fsspec URL, or several. Where they hold several jobs, `job` picks one,
    counting from 1. The reading options are `step_marker`, `workers`, `progress`, `cache` and `scheduler`. Raises
    `RankwiseError` if nothing is usable. The folder of a watched run, or collective records with no traces, give the
    story of the whole run. `fabric` names
    results of `rankwise bench` or nccl-tests, to set the job's transfers against.
    """
    if fabric is not None:
        from rankwise.analysis.fabric import against_fabric
        from rankwise.bench.saved import read_benchmarks

        measurements, backends, warnings = read_benchmarks(fabric)
    settings = ReadSettings(**reading)
    names = listed(path)
    loaded = chart = None
    if folder := watched_folder(names):
        from rankwise.pipeline.watched import analyze_watched

        fields, chart = analyze_watched(folder, settings)
    elif (files := find_files(names)).only_collectives:
        from rankwise.pipeline.long_run import analyze_records

        fields, chart = analyze_records(files.logs, settings)
        chart = chart and chart._replace(label=files.label)
    else:
        loaded = load(files, job, settings)
        fields = diagnose(loaded.study)
        if files.logs:
            from rankwise.pipeline.long_run import set_against_run

            fields = set_against_run(fields, loaded, files.logs, settings)
    if fabric is not None:
        warnings += _other_hardware(backends, loaded.study) if loaded else []
        fields = replace(fields, fabric=against_fabric(fields, measurements, warnings))
    return Analysis._of(fields, loaded, chart)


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
    capture: Paths | None = None,
    job: int | None = None,
    **reading: Unpack[ReadingOptions],
) -> OperatorProfile:
    """Split one rank's time by operator, shape, phase and module. The default rank is the lowest.

    `match` and `family` choose among the operators; `phase` narrows every table. Rates are set against the published
    peaks of `device`, which by default is the one that the trace names, or against the peaks given. `capture` names the
    traces of the captures of CUDA graphs, where they are not among the job's own.
    """
    from rankwise.analysis.ops.profile import Request, profile

    patterns = (match,) if isinstance(match, str) else tuple(match)
    request = Request(
        match=patterns,
        family=_canonical(family),
        phase=_canonical(phase),
        sort=sort.lower(),
        device=device,
        peak_tflops=peak_tflops,
        peak_gb_per_s=peak_gb_per_s,
    )
    loaded = load(find_files(path), job, ReadSettings(**reading))
    rank = loaded.study.job.ranks[0] if rank is None else rank
    captures = capture_traces(loaded, rank, capture)
    return profile(loaded.study, rank, loaded.traces([rank]), request, judge(loaded.study).findings, captures)


def what_if(
    path: Paths,
    *,
    like_peers: int | Iterable[int] = (),
    kernels: str | Iterable[str] = (),
    group: str | Iterable[int] | None = None,
    speedup: float = 2.0,
    data_parallel: Values = None,
    bandwidth: Bandwidths = None,
    fabric: Paths | None = None,
    bucket_mb: Values = None,
    overlap: str | Iterable[str] = (),
    microbatches: Values = None,
    schedule: Values = None,
    move_layers: Moves = None,
    job: int | None = None,
    **reading: Unpack[ReadingOptions],
) -> Prediction:
    """Predict the step time with all of the given changes made at once.

    The ranks in `like_peers` become like their peers. Kernels whose names hold one of the `kernels` patterns (`*` and
    `?` are wildcards) run `speedup` times as fast, and so do the transfers of `group`: its ranks, its name, a purpose
    such as "tensor", or "all".

    The rest plan another job: with `data_parallel` ranks, a `bandwidth` such as `{"data": "50GB/s"}`, the transfer
    times of the benchmark results in `fabric`, DDP's `bucket_mb`, the groups in `overlap` hidden behind compute, so
    many `microbatches`, a pipeline `schedule`, or `move_layers` such as `"3:2:1"`. A list of values gives a `sweep`
    over all their combinations. Where the traces cannot support a prediction, it raises `RankwiseError` and says what
    to measure.
    """
    from rankwise.analysis.what_if import Question, predict
    from rankwise.bench.saved import read_benchmarks

    plans = plans_of(
        data_parallel=data_parallel,
        bandwidth=bandwidth,
        bucket_mb=bucket_mb,
        overlap=overlap,
        microbatches=microbatches,
        schedule=schedule,
        move_layers=move_layers,
    )
    benchmarks, backends, warnings = read_benchmarks(fabric) if fabric else ([], set(), [])
    question = Question(
        like_peers=tuple(like_peers) if isinstance(like_peers, Iterable) else (like_peers,),
        kernels=(kernels,) if isinstance(kernels, str) else tuple(kernels),
        group=group_of(group, "--group") if isinstance(group, str) else tuple(group or ()),
        speedup=speedup,
        plans=plans,
        benchmarks=benchmarks,
    )
    loaded = load(find_files(path), job, ReadSettings(**reading))
    fields = predict(loaded.study, question)
    warnings += _other_hardware(backends, loaded.study) if fabric else []
    return Prediction._of(replace(fields, warnings=(*warnings, *fields.warnings)), loaded)


def diff(
    before: Paths,
    after: Paths,
    *,
    before_job: int | None = None,
    after_job: int | None = None,
    **reading: Unpack[ReadingOptions],
) -> Diff:
    """Say whether the step time changed between two runs by more than their noise, and where."""
    from rankwise.analysis.diff import compare

    settings = ReadSettings(**reading)
    old = load(find_files(before), before_job, settings, job_flag="--before-job")
    new = load(find_files(after), after_job, settings, job_flag="--after-job")
    return Diff._of(compare(old.study, new.study), old, new)


def _other_hardware(backends: set[str], study: Study) -> list[str]:
    """A warning, if the benchmarks ran on a GPU and the job did not, or the other way round."""
    if study.job.has_device == (backends != {"gloo"}):
        return []
    return [f"The benchmark ran on {listing(sorted(backends))}, and the job on other hardware."]


def _canonical(choice: str | None) -> str | None:
    """Lets `Layout-Change` stand for `layout_change`, and `optimiser` for `optimizer`."""
    return None if choice is None else choice.lower().replace("-", "_").replace("iser", "izer")
