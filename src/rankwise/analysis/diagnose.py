"""Puts a job's findings and tables together, under one verdict."""

from typing import NamedTuple

from rankwise.analysis.findings.confidence import why_not_cleared, why_not_comparable
from rankwise.analysis.findings.imbalance import has_small_remainder
from rankwise.analysis.findings.judge import Judgement, judge
from rankwise.analysis.plan.suggestions import with_best_changes
from rankwise.analysis.results import ALL_CLEAR, SCHEMA, AnalysisData
from rankwise.analysis.serving.answers import serving
from rankwise.analysis.study import Study
from rankwise.analysis.tables.critical_path import critical_path
from rankwise.analysis.tables.limits import limits, missing_ranks
from rankwise.analysis.tables.ranks import rank_results, step_count, step_kinds, step_us
from rankwise.analysis.tables.totals import top_kernels, top_operators
from rankwise.analysis.tables.traffic import traffic
from rankwise.core.text import count, numbered

_MOST_TOTALS = 10
_FEWEST_STEPS_TO_CLEAR = 3  # of one kind, before the verdict says that no rank holds the job back
# With one step, the first waits are start-up skew, and it takes this many collectives to see past that.
_FEWEST_COLLECTIVES_IN_ONE_STEP = 11


class _OnRanks(NamedTuple):
    """What can be said of the ranks where no finding blames any."""

    text: str
    is_all_clear: bool = False
    is_warning: bool = False


def diagnose(study: Study) -> AnalysisData:
    judgement = judge(study)
    warnings = [*limits(study), *judgement.notes]
    accounted_for = all(
        imbalance and has_small_remainder(imbalance, steps) for steps, imbalance in judgement.imbalances.items()
    )
    if any(not finding.upper_bound for finding in judgement.findings):
        verdict, conclusive = judgement.findings[0].summary, accounted_for
    else:
        on_ranks = _on_ranks(study, judgement)
        headline = judgement.headline.summary if judgement.headline else ""
        conclusive = on_ranks.is_all_clear and accounted_for
        if on_ranks.is_warning:
            verdict = f"{on_ranks.text} {headline}".strip()
            warnings.insert(0, on_ranks.text)
        else:
            verdict = f"{headline} {on_ranks.text}".strip()
    return AnalysisData(
        schema=SCHEMA,
        world_size=study.job.world_size,
        steps=step_count(study),
        step_us=step_us(study),
        step_kinds=step_kinds(study, judgement.imbalances),
        step_kind=study.main_steps.kind,
        verdict=verdict,
        conclusive=conclusive,
        imbalance=judgement.imbalances[study.main_steps],
        findings=tuple(with_best_changes(study, judgement.findings)),
        warnings=tuple(warnings),
        missing_ranks=tuple(missing_ranks(study)),
        replay_error=round(study.replay_error, 6),
        profiler_overhead_us=study.trivial_operator_ns and round(study.trivial_operator_ns) / 1000,
        critical_path=critical_path(study),
        collectives=traffic(study),
        ranks=rank_results(study),
        unprofiled_step_us=study.unprofiled_step_us,
        combined_gain_us=judgement.combined_gain_us,
        top_kernels=top_kernels(study, _MOST_TOTALS),
        top_operators=top_operators(study, _MOST_TOTALS),
        serving=serving(study),
    )


def _on_ranks(study: Study, judgement: Judgement) -> _OnRanks:
    job, obstacle = study.job, why_not_comparable(study)
    if obstacle and job.world_size == 1:
        if not judgement.findings:
            return _OnRanks("Nothing stands out in this one process's trace.")
        return _OnRanks("" if judgement.headline else judgement.findings[0].summary)
    matched = int(job.collectives.matched.sum())
    if not obstacle and len(job.steps.number) == 1 and matched < _FEWEST_COLLECTIVES_IN_ONE_STEP:
        obstacle = (
            f"{'one step' if job.steps.marked else 'a trace'} with {count(matched, 'collective')} cannot tell a late "
            "rank from start-up skew. Record 5 steps or more, calling profiler.step() after each"
        )
    if obstacle:
        return _OnRanks(f"Too little evidence to name a late rank: {obstacle}.", is_warning=True)
    if doubt := judgement.doubts[0] if judgement.doubts else why_not_cleared(study):
        return _OnRanks(f"Too little evidence to rule out a late rank: {doubt}.", is_warning=True)
    if len(job.ranks) < job.world_size:
        others = numbered("rank", set(range(job.world_size)) - set(job.ranks))
        return _OnRanks(f"No rank holds the job back among those compared. Nothing can be said of {others}.")
    if max(int(steps.all.sum()) for steps in study.step_sets) < _FEWEST_STEPS_TO_CLEAR:
        seen = count(len(job.steps.number), "step") if job.steps.marked else "a trace without steps"
        return _OnRanks(f"No rank stands out in {seen}. Record 5 steps or more to rule one out.")
    return _OnRanks(ALL_CLEAR, is_all_clear=True)
