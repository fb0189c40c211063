"""Finds the lines that would be causes on their own, and in this log only follow from an earlier failure."""

import re

from rankwise.failures.logs.matches import Log, MatchedLine
from rankwise.failures.logs.prefixes import Writer
from rankwise.failures.logs.rules import RuleRole

ONE_FAILURE_LINES = 150  # from one rank's exception to the next's, with a long traceback between
_ENDINGS = ("launcher", "rank_failed", "engine_gone")
_SHELL_KILL = re.compile(r"^Killed$|: line \d+: +\d+ Killed")
_TEARDOWN = re.compile(rb"srun: (?:Terminating|Job step aborted)|CANCELLED AT|Unable to shutdown process")


def with_consequences_marked(logs: list[Log]) -> list[MatchedLine]:
    """All the lines, with the consequences in the role of symptoms."""
    lines = [line for log in logs for line in _marked(log.lines)]
    if not any(line.match.role is RuleRole.CAUSE and line.hit.parts.is_from_engine for line in lines):
        return lines
    # Whatever a front end or a client raises, an engine's or a worker's error explains more.
    return [
        line.in_role(RuleRole.SYMPTOM) if _is_any_error(line) and not line.hit.parts.is_from_engine else line
        for line in lines
    ]


def _marked(lines: list[MatchedLine]) -> list[MatchedLine]:
    lost_peer_at: dict[Writer, int] = {}
    marked, is_ending = [], False
    for line in lines:
        writer, at = line.hit.parts.writer, line.hit.line_number
        if line.match.role is RuleRole.SYMPTOM and line.match.category == "communication":
            lost_peer_at[writer] = at
        # A process that goes on after a failed transfer works on garbage, or fails as it cleans up.
        went_on = writer != Writer() and at - lost_peer_at.get(writer, -ONE_FAILURE_LINES) < ONE_FAILURE_LINES
        is_consequence = (
            (_is_any_error(line) and went_on)
            or (line.rule.name == "cancelled" and bool(lost_peer_at))
            or (line.rule.name == "killed" and _is_cleaning_up(line, is_ending))
        )
        is_ending |= line.rule.name in _ENDINGS
        marked.append(line.in_role(RuleRole.SUMMARY) if is_consequence else line)
    return marked


def _is_cleaning_up(kill: MatchedLine, is_ending: bool) -> bool:
    """Slurm, a server or a job's script kills what is left of a job that has failed."""
    if kill.match.line.startswith("srun"):
        return bool(_TEARDOWN.search(kill.hit.before))
    return is_ending and bool(_SHELL_KILL.search(kill.match.line))


def _is_any_error(line: MatchedLine) -> bool:
    """As against one that a rule knows to be fatal."""
    return line.match.role is RuleRole.CAUSE and line.rule.last
