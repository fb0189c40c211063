"""Puts a job's findings and tables together, under one verdict."""

from rankwise.analysis.findings.confidence import why_not_comparable
from rankwise.analysis.findings.verdicts import find_all
from rankwise.analysis.results import SCHEMA, Analysis, Finding
from rankwise.analysis.study import Study
from rankwise.analysis.tables.critical_path import critical_path
from rankwise.analysis.tables.limits import limits, missing_ranks
from rankwise.analysis.tables.ranks import rank_results, step_kinds
from rankwise.analysis.tables.traffic import traffic
from rankwise.core.text import count, numbered


def diagnose(study: Study) -> Analysis:
    job = study.job
    findings, notes, combined_gain_us = find_all(study)
    obstacle = why_not_comparable(study)
    steps = sum(map(len, study.step_times_ns))
    warnings = [*limits(study), *notes]
    verdict = _verdict(study, findings, obstacle)
    return Analysis(
        schema=SCHEMA,
        world_size=job.world_size,
        steps=steps,
        step_us=round(study.step_ns) / 1000 if steps else None,
        step_kinds=step_kinds(study.first_summaries),
        verdict=verdict,
        conclusive=obstacle is None
        and (len(job.ranks) == job.world_size or any(not each.upper_bound for each in findings)),
        findings=tuple(findings),
        warnings=tuple([verdict, *warnings] if obstacle and job.world_size > 1 else warnings),
        missing_ranks=tuple(missing_ranks(study)),
        replay_error=round(study.replay.error, 6),
        profiler_overhead_us=study.trivial_operator_ns and round(study.trivial_operator_ns) / 1000,
        critical_path=critical_path(study),
        collectives=traffic(study),
        ranks=rank_results(study),
        unprofiled_step_us=study.unprofiled_step_us,
        combined_gain_us=combined_gain_us,
    )


def _verdict(study: Study, findings: list[Finding], obstacle: str | None) -> str:
    job = study.job
    if findings and not findings[0].upper_bound:
        return findings[0].summary
    if obstacle and job.world_size == 1:
        return findings[0].summary if findings else "Nothing stands out in this one process's trace."
    if obstacle:
        return f"Too little evidence to name a late rank: {obstacle}."
    if len(job.ranks) < job.world_size:
        others = numbered("rank", set(range(job.world_size)) - set(job.ranks))
        return f"No rank holds the job back among those compared. Nothing can be said of {others}."
    if len(job.steps.number) < 3:
        seen = count(len(job.steps.number), "step") if job.steps.marked else "a trace without steps"
        return f"No rank stands out in {seen}. Record 5 steps or more to rule one out."
    return "No rank holds the job back."
