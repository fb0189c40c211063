"""Joins the ranks' summaries into the job's findings and verdict."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from rankwise.allocations.detectors import CATEGORY_NAMES, WHO, main_parts
from rankwise.allocations.files import Run
from rankwise.allocations.fixes import Predictions, Question, job_fixes, largest_batch
from rankwise.allocations.leaks import LEAST_STEPS
from rankwise.allocations.replay import Plan
from rankwise.allocations.results import SCHEMA, Comparison, FindingKind, MemoryData, MemoryFinding, RankMemory
from rankwise.allocations.summary import DeviceSummary
from rankwise.core.confidence import Confidence
from rankwise.core.errors import RankwiseError
from rankwise.core.stacks import short_frame
from rankwise.core.text import capitalised, count, listing, numbered, percent, size
from rankwise.records.memory_notes import Category

_LEAST_EXCESS, _LEAST_EXCESS_BYTES = 0.15, 1e6  # over the median rank's peak
_MOSTLY_UNKNOWN = 0.25  # of the peak
_MOST_NAMED_MODULES = 12
_PHASES = {
    "forward": " in the forward pass",
    "backward": " in the backward pass",
    "optimizer": " in the optimiser's step",
}
_UNEVEN_STAGES = (
    "Move layers from this stage to a lighter one, or checkpoint more of its layers. Under 1F1B the first stage holds "
    "the most micro-batches, and the last holds the logits."
)
_UNEVEN_WORK = (
    "Balance the batches by their tokens, or the experts by their load. The fullest rank limits the batch of all."
)
_UNEVEN_STATE = (
    "Find what only these ranks hold, such as an average of the weights or gathered results. Spread it over the "
    "ranks, or move it to the host."
)
_MORE_STEPS = {
    "snapshot": f"Record {LEAST_STEPS} or more with their stacks, and with a max_entries that holds them.",
    "trace": f"Record {LEAST_STEPS} or more.",
    "steps": "Let the job run for a minute.",
}
_UNMET = {
    "batch_scale": "No activations show, so another micro-batch cannot be replayed. Record a step with its stacks.",
    "optimizer_shards": "No optimiser state shows, so sharding cannot be replayed. Use rankwise record --memory.",
    "fused_loss": "No linear layer that feeds a cross-entropy shows, so linear_cross_entropy cannot be replayed.",
}


def chosen(run: Run) -> list[DeviceSummary]:
    """For each rank, the summary that stands for it."""
    summaries = []
    for _, own in sorted(run.by_rank.items()):
        summary = max(own, key=lambda summary: summary.importance)
        peaks: dict[str, int] = {}
        for row in (other.row for other in own if other.row.source == summary.row.source):
            peaks[row.device] = max(peaks.get(row.device, 0), row.peak_bytes)
        summaries.append(summary._replace(row=replace(summary.row, device_peaks_bytes=peaks)))
    return summaries


def fullest(rows: Iterable[RankMemory]) -> RankMemory:
    return max(rows, key=lambda row: (row.source != "steps", row.peak_bytes))


def diagnose(run: Run, question: Question, comparison: Comparison | None = None) -> MemoryData:
    summaries = chosen(run)
    rows = tuple(summary.row for summary in summaries)
    findings = _joined(run)
    findings += _uneven(summaries, findings)
    predictions = [summary.predictions for summary in summaries if summary.predictions]
    _check_plan(question.plan, predictions)
    could_show_leak = all(any(summary.could_show_leak for summary in own) for own in run.by_rank.values())
    verdict = findings[0].summary if findings else _no_finding(summaries, run, could_show_leak)
    if findings and findings[0].confidence is Confidence.LOW:
        verdict = (
            f"{_peak_sentence(fullest(rows), len(rows))} It may be fragmented, but the file shows too little to tell."
        )
    if run.unread:
        verdict += f" That leaves out {listing(run.unread, 3)}, which could not be read."
    is_sure = any(finding.confidence is not Confidence.LOW for finding in findings)
    return MemoryData(
        schema=SCHEMA,
        verdict=f"{comparison.summary} {verdict}"
        if comparison and findings
        else comparison.summary
        if comparison
        else verdict,
        conclusive=is_sure or (could_show_leak and not run.unread),
        peak_bytes=fullest(rows).peak_bytes,
        ranks=rows,
        findings=tuple(findings),
        fixes=job_fixes(predictions, question) if predictions else (),
        largest_micro_batch=largest_batch(predictions, question),
        comparison=comparison,
        warnings=tuple(_warnings(run, summaries)),
    )


def _joined(run: Run) -> list[MemoryFinding]:
    """Ranks with the same trouble at the same line share a finding."""
    alike: dict[tuple[object, ...], list[tuple[int, MemoryFinding]]] = defaultdict(list)
    for rank, summaries in sorted(run.by_rank.items()):
        traced = {
            (finding.kind, _on_host(finding))
            for each in summaries
            if each.row.source != "steps"
            for finding in each.findings
        }
        for summary in summaries:
            for finding in summary.findings:
                if summary.row.source != "steps" or (finding.kind, _on_host(finding)) not in traced:
                    alike[finding.kind, finding.cause, short_frame(finding.line or ""), _on_host(finding)].append(
                        (rank, finding)
                    )
    findings = []
    for members in alike.values():
        worst = max((finding for _, finding in members), key=_gravity)
        ranks = tuple(sorted({rank for rank, _ in members}))
        who = numbered("rank", ranks)
        if len(ranks) == 1 and len({summary.row.device for summary in run.by_rank[ranks[0]]} - {"host", "device"}) > 1:
            who += f" ({worst.device})"
        findings.append(replace(worst, ranks=ranks, summary=capitalised(worst.summary.replace(WHO, who))))
    kinds = list(FindingKind)
    return sorted(findings, key=lambda finding: (kinds.index(finding.kind), -_gravity(finding)))


def _on_host(finding: MemoryFinding) -> bool:
    return finding.device in ("cpu", "host")


def _gravity(finding: MemoryFinding) -> int:
    return finding.bytes_per_step or finding.size_bytes


def _uneven(summaries: list[DeviceSummary], findings: list[MemoryFinding]) -> list[MemoryFinding]:
    """A rank that leaks is fuller for that reason, and one that failed is compared only with others that did."""
    leaking = {rank for finding in findings if finding.kind is FindingKind.LEAK for rank in finding.ranks}
    top = max(summaries, key=lambda summary: summary.importance)
    rows = [
        summary.row for summary in summaries if summary.row.source == top.row.source and summary.row.rank not in leaking
    ]
    if len(rows) < 2:
        return []
    rows.sort(key=lambda row: (row.peak_bytes, -row.rank))
    usual, worst = rows[(len(rows) - 1) // 2], rows[-1]
    least = max(_LEAST_EXCESS * usual.peak_bytes, _LEAST_EXCESS_BYTES)
    if not (ranks := sorted(row.rank for row in rows if row.peak_bytes - usual.peak_bytes >= least)):
        return []
    excess = worst.peak_bytes - usual.peak_bytes
    more = {category: held - usual.by_category.get(category, 0) for category, held in worst.by_category.items()}
    category = max(more, key=more.__getitem__)
    usual_lines = {short_frame(share.name): share.size_bytes for share in usual.by_line}
    more_by_line = {
        share.name: share.size_bytes - usual_lines.get(short_frame(share.name), 0) for share in worst.by_line
    }
    line = max(more_by_line, key=more_by_line.__getitem__, default=None)
    line = line if line and more_by_line[line] >= excess / 4 else None
    is_pipeline = any(summary.is_pipeline for summary in summaries)
    is_work = category in (Category.ACTIVATIONS, Category.TEMPORARIES)
    evidence = (
        [] if category is Category.UNATTRIBUTED else [f"It has {size(more[category])} more {CATEGORY_NAMES[category]}."]
    )
    evidence += [f"It has {size(more_by_line[line])} more from {short_frame(line)}."] if line else []
    return [
        MemoryFinding(
            kind=FindingKind.UNEVEN_MEMORY,
            ranks=tuple(ranks),
            summary=(
                f"Memory is uneven between {'stages' if is_pipeline else 'ranks'}: it is high on "
                f"{numbered('rank', ranks)}. Rank {worst.rank} peaks at {size(worst.peak_bytes)}, which is "
                f"{size(excess)} more than rank {usual.rank}."
            ),
            advice=_UNEVEN_STAGES if is_pipeline else _UNEVEN_WORK if is_work else _UNEVEN_STATE,
            confidence=Confidence.HIGH if worst.steps and worst.source != "steps" else Confidence.MEDIUM,
            size_bytes=excess,
            device=worst.device,
            line=line,
            evidence=tuple(evidence),
        )
    ]


def when(row: RankMemory) -> str:
    """` in the backward pass of step 7`."""
    phase = _PHASES.get(row.peak_phase or "", "")
    return phase + ("" if row.peak_step is None else f" {'of' if phase else 'in'} step {row.peak_step:,}")


def _peak_sentence(row: RankMemory, rank_count: int) -> str:
    where = f" on rank {row.rank}" if rank_count > 1 else ""
    if row.source == "steps":
        return f"The {row.device}'s memory reaches {size(row.peak_bytes)} between steps{where}."
    of = f" of {size(row.capacity_bytes)}" if row.capacity_bytes and not row.lower_bound else ""
    parts = main_parts(row.by_category) if row.unattributed_bytes < 0.99 * row.peak_bytes else ""
    opening = (
        "Memory peaks at" if row.peak_time_us is not None else "The snapshot has no history, and at its dump holds"
    )
    opening = "What was allocated during the recording peaks at" if row.lower_bound else opening
    return f"{opening} {size(row.peak_bytes)}{of}{where}{when(row)}{f': {parts}' if parts else ''}."


def _no_finding(summaries: list[DeviceSummary], run: Run, could_show_leak: bool) -> str:
    peak = _peak_sentence(fullest(summary.row for summary in summaries), len(summaries))
    if not could_show_leak:
        return f"{peak} Too few steps show to look for a leak. {_MORE_STEPS[summaries[0].row.source]}"
    steps = min(max(summary.row.steps for summary in own) for own in run.by_rank.values())
    return f"{peak} No leak shows in {count(steps, 'step')}."


def _check_plan(plan: Plan, predictions: list[Predictions]) -> None:
    """A change that has nothing to act on would seem to save nothing."""
    unmet = set.intersection(*(rank.unmet for rank in predictions)) if predictions else {*_UNMET, *plan.checkpoint}
    if unknown := [name for name in plan.checkpoint if name in unmet]:
        modules = list(dict.fromkeys(name for rank in predictions for name in rank.modules))
        known = (
            f"Those that keep activations are {listing(modules, _MOST_NAMED_MODULES)}."
            if modules
            else "No module keeps activations here."
        )
        raise RankwiseError(f"No module is called {listing(unknown)}. {known}")
    for name, problem in _UNMET.items():
        if name in unmet and getattr(plan, name) != getattr(Plan(), name):
            raise RankwiseError(problem)


def _warnings(run: Run, summaries: list[DeviceSummary]) -> Iterable[str]:
    yield from run.warnings
    row = fullest(summary.row for summary in summaries)
    if not all(summary.predictions.is_whole for summary in summaries if summary.predictions):
        yield (
            "The job failed before it finished a step, so the step's real peak is higher than any here. The savings "
            "are those at the point of failure, and a fix may need another to fit."
        )
    missing = [rank for rank in range(max(run.world_size, max(run.by_rank) + 1)) if rank not in run.by_rank]
    if missing and (len(run.by_rank) > 1 or run.world_size):
        yield f"There is no record of {numbered('rank', missing)}, which may be fuller."
    if row.source != "steps" and row.unattributed_bytes > _MOSTLY_UNKNOWN * row.peak_bytes:
        yield (
            f"{percent(row.unattributed_bytes / row.peak_bytes)} of the peak cannot be attributed, since it has no "
            "stack or is older than the history. rankwise record --memory says what such tensors are for."
        )
    yield from dict.fromkeys(warning for summary in summaries for warning in summary.warnings)
