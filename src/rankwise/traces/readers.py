"""The formats of trace that rankwise reads.

To add one, give it a folder beside `kineto` with a class that fits `TraceReader`, and list that class in `READERS`.
`spans.SpanTable` sorts its events and links them to their launches, and `vocabulary` tells their roles from their
names. All later stages see only the `Trace`.
"""

from collections import defaultdict
from typing import Protocol

from rankwise.inputs.sources import Source
from rankwise.traces.columns import Trace
from rankwise.traces.kineto.reader import KinetoReader
from rankwise.traces.nsight.reader import NsightReader


class TraceReader(Protocol):
    def recognises(self, source: Source) -> bool:
        """Whether the file is for this reader. Every file in the user's folders is offered, so this must be quick."""

    def split(self, sources: list[Source], workers: int | None) -> tuple[list[Source], list[str]]:
        """A source for each rank in these files, and a warning for each file that is found unreadable on the way.

        Where a file holds several ranks, each source needs a name and a path of its own, and a `part` for `read`.
        """

    def read(self, source: Source, *, every_input: bool, every_frame: bool, processes: int = 1) -> Trace:
        """One rank. Raises `NotATraceError` if the file turns out to hold something else.

        Without `every_input`, only products and convolutions need their inputs. Without `every_frame`, Python frames
        may be left out if they are too short to hold a pause and are no `Activity`. It may use so many `processes`.
        """


# The first that recognises a file reads it. Kineto's takes any file, so it stays last.
READERS: tuple[TraceReader, ...] = (NsightReader(), KinetoReader())


def reader_for(source: Source) -> TraceReader:
    return next(reader for reader in READERS if reader.recognises(source))


def split_into_ranks(sources: list[Source], workers: int | None) -> tuple[list[Source], list[str]]:
    """Has each reader split its own files."""
    by_reader: dict[TraceReader, list[Source]] = defaultdict(list)
    for source in sources:
        by_reader[reader_for(source)].append(source)
    ranks, warnings = [], []
    for reader, files in by_reader.items():
        found, unreadable = reader.split(files, workers)
        ranks += found
        warnings += unreadable
    return ranks, warnings
