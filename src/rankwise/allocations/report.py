"""A job's memory for the terminal."""

import re
from collections.abc import Iterator, Sequence

from rankwise.allocations.detectors import CATEGORY_NAMES
from rankwise.allocations.job import fullest, when
from rankwise.allocations.results import Change, Comparison, MemoryData, RankMemory, Share
from rankwise.core.stacks import short_frame
from rankwise.core.terminal import Block, Text, TextTable, warning_blocks
from rankwise.core.text import count, percent, size
from rankwise.records.memory_notes import Category

_MOST_FINDINGS, _MOST_SHARES, _MOST_RANKS, _MOST_WARNINGS = 4, 5, 8, 3
_LEAST_SHARE = 0.005  # of the peak, for a row to be shown by default


def render(result: MemoryData, verbose: bool) -> Iterator[Block]:
    yield Text(result.verdict, bold=True)
    yield from _findings(result, verbose)
    if result.comparison:
        yield from _comparison(result.comparison, verbose)
    else:
        yield from _peak(fullest(result.ranks), verbose)
        yield from _ranks(result.ranks, verbose)
    yield from _fixes(result, verbose)
    yield from warning_blocks(result.warnings, None if verbose else _MOST_WARNINGS)


def _findings(result: MemoryData, verbose: bool) -> Iterator[Block]:
    shown = result.findings if verbose else result.findings[:_MOST_FINDINGS]
    for number, finding in enumerate(shown, 1):
        if finding.summary not in result.verdict:
            yield from (Text(), Text(finding.summary, f"{number}. "))
        for index, evidence in enumerate(finding.evidence):
            yield Text(evidence, " " * 15 if index else "   Evidence:   ")
        if number == 1 or finding.advice != shown[number - 2].advice:
            yield Text(finding.advice, "   Do:         ")
        yield Text(f"{finding.confidence}.", "   Confidence: ")
    if hidden := len(result.findings) - len(shown):
        yield Text(f"{count(hidden, 'more finding')} with --verbose.")


def _peak(row: RankMemory, verbose: bool) -> Iterator[Block]:
    if row.source == "steps" or not row.peak_bytes:
        return

    def cells(size_bytes: int) -> tuple[str, str]:
        return size(size_bytes), percent(size_bytes / row.peak_bytes)

    def rows(shares: Sequence[Share]) -> list[tuple[str, ...]]:
        if not verbose:
            shares = [share for share in shares[:_MOST_SHARES] if share.size_bytes >= _LEAST_SHARE * row.peak_bytes]
        return [(share.name, *cells(share.size_bytes), CATEGORY_NAMES[share.category]) for share in shares]

    at = f", at {short_frame(row.peak_line)}" if row.peak_line else ""
    sizes = sorted(row.by_category.items(), key=lambda item: (item[0] is Category.UNATTRIBUTED, -item[1]))
    yield TextTable(
        f"The peak of {size(row.peak_bytes)}, on rank {row.rank} ({row.device}){when(row)}{at}",
        ("<What", "Size", "Share"),
        [(CATEGORY_NAMES[name], *cells(held)) for name, held in sizes if held or name is Category.UNATTRIBUTED],
    )
    if modules := rows(row.by_module if verbose else _innermost(row.by_module)):
        yield TextTable(
            "By module",
            ("<Module", "Size", "Share", "<Mostly"),
            [(_short_path(name, verbose), *rest) for name, *rest in modules],
        )
    if lines := rows(row.by_line):
        is_rough = any(re.search(r"\d\+ in |:~\d", name) for name, *_ in lines)
        yield TextTable(
            "By line" + (" (+ is that line or later, and ~ is near it)" if is_rough else ""),
            ("<Line", "Size", "Share", "<Mostly"),
            [(name if verbose else short_frame(name), *rest) for name, *rest in lines],
        )


def _innermost(shares: Sequence[Share]) -> list[Share]:
    """Without the wrappers, which hold next to nothing beyond one module inside them."""
    return [
        share
        for share in shares
        if not any(
            inner.name.startswith(f"{share.name}/") and inner.size_bytes > 0.9 * share.size_bytes for inner in shares
        )
    ]


def _short_path(path: str, verbose: bool) -> str:
    return path if verbose or len(path) <= 60 else ".../" + "/".join(path.split("/")[-2:])


def _ranks(rows: Sequence[RankMemory], verbose: bool) -> Iterator[Block]:
    for row in rows[: None if verbose else _MOST_RANKS]:
        if len(row.device_peaks_bytes) > 1:
            peaks = ", ".join(f"{size(peak)} on {device}" for device, peak in row.device_peaks_bytes.items())
            yield from (Text(), Text(f"Rank {row.rank} uses several devices, and peaks at {peaks}."))
    if len(rows) < 2:
        return
    title = "Ranks"
    if not verbose and len(rows) > _MOST_RANKS:
        title = f"The fullest ranks and the emptiest, of {len(rows):,} (--verbose has all)"
        by_peak = sorted(rows, key=lambda row: -row.peak_bytes)
        rows = [*by_peak[: _MOST_RANKS - 1], by_peak[-1]]
    short_names = {
        Category.OPTIMIZER_STATE: "Optimiser",
        Category.COMMUNICATION: "Buffers",
        Category.UNATTRIBUTED: "Unknown",
    }
    yield TextTable(
        title,
        ("Rank", "Peak", "Reserved", *(short_names.get(name, name.capitalize()) for name in Category)),
        [
            (
                str(row.rank),
                *(
                    size(held) if held else "-"
                    for held in (row.peak_bytes, row.reserved_bytes, *map(row.by_category.get, Category))
                ),
            )
            for row in rows
        ],
    )


def _fixes(result: MemoryData, verbose: bool) -> Iterator[Block]:
    if result.fixes:
        rows = [
            (
                fix.summary,
                size(fix.predicted_peak_bytes),
                f"{'at most ' if fix.upper_bound else ''}{size(fix.saved_bytes)}"
                if fix.saved_bytes >= 0
                else f"{size(-fix.saved_bytes)} more",
                fix.peak_phase or "",
            )
            for fix in result.fixes
        ]
        before = result.fixes[0].predicted_peak_bytes + result.fixes[0].saved_bytes
        has_failed = any(finding.requested_bytes for finding in result.findings) and before > result.peak_bytes
        title = "What a fix would save" + (", counting the request that failed" if has_failed else "")
        yield TextTable(title, ("<Fix", "New peak", "Saves", "<Peak then in"), rows)
        for fix in result.fixes if verbose else result.fixes[:1]:
            if fix.advice:
                yield Text(f"{fix.summary}. {fix.advice}", "  ")
    if result.largest_micro_batch:
        yield from (Text(), Text(result.largest_micro_batch.summary))


def _comparison(comparison: Comparison, verbose: bool) -> Iterator[Block]:
    def row(name: str, change: Change) -> tuple[str, ...]:
        growth = change.after_bytes - change.before_bytes
        return (
            name,
            size(change.before_bytes),
            size(change.after_bytes),
            f"{'-' if growth < 0 else '+'}{size(abs(growth))}",
        )

    tables = {
        "What": [row(CATEGORY_NAMES[Category(change.name)], change) for change in comparison.by_category],
        "Module": [row(_short_path(change.name, verbose), change) for change in comparison.by_module],
        "Line": [row(change.name, change) for change in comparison.by_line],
        "Rank": [row(change.name, change) for change in comparison.by_rank if len(comparison.by_rank) > 1],
    }
    for heading, rows in tables.items():
        if rows:
            title = "The peak, by category" if heading == "What" else f"By {heading.lower()}"
            yield TextTable(
                title, (f"<{heading}", "Before", "After", "Change"), rows[: None if verbose else _MOST_RANKS]
            )
