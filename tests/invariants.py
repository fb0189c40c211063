"""What holds for the results on every input, whatever the job did."""

import pytest

import rankwise

ROUNDING_US = 0.01


def check_all(path):
    result = rankwise.analyze(path)
    check_gains(result)
    check_parts(result)
    check_imbalance(result)
    check_waits(result)
    check_serving(result)
    check_commands_agree(result, path)
    return result


def step_of(result, kind):
    """With no steps, the whole trace stands for one."""
    if result.step_us is None:
        return None
    return next((each.step_us for each in result.step_kinds if each.name == kind), result.step_us)


def check_gains(result):
    for finding in result.findings:
        assert 0 <= finding.gain_share <= 1
        assert 0 <= finding.overall_share <= 1
        assert len(result.step_kinds) < 2 or finding.step_kind in [kind.name for kind in result.step_kinds]
        if step_us := step_of(result, finding.step_kind):
            assert finding.gain_us == pytest.approx(finding.gain_share * step_us, abs=1e-4 * step_us)
            assert (finding.gain_after_others_us or 0) <= step_us + ROUNDING_US
        if finding.gain_range_us:
            low_us, high_us = finding.gain_range_us
            assert 0 <= low_us <= finding.gain_us <= high_us <= (step_us or high_us) + ROUNDING_US
    if result.step_us:
        assert (result.combined_gain_us or 0) <= result.step_us + ROUNDING_US


def check_parts(result):
    for rank in result.ranks:
        for step in rank.steps:
            parts = step.breakdown
            parts_us = (parts.compute_us, parts.exposed_comm_us, parts.exposed_memory_us, parts.idle_us)
            assert min(parts_us) >= 0
            assert sum(parts_us) == pytest.approx(step.duration_us, abs=ROUNDING_US)


def check_serving(result):
    for kind in result.serving.kinds if result.serving else ():
        assert 0 < kind.latency.median_us <= kind.latency.p90_us <= kind.latency.p99_us
        assert not kind.components or sum(part.share for part in kind.components) == pytest.approx(1, abs=1e-3)
        for part in kind.components:
            assert part.time_us > 0
            assert 0 <= (part.gain_us or 0) <= kind.latency.p99_us


def check_imbalance(result):
    pairs = [(kind.imbalance, kind.step_us) for kind in result.step_kinds] + [(result.imbalance, result.step_us)]
    for imbalance, step_us in pairs:
        if imbalance:
            parts_us = (imbalance.explained_us, imbalance.jitter_us, imbalance.unexplained_us)
            assert min(parts_us) >= 0
            assert sum(parts_us) == pytest.approx(imbalance.total_us, abs=ROUNDING_US)
            assert step_us is None or imbalance.total_us <= step_us + ROUNDING_US
    if result.verdict.endswith("No rank holds the job back.") and result.imbalance and result.step_us:
        assert result.imbalance.unexplained_us < 0.03 * result.step_us


def check_waits(result):
    """No more waiting is charged to ranks than there was."""
    waited_us = sum(rank.wait_us for rank in result.ranks)
    assert sum(rank.caused_wait_us for rank in result.ranks) <= waited_us * 1.0001 + ROUNDING_US
    assert sum(rank.last_arrivals for rank in result.ranks) <= result.collectives.matched


def check_commands_agree(result, path):
    if result.step_us is None:
        return
    operators, same = rankwise.ops(path), rankwise.diff(path, path)
    unchanged = rankwise.what_if(path, kernels="*", speedup=1)
    assert unchanged.gain_us == 0
    assert same.change_us == 0
    for step_us in (operators.step_us, unchanged.step_us, same.before.step_us):
        assert step_us == pytest.approx(result.step_us, abs=ROUNDING_US)
    for kinds in (unchanged.step_kinds, same.before.step_kinds):
        assert [(each.name, each.steps, each.step_us) for each in kinds] == [
            (each.name, each.steps, each.step_us) for each in result.step_kinds
        ]
