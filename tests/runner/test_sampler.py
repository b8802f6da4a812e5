"""The sampler's arithmetic, against the published definitions written with a sort."""

import functools

import chex
import jax
import numpy as np
import pytest

from hybridserve.runner import sampling
from hybridserve.runner.batch import NewRequest, SamplerKind, Sampling
from hybridserve.runner.packing import pack_seen, pack_settings

DRAWS = 3000


def on_device(*rows):
    return sampling.unpack_settings(np.stack([pack_settings(row) for row in rows]))


def distribution(logits, row):
    """Temperature, top-k, top-p and min-p, in that order."""
    p = np.exp((logits.astype(np.float64) - logits.max()) / row.temperature)
    order = np.argsort(-p)
    p[order[row.top_k or len(p) :]] = 0
    p /= p.sum()
    p[order[np.cumsum(p[order]) - p[order] >= row.top_p]] = 0
    p[p < row.min_p * p.max()] = 0
    return p / p.sum()


@functools.partial(jax.jit, static_argnums=2)
def draw_many(logits, settings, sampler_kind):
    settings = jax.tree.map(lambda x: jax.numpy.broadcast_to(x, (DRAWS, x.shape[1])), settings)
    positions = 1 + np.arange(DRAWS, dtype=np.int32)[:, None]
    return sampling.draw(jax.numpy.tile(logits, (DRAWS, 1)), settings, positions, sampler_kind)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.4},
        {"top_k": 5},
        {"top_k": 70, "temperature": 4.0},
        {"top_p": 0.6},
        {"top_p": 1e-6},
        {"top_k": 20, "top_p": 0.8},
        {"top_k": 70, "top_p": 0.8, "temperature": 4.0},
        {"min_p": 0.2},
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(options):
    logits = np.random.default_rng(0).standard_normal(100, np.float32)
    row = Sampling(prompt_length=1, max_length=9, **{"temperature": 1.0} | options)
    drawn = draw_many(logits, on_device(row), row.sampler_kind)
    chex.assert_shape(drawn, (DRAWS,))
    chex.assert_trees_all_equal(drawn, draw_many(logits, on_device(row), SamplerKind.SEARCH))

    counts, expected = np.bincount(drawn, minlength=100), DRAWS * distribution(logits, row)
    assert not counts[expected == 0].any()
    assert counts[expected > 10].all()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 2).all()


def test_penalties_bias_and_min_tokens_follow_their_definitions():
    row = Sampling(
        prompt_length=2,
        min_length=9,
        max_length=9,
        repetition_penalty=2.0,
        presence_penalty=0.5,
        frequency_penalty=0.25,
        logit_bias=((4, 3.0),),
        stop_tokens=frozenset({5}),
    )
    seen = pack_seen(NewRequest(0, row, [0, 1, 1, 2, 2], (), None), 7)[1:]
    logits = np.float32([[4, -4, 4, 4, 4, 4, 4]])
    adjusted = jax.jit(sampling.adjust)(logits, on_device(row), seen[None], np.int32([[5]]))
    assert adjusted[0].tolist() == [2, -8 - 0.5 - 0.25, 2 - 0.5 - 0.5, 4, 7, -np.inf, 4]


def test_top_logprobs_are_exact_in_a_large_vocabulary():
    logits = np.random.default_rng(0).standard_normal((2, 20_011), np.float32)
    logits[1, -30:] += 10  # all in the last, partial block
    scores = jax.jit(sampling.score)(logits, np.int32([3, 4]))
    chex.assert_trees_all_equal(np.asarray(scores.top_tokens, int), np.argsort(-logits)[:, :20])
    chex.assert_trees_all_close(scores.top_logprobs, -np.sort(-jax.nn.log_softmax(logits))[:, :20], atol=1e-5)
    assert scores.rank.tolist() == [
        1 + (logits[0] > logits[0, 3]).sum(),
        1 + (logits[1] > logits[1, 4]).sum(),
    ]
