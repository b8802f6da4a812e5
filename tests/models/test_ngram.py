"""Prompt lookup's guesses, on a table of shuffled pages."""

import chex
import jax
import numpy as np
import pytest

from hybridserve.models.drafters import ngram
from hybridserve.models.drafters.base import Tips
from hybridserve.models.pools import Pools, lay_out_states
from hybridserve.pallas_kernels.common.rows import BlockTable

PAGE, PAGES = 4, np.int32([5, 1, 4, 0, 3, 2])


def guess(tokens, shortest=1):
    """What follows `tokens`, whose last is not in the pages yet. Stale entries look like matches."""
    pool, at = np.full((len(PAGES), PAGE), tokens[-1], np.int32), np.arange(len(tokens) - 1)
    pool[PAGES[at // PAGE], at % PAGE] = tokens[:-1]

    @jax.jit
    def propose(pool, pages, token, position):
        zero = 0 * token
        tips = Tips(token, BlockTable(pages, zero, position), zero, zero, zero + 3, 3, None, None)
        drafter = ngram.Ngram(shortest, 3, PAGE)
        pools = Pools([{"tokens": pool}], None, lay_out_states(drafter.caches(), homes=()))
        return drafter.propose(None, pools, tips)

    drafts, counts, _ = propose(pool, PAGES[None], np.int32(tokens[-1:]), np.int32([len(at)]))
    chex.assert_shape(drafts, (1, 3))
    return drafts[0, : counts[0]].tolist()


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        pytest.param([1, 2, 3, 4, 5, 9, 2, 7, 8, 1, 2], [3, 4, 5], id="the_longest_match_wins"),
        pytest.param([2, 3, 4, 5, 9, 2, 6, 7, 8, 2], [6, 7, 8], id="then_the_latest"),
        pytest.param([9, 1, 2, 1, 2], [1, 2, 1], id="a_short_cycle_repeats"),
        pytest.param([1, 2, 3], [], id="no_match"),
        pytest.param([1], [], id="one_token"),
    ],
)
def test_it_guesses_what_followed_before(tokens, expected):
    assert guess(tokens) == expected


def test_a_match_under_the_minimum_drafts_nothing():
    assert guess([1, 2, 3, 4, 5, 2], shortest=2) == []


def test_it_looks_no_further_back_than_its_horizon(monkeypatch):
    monkeypatch.setattr(ngram, "HORIZON", 2 * PAGE)
    assert guess([7, 7, *range(10, 26), 7]) == []
    assert guess([7, 7, *range(10, 26), 20]) == [21, 22, 23]
