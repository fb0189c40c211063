"""The formats of trace that rankwise reads.

To add one, give it a folder beside `kineto` with a class that fits `TraceReader`, and list that class in `READERS`.
`spans.SpanTable` sorts its events and links them to their launches, and `vocabulary` tells their roles from their
names. All later stages see only the `Trace`.
"""

from typing import Protocol

from rankwise.inputs.sources import Source
from rankwise.traces.columns import Trace
from rankwise.traces.kineto.reader import KinetoReader


class TraceReader(Protocol):
    def recognises(self, source: Source) -> bool:
        """Whether the file is for this reader. Every file in the user's folders is offered, so this must be quick."""

    def read(self, source: Source, *, every_input: bool, every_frame: bool) -> Trace:
        """The one rank that the file holds. Raises `NotATraceError` if it turns out to hold something else.

        Without `every_input`, only products and convolutions need their inputs. Without `every_frame`, Python frames
        may be left out if they are too short to hold a pause and are no `Activity`.
        """


# The first that recognises a file reads it. Kineto's takes any file, so it stays last.
READERS: tuple[TraceReader, ...] = (KinetoReader(),)


def reader_for(source: Source) -> TraceReader:
    return next(reader for reader in READERS if reader.recognises(source))
