import numpy as np
import pytest

import rankwise
from tests.step_logs import Run, write


def test_a_watched_run_gives_a_leak_and_the_steps_left(tmp_path):
    write(Run(steps=2000, ranks=2, leak_bytes=np.array([0, 1e6])), tmp_path / "leaks")
    result = rankwise.memory(tmp_path / "leaks", capacity="10GB")
    (leak,) = result.findings
    assert (leak.kind, leak.ranks, leak.line) == ("leak", (1,), None)
    assert leak.bytes_per_step == pytest.approx(1e6, rel=0.1)
    assert leak.steps_left == pytest.approx(6000, rel=0.1)
    assert [rank.peak_bytes for rank in result.ranks] == pytest.approx([2e9, 4e9], rel=0.1)

    write(Run(steps=2000, ranks=2), tmp_path / "healthy")
    healthy = rankwise.memory(tmp_path / "healthy")
    assert healthy.verdict.endswith("No leak shows in 2,000 steps.")
    assert "lower than the peak" in healthy.warnings[0]
