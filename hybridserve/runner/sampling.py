"""Turns logits into tokens. A row's result depends on that row alone, never on its batch."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from hybridserve.runner.batch import SHORTLIST, SamplerKind
from hybridserve.runner.packing import FLOAT_SETTINGS, INTEGER_SETTINGS, SETTINGS_SPLITS
from hybridserve.sampling_params import MAX_LOGPROBS


class SamplingTensors(NamedTuple):
    """`Sampling` for several rows. Each scalar is a column, [rows, 1]."""

    prompt_length: Array
    min_length: Array
    max_length: Array
    top_k: Array
    sample: Array
    temperature: Array
    top_p: Array
    min_p: Array
    repetition_penalty: Array
    presence_penalty: Array
    frequency_penalty: Array
    seed: Array
    stop_tokens: Array
    bias_tokens: Array
    bias_values: Array


def unpack_settings(rows: Int[Array, "rows width"]) -> SamplingTensors:
    """The inverse of `pack_settings`, on the device."""
    integers, floats, seed, stop_tokens, bias_tokens, bias_values = jnp.split(rows, SETTINGS_SPLITS, axis=1)
    floats, bias_values = (jax.lax.bitcast_convert_type(x, jnp.float32) for x in (floats, bias_values))
    columns = [
        *jnp.split(integers, len(INTEGER_SETTINGS), axis=1),
        *jnp.split(floats, len(FLOAT_SETTINGS), axis=1),
    ]
    return SamplingTensors._make([*columns, seed.astype(jnp.uint32), stop_tokens, bias_tokens, bias_values])


_BLOCK = 128
_LAST_RESORT = -1e30

type Logits = Float[Array, "rows vocab"]
type Column = Float[Array, "rows 1"]


class ScoreArrays(NamedTuple):
    logprob: Float[Array, "rows"]
    rank: Int[Array, "rows"]
    top_tokens: Int[Array, "rows top"]
    top_logprobs: Float[Array, "rows top"]


def score(logits: Logits, tokens: Int[Array, "rows"]) -> ScoreArrays:
    """The logprob and rank of each row's token, and the row's likeliest tokens."""
    normaliser = jax.nn.logsumexp(logits, axis=1, keepdims=True)
    chosen = jnp.take_along_axis(logits, tokens[:, None], axis=1)
    values, top_tokens = _largest(logits, MAX_LOGPROBS)
    rank = 1 + jnp.sum(logits > chosen, axis=1, dtype=jnp.int32)
    return ScoreArrays((chosen - normaliser)[:, 0], rank, top_tokens, values - normaliser)


def choose(
    logits: Logits,
    settings: SamplingTensors,
    seen: Int[Array, "rows vocab"],
    lengths: Array,
    sampler_kind: SamplerKind,
    mask: Int[Array, "rows words"] | None = None,
) -> Int[Array, "rows"]:
    """Samples the token that follows the first `lengths` tokens of each request."""
    if sampler_kind is SamplerKind.ARGMAX:
        return jnp.argmax(logits, axis=1)
    logits = adjust(logits, settings, seen, lengths)
    return draw(logits if mask is None else restrict(logits, mask), settings, lengths, sampler_kind)


def restrict(logits: Logits, mask: Int[Array, "rows words"]) -> Logits:
    """Applies a grammar's bitmask. If it allows only an end token, that wins over `min_tokens`."""
    bits = (mask[..., None] >> jnp.arange(32)) & 1
    allowed = bits.reshape(len(logits), -1)[:, : logits.shape[1]] == 1
    return jnp.where(allowed, jnp.maximum(logits, _LAST_RESORT), -jnp.inf)


def adjust(
    logits: Logits, settings: SamplingTensors, seen: Int[Array, "rows vocab"], lengths: Array
) -> Logits:
    """Applies the bias, the penalties and `min_tokens`.

    `seen` is twice each token's count in the reply, plus one if it is in the prompt.
    """
    row = jnp.arange(len(logits))[:, None]
    logits = logits.at[row, settings.bias_tokens].add(settings.bias_values, mode="drop")
    penalty = jnp.where(seen > 0, settings.repetition_penalty, 1)
    logits = jnp.where(logits > 0, logits / penalty, logits * penalty)
    logits -= (seen // 2) * settings.frequency_penalty + (seen > 1) * settings.presence_penalty
    too_early = jnp.where(lengths < settings.min_length, -jnp.inf, 0.0)
    return logits.at[row, settings.stop_tokens].add(too_early, mode="drop")


def draw(
    logits: Logits, settings: SamplingTensors, lengths: Array, sampler_kind: SamplerKind
) -> Int[Array, "rows"]:
    """A Gumbel-max draw, keyed by (seed, sample, output position)."""
    greedy = settings.temperature == 0
    scaled = (logits - logits.max(axis=1, keepdims=True)) / jnp.where(greedy, 1, settings.temperature)
    cutoff = _shortlist_cutoff(scaled, settings)
    if sampler_kind is SamplerKind.SEARCH:
        shortlisted = (settings.top_k > 0) & (settings.top_k <= SHORTLIST)
        cutoff = jnp.where(shortlisted, cutoff, _searched_cutoff(scaled, settings))
    kept = scaled >= jnp.maximum(cutoff, jnp.log(settings.min_p))

    def noise(seed: Array, sample: Array, position: Array) -> Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        key = jax.random.fold_in(jax.random.fold_in(key, sample), position)
        return jax.random.gumbel(key, logits.shape[1:])

    gumbel = jax.vmap(noise)(settings.seed, settings.sample[:, 0], (lengths - settings.prompt_length)[:, 0])
    return jnp.argmax(jnp.where(greedy, logits, jnp.where(kept, scaled + gumbel, -jnp.inf)), axis=1)


def _shortlist_cutoff(scaled: Logits, settings: SamplingTensors) -> Column:
    """The least logit that top-k and then top-p keep, where top_k is at most `SHORTLIST`."""
    values, _ = _largest(scaled, SHORTLIST)
    in_top_k = jnp.arange(values.shape[1]) < settings.top_k
    weights = jnp.where(in_top_k, jnp.exp(values), 0)
    mass_before = jnp.cumsum(weights, axis=1) - weights
    in_top_p = (mass_before < settings.top_p * weights.sum(axis=1, keepdims=True)) | (settings.top_p == 1)
    cutoff = jnp.where(in_top_k & in_top_p, values, 0).min(axis=1, keepdims=True)
    return jnp.where(settings.top_k > 0, cutoff, -jnp.inf)


def _searched_cutoff(scaled: Logits, settings: SamplingTensors) -> Column:
    """The same cut-off for any top_k, by bisection, which costs less than sorting the vocabulary."""
    by_count = _highest_cutoff(scaled, lambda kept: kept.sum(axis=1, keepdims=True) >= settings.top_k)
    by_count = jnp.where(settings.top_k > 0, by_count, -jnp.inf)
    weights = jnp.where(scaled >= by_count, jnp.exp(scaled), 0)
    wanted = settings.top_p * weights.sum(axis=1, keepdims=True)
    by_mass = _highest_cutoff(
        scaled, lambda kept: jnp.where(kept, weights, 0).sum(axis=1, keepdims=True) >= wanted
    )
    return jnp.maximum(by_count, jnp.where(settings.top_p < 1, by_mass, -jnp.inf))


def _highest_cutoff(scaled: Logits, enough: Callable[[Bool[Array, "rows vocab"]], Array]) -> Column:
    """The highest cut-off that keeps `enough`, by bisection.

    No logit here is positive, so their magnitudes' bits order them, and 31 halvings are exact.
    """

    def cutoff(bits: Array) -> Column:
        return -jax.lax.bitcast_convert_type(bits, jnp.float32)

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        suffices = enough(scaled >= cutoff(middle))
        return jnp.where(suffices, low, middle + 1), jnp.where(suffices, middle, high)

    zero = jnp.zeros((len(scaled), 1), jnp.int32)
    infinity = jax.lax.bitcast_convert_type(jnp.float32(jnp.inf), jnp.int32)
    return cutoff(jax.lax.fori_loop(0, 31, halve, (zero, zero + infinity))[1])


def _largest(logits: Logits, count: int) -> tuple[Array, Array]:
    """An exact top-k that looks only inside the `count` blocks with the greatest maxima."""
    rows, vocab = logits.shape
    if vocab <= count * _BLOCK:
        return jax.lax.top_k(logits, min(count, vocab))
    padded = jnp.pad(logits, ((0, 0), (0, -vocab % _BLOCK)), constant_values=-jnp.inf)
    blocks = padded.reshape(rows, -1, _BLOCK)
    _, best = jax.lax.top_k(blocks.max(axis=2), count)
    values, at = jax.lax.top_k(jnp.take_along_axis(blocks, best[..., None], axis=1).reshape(rows, -1), count)
    return values, jnp.take_along_axis(best, at // _BLOCK, axis=1) * _BLOCK + at % _BLOCK
