"""`rankwise.hang`: finds the files, and has their hang explained."""

from rankwise.core.collectives import MOST_RANKS
from rankwise.core.errors import RankwiseError
from rankwise.core.text import listing
from rankwise.core.urls import without_secrets
from rankwise.failures.hang.explain import explain
from rankwise.failures.hang.reading import from_dumps, from_records
from rankwise.failures.hang.results import Hang
from rankwise.inputs.discover import Paths, discover, listed


def hang(path: Paths, *, world_size: int | None = None) -> Hang:
    """Name the ranks at the root of a hang, the collective and the reason.

    `path` holds NCCL's or gloo's flight-recorder dumps, or what `record` or `watch` wrote. `world_size` is needed only
    where gloo's highest ranks left no dump. Raises `RankwiseError` if nothing is usable.
    """
    names = listed(path)
    sources, warnings = discover(names, "flight-recorder dumps or collective records")
    dumps, records = from_dumps(sources), from_records(sources)
    # NCCL's dumps show the device's side. Gloo's lack the messages, which the records have.
    on_device = any(state.is_on_device for state in dumps.states)
    with_calls = sum(state.sees_collectives for state in records.states)
    if dumps.states and (not with_calls or (on_device and len(dumps.states) >= with_calls)):
        found, source = dumps, "flight_recorder"
    else:
        found, source = records, "collectives" if with_calls else "heartbeats"
    if not found.states:
        where = listing([*map(without_secrets, names)], 3)
        problems = "".join(f"{each} " for each in [*dumps.warnings, *records.warnings][:3])
        raise RankwiseError(
            f"No usable dump or collective record in {where}. {problems}Run the job under rankwise record "
            "--collectives-only, or set TORCH_NCCL_DUMP_ON_TIMEOUT=1 and point TORCH_FR_DUMP_TEMP_FILE at a shared "
            "folder. If it failed before any rank started, give its output to rankwise logs."
        )
    known = max(found.highest_rank + 1, *(state.world_size for state in found.states))
    if world_size is not None and not known <= world_size <= MOST_RANKS:
        raise RankwiseError(
            f"The files are of a job of at least {known:,} ranks, so its size cannot be {world_size:,}."
        )
    return explain(found.states, world_size or known, source, warnings + found.warnings)
