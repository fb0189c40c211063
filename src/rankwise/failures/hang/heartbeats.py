"""The ranks' states from their heartbeats: those of `watch`, and those that `record` keeps until a group exists."""

from rankwise.core.files import reason_of
from rankwise.core.stacks import without_rankwise
from rankwise.failures.hang.state import RankState
from rankwise.inputs.sources import Source
from rankwise.records import step_log
from rankwise.records.run_folder import STARTUP
from rankwise.records.step_reader import Status, header_in, status_in

_SAME_RUN_NS = 5 * 10**9  # hosts' clocks may differ by this much


def from_heartbeats(sources: list[Source]) -> tuple[list[RankState], list[str]]:
    """Each rank's latest, and warnings."""
    states, warnings = [], []
    for source in sources:
        if step_log.NAME.fullmatch(source.path.name):
            try:
                states.append(_read(source))
            except (OSError, ValueError) as error:
                warnings.append(f"{source.name} cannot be used: {reason_of(error)}.")
    return _newest(states), warnings


def of_latest_run(states: list[RankState]) -> list[RankState]:
    """A folder may also hold the files of an earlier run or attempt, which was over before the latest began."""
    states = _newest(states)
    last = max(states, key=lambda state: state.started_ns)
    of_size = [state for state in states if state.world_size == last.world_size]
    begun_ns = min(state.started_ns for state in of_size if (state.seen_ns or 0) >= last.started_ns)
    return [state for state in of_size if (state.seen_ns or 0) >= begun_ns - _SAME_RUN_NS]


def _newest(states: list[RankState]) -> list[RankState]:
    by_rank = {state.rank: state for state in sorted(states, key=lambda state: state.started_ns)}
    return [by_rank[rank] for rank in sorted(by_rank)]


def _read(source: Source) -> RankState:
    with source.open() as file:
        start = file.read(step_log.RECORDS_AT)
    if (header := header_in(start, source.name)) is None:
        raise ValueError("its header is damaged")
    status = status_in(start[step_log.STATUS_AT :]) or Status()
    return RankState(
        header.rank,
        calls=[],
        issued={},
        labels={},
        world_size=header.world_size,
        host=header.host,
        started_ns=header.started_ns,
        seen_ns=max(status.time_ns, header.started_ns),
        idle_ns=int(status.idle_s * 1e9),
        exited=status.ended,
        error=status.error,
        stack=without_rankwise(status.stack),
        sees_collectives=False,
        is_starting=STARTUP in source.path.parts[-3:-2],
    )
