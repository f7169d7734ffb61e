import pytest

from pipeline.bench.ratios import Ratio, compare, median_interval


@pytest.mark.parametrize(
    ("count", "ranks"),
    [(1, None), (5, None), (6, (1, 6)), (9, (2, 8)), (20, (6, 15)), (100, (40, 61))],
)
def test_the_interval_matches_the_sign_test_s_table(count, ranks):
    assert median_interval(range(count, 0, -1)) == ranks


def test_pairs_are_matched_by_round():
    assert compare([2, 30, 8], [1, 10, 16]) == Ratio(of_medians=0.8, paired=2, interval=None)
