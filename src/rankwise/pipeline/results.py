"""The results as users get them: the typed fields, and methods that write them out."""

import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, cast

from rankwise.analysis import results
from rankwise.analysis.plan.results import PredictionData
from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic
from rankwise.pipeline.captures import capture_traces
from rankwise.pipeline.load import NEEDS_TRACES, LoadedJob
from rankwise.records.run_folder import PROFILES

if TYPE_CHECKING:
    from rankwise.analysis.tables.columns import Columns
    from rankwise.live.chart import ChartData

Target = str | os.PathLike[str]

_GZIP_LEVEL = 3


class Timeline(NamedTuple):
    """What a merged timeline holds. `steps` is None where it has the whole of each trace."""

    path: str
    ranks: tuple[int, ...]
    steps: tuple[int, ...] | None
    slices: int


class RunChart(NamedTuple):
    data: "ChartData"
    label: str = ""  # what the user named
    folder: Path | None = None  # of a watched run, whose profiles have pages there


class Analysis(results.AnalysisData):
    """What `rankwise.analyze` returns: the verdict, the findings and the tables behind them.

    Methods that need single events read the traces again, so those must still be in place.
    """

    _traces: LoadedJob | None
    _chart: RunChart | None

    @classmethod
    def _of(cls, fields: results.AnalysisData, loaded: LoadedJob | None, chart: RunChart | None = None) -> "Analysis":
        """The analysis of a whole run has no traces, and has a chart if its records mark steps."""
        result = cls(**vars(fields))
        object.__setattr__(result, "_traces", loaded)  # the dataclass is frozen
        object.__setattr__(result, "_chart", chart)
        return result

    @property
    def _loaded(self) -> LoadedJob:
        if self._traces is None:
            if self.source == "steps":
                raise RankwiseError("This needs traces. Name one of the run's folders iteration_N, which hold them.")
            raise RankwiseError(
                f"Collective records give no timeline or tables, and with no steps no page. {NEEDS_TRACES}"
            )
        return self._traces

    def table(self, name: str) -> Any:
        """`events`, `collectives`, `steps` or `kernels` as a `pyarrow.Table`, for pandas, Polars or DuckDB."""
        from rankwise.report.export import to_arrow

        return to_arrow(self._columns(name))

    def export(self, folder: Target, format: str = "parquet") -> list[Path]:
        """Writes the four tables into a folder, as `parquet` or `csv`."""
        from rankwise.analysis.tables.columns import TABLES
        from rankwise.report.export import writer_for

        write = writer_for(format)
        paths = [Path(folder, f"{name}.{format.lower()}") for name in TABLES]
        for name, path in zip(TABLES, paths, strict=True):
            with atomic(path) as file:
                write(self._columns(name), file)
        return paths

    def write_html(self, path: Target) -> None:
        """Writes the report as one page that needs no network."""
        from rankwise.analysis.ops.profile import Request, profile
        from rankwise.pipeline.lanes import read_lanes
        from rankwise.report.html.analyze import analysis_page

        if self._chart:
            self._write_run_page(path, self._chart)
            return
        loaded = self._loaded
        ranks = loaded.study.job.ranks
        # The page shows the operators of one rank: the first that is blamed, or else the lowest.
        blamed = (rank for finding in self.findings if not finding.upper_bound for rank in finding.ranks)
        rank = next((rank for rank in blamed if rank in ranks), ranks[0])
        with atomic(self._not_a_trace(path)) as file:
            captures = capture_traces(loaded, rank)
            operators = profile(loaded.study, rank, loaded.traces([rank]), Request(), self.findings, captures)
            file.write(analysis_page(self, loaded.study, operators, partial(read_lanes, loaded), loaded.label))

    def _write_run_page(self, path: Target, chart: RunChart) -> None:
        from rankwise.live.page import run_page

        folder = chart.folder or Path()
        has_page = {page.stem for page in (folder / PROFILES).glob("*.html")}
        to_folder = os.path.relpath(folder.resolve(), Path(path).expanduser().resolve().parent)
        with atomic(path) as file:
            file.write(run_page(self, chart.data, to_folder, has_page, chart.label))

    def write_timeline(
        self, path: Target, *, ranks: Iterable[int] | None = None, steps: Iterable[int] | None = None
    ) -> Timeline:
        """Writes one trace for Perfetto, gzipped if its name ends in .gz. By default a large job is cut down."""
        from gzip import GzipFile

        from rankwise.pipeline.selection import select
        from rankwise.report.timeline import write_timeline

        chosen = select(self._loaded.study, self, ranks, steps)
        traces = self._loaded.traces(chosen.ranks)
        gzipped = os.fspath(path).lower().endswith(".gz")
        with (
            atomic(self._not_a_trace(path)) as file,
            GzipFile("", "wb", compresslevel=_GZIP_LEVEL, fileobj=file, mtime=0)
            if gzipped
            else nullcontext(file) as out,
        ):
            slices = write_timeline(self._loaded.study, self, traces, chosen.steps, cast(BinaryIO, out))
        return Timeline(
            path=os.fspath(path),
            ranks=tuple(chosen.ranks),
            steps=None if chosen.steps is None else tuple(sorted(chosen.steps)),
            slices=slices,
        )

    def _not_a_trace(self, path: Target) -> Target:
        names = [*(name for rank in self.ranks for name in rank.files), *self._loaded.captures]
        return _not_a_trace(path, (self._loaded.sources[name].address for name in names))

    def _columns(self, name: str) -> Iterator["Columns"]:
        from rankwise.analysis.tables import columns
        from rankwise.analysis.tables.placement import Placement

        study = self._loaded.study
        if name not in columns.TABLES:
            raise RankwiseError(f"There is no table {name!r}. Choose from {', '.join(columns.TABLES)}.")
        if name == "events":
            placement = Placement(study)
            for recording, trace in self._loaded.traces():
                yield from columns.event_columns(study, recording, trace, placement.place(recording, trace))
        elif name == "steps":
            yield columns.step_columns(self)
        elif name == "collectives":
            yield columns.collective_columns(study)
        else:
            yield columns.kernel_columns(study)

    def __repr__(self) -> str:
        return f"<rankwise.Analysis: {self.verdict}>"

    def _repr_html_(self) -> str:
        from rankwise.report.analyze import render
        from rankwise.report.html.notebook import fragment

        return fragment(render(self, verbose=True))


class Diff(results.DiffData):
    """What `rankwise.diff` returns: whether the step time changed between two runs, and where."""

    _labels: tuple[str, str]

    @classmethod
    def _of(cls, fields: results.DiffData, before: LoadedJob, after: LoadedJob) -> "Diff":
        result = cls(**vars(fields))
        object.__setattr__(result, "_labels", (before.label, after.label))  # the dataclass is frozen
        return result

    def write_html(self, path: Target) -> None:
        """Writes the comparison as one page that needs no network."""
        from rankwise.report.html.diff import diff_page

        with atomic(path) as file:
            file.write(diff_page(self, *self._labels))

    def _repr_html_(self) -> str:
        from rankwise.report.diff import render
        from rankwise.report.html.notebook import fragment

        return fragment(render(self, verbose=False))


class Prediction(PredictionData):
    """What `rankwise.what_if` returns: the step time after a change, with its range and its assumptions."""

    _label: str
    _addresses: list[str]

    @classmethod
    def _of(cls, fields: PredictionData, loaded: LoadedJob) -> "Prediction":
        result = cls(**vars(fields))
        object.__setattr__(result, "_label", loaded.label)  # the dataclass is frozen
        object.__setattr__(result, "_addresses", [source.address for source in loaded.sources.values()])
        return result

    def write_html(self, path: Target) -> None:
        """Writes the prediction, with a plot of its plans, as one page that needs no network."""
        from rankwise.report.html.what_if import prediction_page

        with atomic(_not_a_trace(path, self._addresses)) as file:
            file.write(prediction_page(self, self._label))

    def _repr_html_(self) -> str:
        from rankwise.report.html.notebook import fragment
        from rankwise.report.what_if import render

        return fragment(render(self))


def _not_a_trace(path: Target, addresses: Iterable[str]) -> Target:
    """The path, unless writing to it would destroy one of the traces."""
    if os.path.realpath(path) in map(os.path.realpath, addresses):
        raise RankwiseError(f"{path} is one of the traces. Choose another name for the output.")
    return path
