import pytest
import torch
from torch import Tensor

from rankwise.parallel import ParallelError, check_rules, register_op, sharding_rules
from rankwise.parallel.rules.pack import built_in


@torch.library.custom_op("rankwise_tests::cube", mutates_args=())
def cube(x: Tensor) -> Tensor:
    return x**3


@torch.library.custom_op("rankwise_tests::running", mutates_args=())
def running(x: Tensor) -> Tensor:
    return x.tanh().cumsum(-1)


for each in (cube, running):
    each.register_fake(torch.empty_like)


def test_every_operator_in_the_table_and_every_variant():
    with sharding_rules():
        plain = {op: not op._schema.is_mutable and "foreach" not in op._opname for op in built_in()}
        checks = [check_rules(op, trials=4 if own else 1, suggest=False) for op, own in plain.items()]
    assert [str(each) for each in checks if each.wrong] == []
    # PyTorch cannot trace a few overloads at all.
    assert sum(each.ok for each in checks) > 0.95 * len(checks) > 250


@pytest.mark.parametrize(
    ("op", "words"),
    [
        ("div.Tensor", "P(sum)) -> P(sum)"),
        ("threshold.default", "P(max)"),
        (torch.ops.aten.fill_.Scalar, "P(sum)"),
        ("nan_to_num.default", "P(max)"),
        ("special_modified_bessel_k0.default", "P(min)"),
    ],
    ids=str,
)
def test_pytorchs_wrong_rules_are_caught(op, words):
    if torch.__version__ >= "2.12" or words.startswith("P(sum)"):  # the other wrong rules came with that release
        assert words in str(check_rules(op, suggest=False))
    with sharding_rules():
        assert check_rules(op, suggest=False).ok


@pytest.mark.parametrize(
    ("op", "planted", "right"),
    [(cube, "linear", "monotone_increasing"), (running, "pointwise", "rowwise")],
    ids=["cube", "running"],
)
def test_a_planted_rule_is_caught_and_the_right_category_suggested(op, planted, right):
    with sharding_rules():
        for category in (planted, right):
            remove = register_op(op, category)
            found = check_rules(op, trials=3)
            remove()
            assert (found.ok, bool(found.wrong), found.suggested) == (category == right, category == planted, right)


def test_mistakes():
    with pytest.raises(ParallelError, match="no category 'cubic'"):
        register_op(cube, "cubic")
    with pytest.raises(ParallelError, match=r"positions of .* 0 to 0"):
        register_op(cube, "linear", operands=(1,))
    with pytest.raises(ParallelError, match="tuple of arguments"):
        check_rules(cube, torch.ones(3, 3))
    with pytest.raises(ParallelError, match="no operator"):
        check_rules("nothing")
    with pytest.raises(ParallelError, match="Give arguments"):
        check_rules("convolution")
