"""The sampler's arithmetic, against the published definitions written with a sort."""

import functools

import chex
import jax
import numpy as np
import pytest

from hybridserve.runner import sampling
from hybridserve.runner.batch import NewRequest, SamplerKind, Sampling
from hybridserve.runner.packing import pack_seen, pack_settings
from hybridserve.tools.plan.compiled import compiler_for
from tests.runner.programs import passes_over
from tests.runner.test_whole_step_compiles import SMALL, planned

DRAWS = 3000
QWEN_DEFAULTS = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5}


@pytest.fixture(params=["default", "cuda"])
def jit(request, monkeypatch):
    """Compiles for the CPU the form that a GPU runs, or else the form that all others do."""
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, **forms: forms[request.param](*args))
    return functools.partial(_jit_for, request.param)


@functools.cache
def _jit_for(form, function, *static):
    return jax.jit(lambda *args: function(*args, *static))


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
        {"top_k": 20, "top_p": 1e-60},
        {"top_k": 70, "top_p": 0.8, "temperature": 4.0},
        {"min_p": 0.2},
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(options, jit):
    logits = np.random.default_rng(0).standard_normal(100, np.float32)
    row = Sampling(prompt_length=1, max_length=9, **{"temperature": 1.0} | options)
    drawn = jit(draw_many, row.sampler_kind)(logits, on_device(row))
    chex.assert_shape(drawn, (DRAWS,))
    chex.assert_trees_all_equal(drawn, jit(draw_many, SamplerKind.SEARCH)(logits, on_device(row)))

    counts, expected = np.bincount(drawn, minlength=100), DRAWS * distribution(logits, row)
    assert not counts[expected == 0].any()
    assert counts[expected > 10].all()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 2).all()


def test_penalties_bias_and_min_tokens_follow_their_definitions(jit):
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
    seen = pack_seen(NewRequest(0, row, [0, 1, 1, 2, 2], (), None), 7)
    logits = np.float32([[4, -4, 4, 4, 4, 4, 4]])
    adjusted = jit(sampling.adjust)(logits, on_device(row), seen[None], np.int32([[5]]))
    assert adjusted[0].tolist() == [2, -8 - 0.5 - 0.25, 2 - 0.5 - 0.5, 4, 7, -np.inf, 4]


def test_a_mask_beats_a_bias_and_min_tokens_and_a_bias_comes_before_the_penalties(jit):
    bias, stops = ((0, 9.0), (1, 6.0), (35, 1.0)), frozenset({2, 3, 35})
    row = Sampling(
        prompt_length=1,
        min_length=9,
        max_length=9,
        repetition_penalty=2.0,
        logit_bias=bias,
        stop_tokens=stops,
    )
    seen, mask = np.ones((1, 40), np.int32), np.int32([[0b10110, 0b1000]])
    logits = np.full((1, 40), -2, np.float32)
    (adjusted,) = np.asarray(jit(sampling.adjust)(logits, on_device(row), seen, np.int32([[5]]), mask))
    assert np.isfinite(adjusted).nonzero()[0].tolist() == [1, 2, 4, 35]
    assert adjusted[[1, 4]].tolist() == [2, -4] and adjusted[[2, 35]].max() < -1e20


def test_a_draw_from_a_large_vocabulary_is_the_kept_token_with_the_most_noise(jit):
    """So a seed gives one token, whatever the cut-off's method, and whichever rows are beside it."""
    choices = {"top_k": 20, "top_p": 0.8}, {}, {"top_k": 900, "top_p": 0.5}, {"top_p": 0.3}, {"top_k": 5000}
    rows = [
        Sampling(prompt_length=1, max_length=9, temperature=0.7, seed=seed, **choices[seed % 5])
        for seed in range(20)
    ]
    logits = np.random.default_rng(0).standard_normal((20, 20_011), np.float32)
    drawn = jit(sampling.draw, SamplerKind.SEARCH)(logits, on_device(*rows), np.full((20, 1), 4, np.int32))
    for row, own, token in zip(rows, logits, drawn, strict=True):
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(row.seed), 0), 3)
        noisy = own / 0.7 + jax.random.gumbel(key, own.shape)
        assert token == np.argmax(np.where(distribution(own, row) > 0, noisy, -np.inf))


def test_top_logprobs_are_exact_in_a_large_vocabulary(jit):
    logits = np.random.default_rng(0).standard_normal((2, 20_011), np.float32)
    logits[1, -30:] += 10  # all in the last, partial block
    scores = jit(sampling.score)(logits, np.int32([3, 4]))
    chex.assert_trees_all_equal(np.asarray(scores.top_tokens, int), np.argsort(-logits)[:, :20])
    chex.assert_trees_all_close(scores.top_logprobs, -np.sort(-jax.nn.log_softmax(logits))[:, :20], atol=1e-5)
    assert scores.rank.tolist() == [
        1 + (logits[0] > logits[0, 3]).sum(),
        1 + (logits[1] > logits[1, 4]).sum(),
    ]


def test_the_widest_sampler_lowers_for_a_tpu():
    def choose_and_score(logits, settings, seen, lengths, mask):
        tokens = sampling.choose(logits, settings, seen, lengths, SamplerKind.SEARCH, mask)
        return sampling.score(logits, tokens)

    settings, seen = on_device(Sampling(prompt_length=1, max_length=9)), np.zeros((1, 20_000), np.int32)
    traced = jax.jit(choose_and_score).trace(np.float32(seen), settings, seen, seen[:, :1], seen[:, :625])
    assert traced.lower(lowering_platforms=("tpu",)).out_info.top_tokens.shape == (1, 20)


@pytest.mark.compile
@pytest.mark.parametrize(
    ("options", "rows", "most"),
    [
        ({}, 64, 1),
        (QWEN_DEFAULTS, 1, 4),
        (QWEN_DEFAULTS, 64, 4),
        ({"temperature": 1.0, "top_p": 0.9}, 64, 22),
    ],
    ids=str,
)
def test_an_h100_passes_over_the_logits_only_a_few_times(options, rows, most):
    plan = planned(SMALL, "h100", 4)
    kind = Sampling(prompt_length=1, max_length=9, **options).sampler_kind
    program = compiler_for(plan)[0].program("sample", rows, kind)
    assert 0 < len(passes_over(program, rows, plan.model.target.embedding.vocab_size)) <= most
