"""The `TraceReader` for Nsight Systems."""

from typing import NamedTuple

from rankwise.inputs.filenames import is_nsight_file
from rankwise.inputs.pool import locally
from rankwise.inputs.sources import Source
from rankwise.traces.columns import Damage, Trace
from rankwise.traces.errors import NotATraceError, why_unreadable
from rankwise.traces.header import Header
from rankwise.traces.markers import step_numbers
from rankwise.traces.nsight.copies import local_export
from rankwise.traces.nsight.database import DEVICES, Export, is_sqlite, open_export
from rankwise.traces.nsight.gaps import with_gaps
from rankwise.traces.nsight.nccl import describe_kernels
from rankwise.traces.nsight.numbering import NsightRank, SurveyedFile, number_ranks
from rankwise.traces.nsight.spans import ProcessSpans
from rankwise.traces.nsight.survey import Survey, survey
from rankwise.traces.parts.comm_args import COMM_ROLES, NO_COMM_ARGS
from rankwise.traces.parts.finding import find_parts
from rankwise.traces.values import whole_number


class NsightReader:
    def recognises(self, source: Source) -> bool:
        """By its name or, where that tells nothing and the file is local, by its first bytes."""
        if source.part is not None or is_nsight_file(source.path):
            return True
        if source.filesystem is not None or ".json" in source.path.name.lower():
            return False
        try:
            with source.open() as file:
                return is_sqlite(file)
        except OSError:
            return False

    def split(self, sources: list[Source], workers: int | None) -> tuple[list[Source], list[str]]:
        files, unreadable, warnings = [], [], []
        for position, result in sorted(locally(_survey, sources, workers), key=lambda item: item[0]):
            source = sources[position]
            if isinstance(result, Survey):
                files.append(SurveyedFile(source, result))
            elif source.expected or result.is_nsight:
                unreadable.append(source)
                warnings.append(f"{source.name} cannot be read: {result.reason}.")
        return list(number_ranks(files, unreadable)), warnings

    def read(self, source: Source, *, every_input: bool, every_frame: bool, processes: int = 1) -> Trace:
        rank: NsightRank = source.part
        with open_export(local_export(source)) as export:
            spans = ProcessSpans(export, rank.process, every_input=every_input)
            spans.read()
            device = _device(export, rank.device)
        sorted_spans = spans.table.sort(keep_sequence=every_input)
        events = sorted_spans.events
        header = Header(
            rank=rank.rank,
            world_size=rank.world_size,
            job_id=rank.job_id,
            host=rank.host,
            base_ns=rank.base_ns,
            groups=rank.groups,
            device=device,
        )
        described = describe_kernels(events, sorted_spans.origin_ns, spans.nccl_calls, dict(rank.groups))
        no_args = dict.fromkeys(events.rows(*COMM_ROLES).tolist(), NO_COMM_ARGS)
        return Trace(
            header=with_gaps(header, spans, events, rank),
            origin_ns=sorted_spans.origin_ns,
            events=events,
            inputs=spans.input_table.inputs,
            parts=find_parts(events, no_args, header, is_whole=True, described=described),
            activities=spans.table.activities_by_name(),
            step_numbers=step_numbers(events),
            damage=Damage(repairs={}, event_count=spans.row_counts.total(), bad_times=sorted_spans.bad_times),
            peak_memory=None,
        )


class _Refusal(NamedTuple):
    reason: str
    is_nsight: bool


def _survey(source: Source) -> Survey | _Refusal:
    try:
        with open_export(local_export(source)) as export:
            return survey(export)
    except Exception as error:
        is_another_programs = type(error) is NotATraceError
        return _Refusal(why_unreadable(source, error), is_nsight=not is_another_programs)


def _device(export: Export, device: int) -> tuple[str, int]:
    if not export.has(DEVICES, "id", "name", "totalMemory"):
        return "", 0
    query = f"SELECT CAST(name AS TEXT), totalMemory FROM {DEVICES} ORDER BY id = ? DESC"
    name, memory_bytes = next(export.rows(query, device), ("", 0))
    return name or "", whole_number(memory_bytes) or 0
