"""What a trace says about itself, outside its events."""

from dataclasses import dataclass

from rankwise.core.collectives import Members


@dataclass(frozen=True)
class Header:
    rank: int | None = None
    world_size: int | None = None
    backend: str | None = None
    host: str | None = None
    base_ns: int | None = None  # added to the file's timestamps, gives the time since the epoch
    groups: tuple[tuple[str, Members], ...] = ()  # by name, in the order they were made
    device: tuple[str, int] = ("", 0)  # the first one's name and bytes of memory
    devices_on_host: int = 0  # those that the process could see
    group_labels: tuple[tuple[str, str], ...] = ()  # by name: its device-mesh dimension, or else its description
    job_id: int | None = None  # the same for all ranks of a job, where the reader can tell them from another job's
    notes: tuple[str, ...] = ()  # whole sentences from the reader, on what the file lacks
    # Two reasons from the reader, each with what to do about it, in words that can end a verdict.
    obstacle: str | None = None  # why no rank can be named or cleared
    doubt: str | None = None  # why a late rank may go unseen
    # The rest is known only where rankwise recorded the trace.
    setup: tuple[tuple[str, str], ...] = ()  # versions and environment variables
    absent: tuple[tuple[str, str], ...] = ()  # what could not be recorded, and why
    unprofiled_step_us: tuple[float, ...] = ()  # the steps before the profiler started
