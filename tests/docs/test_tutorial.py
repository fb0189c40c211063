"""It compares real runs, so `make test` runs it after the other tests, with the machine to itself."""

import rankwise
from tests.manual import ROOT, script, shell


def test_the_tutorial_goes_from_a_finding_to_a_guarded_fix(tmp_path):
    printed = shell(script(ROOT / "docs/tutorial.md", "sh"), ROOT, HOME=str(tmp_path))
    before, after = (rankwise.analyze(tmp_path / "llama" / name) for name in ("before", "after"))
    remedies = {each.kind: each.remedy.code for each in before.findings if each.remedy}
    assert f"+    {remedies['unfused_cross_entropy']}\n" in (ROOT / "examples/llama/advice.patch").read_text()
    assert "unfused_cross_entropy" not in [each.kind for each in after.findings]
    assert "operator `aten::cross_entropy_loss`" in printed.partition("**1 regression.**")[2]
