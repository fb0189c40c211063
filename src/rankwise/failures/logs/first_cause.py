"""Chooses, among the matched lines of one job's logs, the one that explains the rest."""

from collections import defaultdict
from dataclasses import replace

from rankwise.core.confidence import Confidence
from rankwise.failures.logs.across_ranks import Inference, infer
from rankwise.failures.logs.circumstances import in_its_circumstances
from rankwise.failures.logs.consequences import ONE_FAILURE_LINES, with_consequences_marked
from rankwise.failures.logs.jobs import ONE_FAILURE_S
from rankwise.failures.logs.matches import Log, MatchedLine
from rankwise.failures.logs.results import SCHEMA, Echo, LogFailure
from rankwise.failures.logs.rules import Retry, Rule, RuleRole
from rankwise.failures.logs.scan import Hit, last_lines

_MOST_CONTEXT, _MOST_OTHERS = 6, 10
_NO_MATCH = {0: "There is no line to explain: the input is empty.", 1: "No rule matches the only line."}
_NO_CAUSE = {
    RuleRole.SYMPTOM: "These logs show only what followed from a failure elsewhere",
    RuleRole.SUMMARY: "These logs say that the run failed, but not why",
}
_ROLES = list(RuleRole)


def first_cause(logs: list[Log], rules: list[Rule]) -> LogFailure:
    lines = with_consequences_marked(logs)
    inference = infer(logs, lines)
    if not lines:
        answer = _without_a_match(logs)
    elif inference and all(_gives_way(line, inference) for line in lines if line.match.role is RuleRole.CAUSE):
        answer = _from_inference(inference, lines)
    else:
        answer = _from_one_line(logs, lines, rules)
    return replace(answer, lines=sum(log.scan.lines for log in logs), files=tuple(log.name for log in logs))


def _without_a_match(logs: list[Log]) -> LogFailure:
    count = sum(log.scan.lines for log in logs)
    return LogFailure(
        schema=SCHEMA,
        verdict=_NO_MATCH.get(count, f"No rule matches any of the {count:,} lines."),
        cause=None,
        confidence=Confidence.LOW,
        retry=Retry.UNKNOWN,
        advice="If the run did fail, the cause may be in another rank's log or in dmesg. --rules adds your own.",
        context=tuple(
            parts.logged.decode(errors="replace") for parts in last_lines(logs[-1].scan.ending, _MOST_CONTEXT)
        ),
    )


def _gives_way(cause: MatchedLine, inference: Inference) -> bool:
    """A stuck job runs out of time. And a rank that went on to wait for others had got over its exception."""
    if cause.rule.name == "time_limit":
        return True
    has_waited = cause.match.rank is not None and cause.match.rank not in inference.culprits
    return cause.rule.last and has_waited and bool(inference.culprits)


def _from_inference(inference: Inference, lines: list[MatchedLine]) -> LogFailure:
    rule, evidence, culprits = inference.rule, inference.evidence, tuple(inference.culprits)
    return LogFailure(
        schema=SCHEMA,
        verdict=inference.verdict,
        cause=replace(evidence.match, rule=rule.name, role=RuleRole.CAUSE, rank=next(iter(culprits), None)),
        confidence=inference.confidence,
        retry=rule.outlook,
        advice=rule.advice,
        ranks=culprits,
        context=_context(evidence.hit),
        others=_echoes(lines),
        culprits=culprits,
    )


def _from_one_line(logs: list[Log], lines: list[MatchedLine], rules: list[Rule]) -> LogFailure:
    role = min((line.match.role for line in lines), key=_ROLES.index)
    rivals = [line for line in lines if line.match.role is role]
    chosen = _choose(rivals)
    match, rule = chosen.match, in_its_circumstances(chosen, logs, lines, rules)
    if role is RuleRole.CAUSE:
        who = f"rank {match.rank}" if match.rank is not None else f"local rank {match.local_rank}"
        opening = "The first cause" if match.rank is None and match.local_rank is None else f"The first cause on {who}"
        confidence = _confidence(chosen, rivals, is_plain=rule is chosen.rule)
    else:
        opening, confidence = _NO_CAUSE[role], Confidence.LOW
    if role is RuleRole.CAUSE and rule.last and _may_have_been_survived(chosen, logs, lines):
        opening, confidence = (
            opening.replace("first cause", "only error, which the job may have survived,"),
            Confidence.LOW,
        )
    return LogFailure(
        schema=SCHEMA,
        verdict=f"{opening.rstrip(',')}: {match.line[:400]}",
        cause=match,
        confidence=confidence,
        retry=rule.outlook,
        advice=rule.advice,
        ranks=_ranks([line for line in lines if line.hit.rule == chosen.hit.rule]),
        context=_context(chosen.hit),
        others=_echoes([line for line in lines if line.hit.rule != chosen.hit.rule]),
        culprits=(match.rank,) if role is RuleRole.CAUSE and match.rank is not None else (),
    )


def _confidence(chosen: MatchedLine, rivals: list[MatchedLine], is_plain: bool) -> Confidence:
    others = [line for line in rivals if line.match.category != chosen.match.category]
    is_contested = any(line.match.rank is not None or not line.rule.last for line in others)
    return Confidence.MEDIUM if is_contested or chosen.rule.last or not is_plain else Confidence.HIGH


def _may_have_been_survived(chosen: MatchedLine, logs: list[Log], lines: list[MatchedLine]) -> bool:
    """Whether its log goes on for long after it, and then shows only symptoms, or no failure."""
    file, at = chosen.match.file, chosen.hit.line_number
    following = next((line for line in lines if line.match.file == file and line.hit.line_number > at), None)
    if following is None:
        return next(log.scan.lines for log in logs if log.name == file) - at > ONE_FAILURE_LINES
    return following.match.role is RuleRole.SYMPTOM and following.hit.line_number - at > ONE_FAILURE_LINES


def _ranks(lines: list[MatchedLine]) -> tuple[int, ...]:
    return tuple(sorted({line.match.rank for line in lines if line.match.rank is not None}))


def _echoes(lines: list[MatchedLine]) -> tuple[Echo, ...]:
    by_rule: dict[tuple[int, int], list[MatchedLine]] = defaultdict(list)
    for line in lines:
        by_rule[_ROLES.index(line.match.role), line.hit.rule].append(line)
    return tuple(Echo(by_rule[key][0].match, _ranks(by_rule[key])) for key in sorted(by_rule)[:_MOST_OTHERS])


def _choose(rivals: list[MatchedLine]) -> MatchedLine:
    """The earliest rule decides, unless another rank had failed before the line that it matched."""
    if any(line.match.rank is not None for line in rivals):  # programs print these as they start, and go on
        rivals = [
            line
            for line in rivals
            if line.match.rank is not None or not (line.match.category == "environment" or line.rule.last)
        ]
    rivals = _not_survived(rivals)
    index = min(line.hit.rule for line in rivals)
    own = [line for line in rivals if line.hit.rule == index]
    own = [line for line in own if not line.rule.last] or _fatal(own)
    best = own[0]
    ranked = [line for line in _fatal(rivals) if line.match.rank is not None] if best.match.rank is not None else []
    for line in [*own, *(other for other in ranked if other.match.rank != best.match.rank)]:
        if _precedes(line, best):
            best = line
    return best


def _not_survived(rivals: list[MatchedLine]) -> list[MatchedLine]:
    """Without the errors that lie so far before another that the job must have gone on in between."""
    own = [line for line in rivals if line.match.category != "communication"]  # those may come a long timeout later
    final_lines: dict[str, int] = {}
    for line in sorted(own, key=lambda line: -line.hit.line_number):
        if final_lines.get(line.match.file, 0) - line.hit.line_number <= ONE_FAILURE_LINES:
            final_lines[line.match.file] = line.hit.line_number
    latest_s = max((line.time_s or 0 for line in own), default=0)

    def survived(line: MatchedLine) -> bool:
        is_early = line.rule.last and line.hit.line_number < final_lines.get(line.match.file, 0)
        return is_early or latest_s - (line.time_s or latest_s) > ONE_FAILURE_S

    return [line for line in rivals if not survived(line)] or rivals


def _fatal(lines: list[MatchedLine]) -> list[MatchedLine]:
    """Each rule's last line for each process in each file."""
    by_process = {
        (line.match.file, line.match.rank, line.match.local_rank, line.hit.parts.writer.process, line.hit.rule): line
        for line in lines
    }
    return list(by_process.values())


def _precedes(one: MatchedLine, other: MatchedLine) -> bool:
    if one.match.file == other.match.file:
        return one.hit.line_number < other.hit.line_number
    return one.time_s is not None and other.time_s is not None and one.time_s < other.time_s


def _context(hit: Hit) -> tuple[str, ...]:
    own = [
        parts for parts in last_lines(hit.before) if parts.writer == hit.parts.writer and parts.message.strip(b"^~ ")
    ]
    return tuple(parts.message.decode(errors="replace") for parts in own[-_MOST_CONTEXT:])
