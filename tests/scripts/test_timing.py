import pytest

from scripts.timing import FEWEST_ROUNDS, Cost


def rounds_that_cost(percents):
    return [(1 - percent / 100, 1.0) for percent in percents]


# Of 20 fair coins, at most 5 are heads with chance 2.07% and at most 6 with 5.77%.
# Of 6, none is with 1.56% and at most one with 10.9%.
@pytest.mark.parametrize(("rounds", "low", "high"), [(20, 6, 15), (FEWEST_ROUNDS, 1, 6)])
def test_the_interval_lies_between_the_sign_tests_ranks(rounds, low, high):
    cost = Cost.of(rounds_that_cost(range(rounds, 0, -1)))
    assert (cost.low, cost.median, cost.high) == pytest.approx((low / 100, (rounds + 1) / 200, high / 100))


def test_a_low_median_of_noisy_rounds_shows_nothing():
    assert not Cost.of(rounds_that_cost([-12, -6, -2, -1, 0, 5, 11])).surely_within(0.03)
    assert Cost.of(rounds_that_cost([-12, 11, *[1] * 10])).surely_within(0.03)
