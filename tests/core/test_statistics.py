import pytest

from rankwise.core.statistics import t_quantile


@pytest.mark.parametrize(
    ("tail", "freedom", "tabulated"),
    [
        (0.025, 1, 12.706),
        (0.025, 2, 4.303),
        (0.025, 3, 3.182),
        (0.001, 3, 10.215),
        (0.0005, 12, 4.318),
        (0.025, 500, 1.965),
    ],
)
def test_t_quantile_agrees_with_the_tables(tail, freedom, tabulated):
    assert t_quantile(tail, freedom) == pytest.approx(tabulated, rel=0.02)
