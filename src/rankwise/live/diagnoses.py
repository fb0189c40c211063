"""What a profile found, in the few facts that alerts need, and whether the step records bear it out."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from rankwise.analysis.results import Cause, Confidence, Finding, FindingKind
from rankwise.core.arrays import median_along
from rankwise.live.detection import Usual
from rankwise.live.steps import END_LAG
from rankwise.records.run_folder import PROFILES
from rankwise.records.step_log import Phase

# A finding explains a slowdown if its gain has risen by this share of it.
_EXPLAINS = 0.4
# What a job has had from the start raises an alert from this share of the step. Cores and loaders differ by less.
_LEAST_SHARE, _LEAST_SHARE_IF_COMMON = 0.05, 0.1
_BORNE_OUT = 0.5  # the share of a gain that the unprofiled steps must show
_MOST_BYTES = 64 << 20


@dataclass(frozen=True)
class Diagnosis:
    verdict: str
    conclusive: bool = False
    step_us: float = 0.0
    findings: tuple[Finding, ...] = ()
    is_pipeline: bool = False
    # Microseconds a step on the average rank: by kind of work, and in the largest kernels or operators.
    kinds_us: dict[str, float] | None = None
    work_us: dict[str, float] | None = None


def diagnosis_path(folder: Path, name: str) -> Path:
    return folder / PROFILES / f"{name}.json"


def read_diagnosis(folder: Path, name: str) -> Diagnosis | None:
    try:
        with diagnosis_path(folder, name).open("rb") as file:
            return msgspec.json.decode(file.read(_MOST_BYTES), type=Diagnosis)
    except (OSError, ValueError, RecursionError):
        return None


def explaining(diagnosis: Diagnosis, earlier: Diagnosis | None, increase_s: float) -> Finding | None:
    """The fault of some ranks that is new since the earlier profile, and large enough to be the slowdown."""
    known_us = {identity(finding): finding.gain_us for finding in earlier.findings} if earlier else {}
    for finding in diagnosis.findings:
        is_new_enough = finding.gain_us - known_us.get(identity(finding), 0) >= _EXPLAINS * increase_s * 1e6
        if is_new_enough and not finding.upper_bound and finding.kind is not FindingKind.UNEXPLAINED_WAIT:
            return finding
    return None


def identity(finding: Finding) -> tuple[object, ...]:
    return finding.kind, finding.ranks, finding.cause


def has_lasted(finding: Finding, diagnosis: Diagnosis, usual: Usual) -> bool:
    """Whether a finding of a few steps is a fault of the run. A pause that struck just those steps is not."""
    gain_s = finding.gain_us / 1e6
    if finding.kind is FindingKind.INPUT_BOUND:
        loading_s = float(np.nanmax(usual.phases[:, Phase.LOADER]))
        return min(gain_s, loading_s) >= _LEAST_SHARE_IF_COMMON * usual.step_s
    is_common = finding.cause is Cause.COMPUTE or finding.kind is not FindingKind.STRAGGLER
    least_share = _LEAST_SHARE_IF_COMMON if is_common else _LEAST_SHARE
    if finding.upper_bound or finding.confidence is Confidence.LOW or finding.gain_share < least_share:
        return False
    rows = [rank for rank in finding.ranks if rank < len(usual.phases)]
    if rows and len(rows) < len(usual.phases) and not diagnosis.is_pipeline:
        own = usual.phases[:, :END_LAG].astype(np.float64)
        excess = median_along(own[rows], 0) - median_along(np.delete(own, rows, 0), 0)
        if np.nansum(np.maximum(excess, 0)) >= _BORNE_OUT * gain_s:
            return True
    # A rank that is slow just where the others wait has the same phases as they do. Then the steps must be as long.
    is_as_slow = usual.step_s >= diagnosis.step_us / 1e6 - (1 - _BORNE_OUT) * gain_s
    return is_as_slow and not finding.steps and (finding.confidence is Confidence.HIGH or diagnosis.is_pipeline)


def largest_rise(before: dict[str, float] | None, after: dict[str, float] | None) -> tuple[str, float] | None:
    if before is None or not after:
        return None
    name = max(after, key=lambda name: after[name] - before.get(name, 0))
    return name, after[name] - before.get(name, 0)
