"""What one launch of `rankwise record` left in its folder."""

from pathlib import Path
from typing import NamedTuple

from rankwise.core.compression import BrokenStreamError, text_chunks
from rankwise.inputs.discover import discover
from rankwise.records.by_rank import by_rank, first_header
from rankwise.records.plan import RecordingPlan


class Recorded(NamedTuple):
    ranks: frozenset[int]
    whole: bool  # they are all of the job's ranks
    traced: bool


def what_was_recorded(plan: RecordingPlan) -> Recorded:
    folder = Path(plan.folder)
    logs = by_rank(discover([plan.folder])[0])
    headers = [header for each in logs.values() if (header := first_header(each.logs[-1]))]
    own = {header.rank: header.world_size for header in headers if header.launch == plan.launch}
    first = min(own, default=0)
    traced = any(_is_of(path, plan.launch) for path in folder.glob(f"iteration_*/rank{first}_trace.json.gz"))
    if not own and traced:  # a job with no process group
        own = {0: 1}
    return Recorded(frozenset(own), len(own) == max(own.values(), default=1), traced)


def _is_of(trace: Path, launch: str) -> bool:
    """The launch is named in the header, which comes before the events."""
    text = b""
    try:
        with trace.open("rb") as file:
            for chunk in text_chunks(file):
                if b'"traceEvents"' in (text := text + chunk):
                    break
    except (OSError, BrokenStreamError):
        return False
    return launch.encode() in text
