"""All that is kept of one device's history. It is made in a worker, and is small."""

from typing import NamedTuple

from rankwise.allocations import detectors, peak
from rankwise.allocations.categories import categorise
from rankwise.allocations.fixes import Predictions, Question, predict
from rankwise.allocations.history import History, last_highest
from rankwise.allocations.leaks import LEAST_STEPS, find_leak
from rankwise.allocations.replay import Replay
from rankwise.allocations.results import Cause, FindingKind, MemoryFinding, RankMemory
from rankwise.records.memory_notes import Category


class DeviceSummary(NamedTuple):
    row: RankMemory  # its rank is filled in later
    findings: tuple[MemoryFinding, ...] = ()
    predictions: Predictions | None = None
    chart: peak.Chart | None = None
    could_show_leak: bool = False
    is_pipeline: bool = False
    warnings: tuple[str, ...] = ()

    def has(self, kind: FindingKind) -> bool:
        return any(finding.kind is kind for finding in self.findings)

    @property
    def importance(self) -> tuple[bool, bool, int]:
        """Which of a rank's summaries stands for it. Step records have only readings between steps."""
        return self.has(FindingKind.OUT_OF_MEMORY), self.row.source != "steps", self.row.peak_bytes


def summarise(history: History, source: str, file: str, question: Question, world_size: int) -> DeviceSummary:
    category, live = categorise(history), history.live_bytes()
    position = last_highest(live)
    peak_bytes, holders = int(live[position]), peak.holders_at(history, category, position)
    room, leak = detectors.room_of(history, question.capacity_bytes), find_leak(history, peak_bytes)

    findings = []
    if history.failure:
        at_failure = peak.holders_at(history, category, history.failure.position)
        findings.append(detectors.out_of_memory(history, live, at_failure, room, leak))
    if leak:
        findings.append(detectors.leak_finding(history, leak, peak_bytes, room))
    if fragmented := detectors.fragmentation(history, live):
        findings.append(fragmented)
    elif findings and findings[0].cause is Cause.FRAGMENTATION:
        findings.append(detectors.fragmentation_at(findings[0]))

    # Where something else made it fail, the micro-batch is not what decides whether it fits.
    is_size_decisive = not findings or findings[0].cause in (None, Cause.LIVE_TENSORS, Cause.OVERSIZED_REQUEST)
    usable_bytes = room.usable_bytes if is_size_decisive else None
    sizes, site = peak.by_category(holders), peak.site_at(history, position)
    step = peak.step_at(history, position)
    is_older = history.live_at(position) & (history.blocks.born == 0)
    row = RankMemory(
        rank=0,
        device=history.device,
        source=source,
        file=file,
        peak_bytes=peak_bytes,
        reserved_bytes=None if history.reserved is None else int(history.reserved.max()),
        capacity_bytes=room.capacity_bytes,
        steps=history.step_count,
        peak_step=step if step == peak.step_at(history, int(live.argmax())) else None,
        peak_phase=peak.phase_name(site),
        peak_time_us=round(float(history.time_us[position] - history.time_us[0]), 3) if history.length > 1 else None,
        peak_line=site.line or None,
        before_history_bytes=int(history.blocks.size[is_older].sum()) + max(history.unseen_at(0), 0),
        lower_bound=not history.has_baseline,
        unattributed_bytes=sizes[Category.UNATTRIBUTED],
        by_category=sizes,
        by_module=peak.by_module(holders),
        by_line=peak.by_line(holders),
    )
    return DeviceSummary(
        row=row,
        findings=tuple(findings),
        predictions=predict(history, Replay(history, category), question, world_size, usable_bytes),
        chart=peak.chart(history, category, live, holders),
        could_show_leak=history.step_count >= LEAST_STEPS,
        is_pipeline=any(site.in_pipeline for site in history.sites),
        warnings=tuple(history.warnings),
    )
