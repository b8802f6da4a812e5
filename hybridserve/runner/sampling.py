"""Turns logits into tokens. A row's result depends on that row alone, never on its batch.

On a GPU, a pass over a row's logits moves a megabyte, so there are only four: one adjusts them, one finds
the largest, one draws and one scores. All else works on a few blocks of them, or searches for a cut-off.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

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
    logprob_tokens: Array
    bias_tokens: Array
    bias_values: Array


def unpack_settings(rows: Int[Array, "rows width"]) -> SamplingTensors:
    """The inverse of `pack_settings`, on the device."""
    integers, floats, seed, *token_lists, bias_values = jnp.split(rows, SETTINGS_SPLITS, axis=1)
    floats, bias_values = (jax.lax.bitcast_convert_type(x, jnp.float32) for x in (floats, bias_values))
    columns = [
        *jnp.split(integers, len(INTEGER_SETTINGS), axis=1),
        *jnp.split(floats, len(FLOAT_SETTINGS), axis=1),
    ]
    return SamplingTensors._make([*columns, seed.astype(jnp.uint32), *token_lists, bias_values])


_BLOCK = 128
_LAST_RESORT = -1e30
_GPU_SEARCH_BITS = 4
"""A GPU can compare a logit with about 15 cut-offs in the time that it takes to read it."""

type Logits = Float[Array, "rows vocab"]
type Blocks = Float[Array, "rows blocks block"]
type Column = Float[Array, "rows 1"]


class ScoreArrays(NamedTuple):
    logprob: Float[Array, "rows"]
    rank: Int[Array, "rows"]
    top_tokens: Int[Array, "rows top"]
    top_logprobs: Float[Array, "rows top+listed"]


def score(logits: Logits, tokens: Int[Array, "rows"], listed: Array | None = None) -> ScoreArrays:
    """The logprob and rank of each row's token, and the row's likeliest tokens.

    The `listed` tokens' logprobs follow the likeliest in one array, so a GPU launches no more kernels.
    """
    blocks, chosen = _blocks(logits), jnp.take_along_axis(logits, tokens[:, None], axis=1)
    ahead = (blocks > chosen[..., None]).astype(jnp.int32)
    maxima, masses, counts = jax.lax.platform_dependent(blocks, ahead, cuda=_online_sums, default=_block_sums)
    values, top_tokens = _largest(logits, maxima, MAX_LOGPROBS)
    if listed is not None:
        values = jnp.concatenate([values, jnp.take_along_axis(logits, listed, axis=1, mode="clip")], axis=1)
    normaliser = jax.nn.logsumexp(maxima, b=masses, axis=1, keepdims=True)
    return ScoreArrays((chosen - normaliser)[:, 0], 1 + counts.sum(axis=1), top_tokens, values - normaliser)


def _block_sums(blocks: Blocks, flags: Array) -> Sequence[Array]:
    """Each block's maximum, its sum of `exp(logit - maximum)`, and its sum of flags."""
    maxima = blocks.max(axis=2, initial=_LAST_RESORT)
    return maxima, jnp.exp(blocks - maxima[..., None]).sum(axis=2), flags.sum(axis=2)


def _online_sums(blocks: Blocks, flags: Array) -> Sequence[Array]:
    """The same in one pass, which rescales a sum whenever its maximum grows."""

    def merge(a: Sequence[Array], b: Sequence[Array]) -> Sequence[Array]:
        scale = jnp.exp(-jnp.abs(a[0] - b[0]))
        mass = jnp.where(a[0] > b[0], a[1] + scale * b[1], b[1] + scale * a[1])
        return jnp.maximum(a[0], b[0]), mass, a[2] + b[2]

    terms = jnp.maximum(blocks, _LAST_RESORT), jnp.ones_like(blocks), flags
    return jax.lax.reduce(terms, (np.float32(_LAST_RESORT), np.float32(0), np.int32(0)), merge, (2,))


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
        return jax.lax.platform_dependent(logits, cpu=_argmax_on_cpu, default=lambda x: jnp.argmax(x, axis=1))
    return draw(adjust(logits, settings, seen, lengths, mask), settings, lengths, sampler_kind)


def adjust(
    logits: Logits,
    settings: SamplingTensors,
    seen: Int[Array, "rows vocab"],
    lengths: Array,
    mask: Int[Array, "rows words"] | None = None,
) -> Logits:
    """Applies the bias, the penalties, `min_tokens` and a grammar's bitmask.

    `seen` is twice each token's count in the reply, plus one if it is in the prompt.
    If the mask allows only an end token, that wins over `min_tokens`.
    """
    row, vocab = jnp.arange(len(logits))[:, None], logits.shape[1]
    biased, bias = (row, settings.bias_tokens), settings.bias_values

    def penalised(logits: Array, seen: Array, bits: Array | None) -> Array:
        penalty = jnp.where(seen > 0, settings.repetition_penalty, 1)
        logits = jnp.where(logits > 0, logits / penalty, logits * penalty)
        logits -= (seen // 2) * settings.frequency_penalty + (seen > 1) * settings.presence_penalty
        return logits if bits is None else jnp.where(bits & 1, jnp.maximum(logits, _LAST_RESORT), -jnp.inf)

    bits = None if mask is None else (mask[..., None] >> jnp.arange(32)).reshape(len(logits), -1)[:, :vocab]

    def bias_first() -> Logits:
        return penalised(logits.at[biased].add(bias, mode="drop"), seen, bits)

    def bias_last() -> Logits:
        """Redoes the few biased tokens, and so needs no copy of the logits that `score` will read."""
        redone = penalised(logits[biased] + bias, seen[biased], None if bits is None else bits[biased])
        return penalised(logits, seen, bits).at[biased].set(redone, mode="drop")

    adjusted = jax.lax.platform_dependent(cuda=bias_last, default=bias_first)
    ceiling = jnp.where(lengths < settings.min_length, -jnp.inf if mask is None else _LAST_RESORT, jnp.inf)
    return adjusted.at[row, settings.stop_tokens].min(ceiling, mode="drop")


def processed(logits: Logits, settings: SamplingTensors, sampler_kind: SamplerKind) -> Logits:
    """The logits of the distribution that `draw` draws from. A greedy row keeps its own, as in vLLM."""
    greedy, scaled, kept = _truncated(logits, settings, sampler_kind)
    return jnp.where(greedy, logits, jnp.where(kept, scaled, -jnp.inf))


def _truncated(
    logits: Logits, settings: SamplingTensors, sampler_kind: SamplerKind
) -> tuple[Array, Logits, Array]:
    """Which rows are greedy, the logits over the temperature, and those that top-k, top-p and min-p keep."""
    greedy = settings.temperature == 0
    shortlist, _ = _largest(logits, _blocks(logits).max(axis=2), SHORTLIST)
    # Slicing the shortlist would turn a CPU's top-k into a sort.
    top, temperature = shortlist.max(axis=1, keepdims=True), jnp.where(greedy, 1, settings.temperature)
    scaled = (logits - top) / temperature
    kept = logits >= _shortlist_cutoff(shortlist, jnp.exp((shortlist - top) / temperature), settings)
    if sampler_kind is SamplerKind.SEARCH:
        shortlisted = (settings.top_k > 0) & (settings.top_k <= SHORTLIST)
        kept = jnp.where(shortlisted, kept, scaled >= _searched_cutoff(scaled, settings))
    return greedy, scaled, kept & (scaled >= jnp.log(settings.min_p))


def draw(
    logits: Logits, settings: SamplingTensors, lengths: Array, sampler_kind: SamplerKind
) -> Int[Array, "rows"]:
    """A Gumbel-max draw, keyed by (seed, sample, output position)."""
    greedy, scaled, kept = _truncated(logits, settings, sampler_kind)

    def noise(seed: Array, sample: Array, position: Array) -> Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        key = jax.random.fold_in(jax.random.fold_in(key, sample), position)
        return jax.random.gumbel(key, logits.shape[1:])

    gumbel = jax.vmap(noise)(settings.seed, settings.sample[:, 0], (lengths - settings.prompt_length)[:, 0])
    return _argmax(jnp.where(greedy, logits, jnp.where(kept, scaled + gumbel, -jnp.inf)))


def _argmax_on_cpu(logits: Logits) -> Int[Array, "rows"]:
    """A CPU finds a maximum many times faster than its place, so it searches only the best block."""
    blocks = _blocks(logits, 128)
    best = jnp.argmax(blocks.max(axis=2), axis=1)
    return best * 128 + jnp.argmax(blocks[jnp.arange(len(logits)), best], axis=1)


def _argmax(logits: Logits) -> Int[Array, "rows"]:
    """By small blocks. Otherwise a GPU would write out a lone row, to share it among its cores."""

    def better(a: Sequence[Array], b: Sequence[Array]) -> Sequence[Array]:
        first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return jnp.where(first, a[0], b[0]), jnp.where(first, a[1], b[1])

    blocks, last = _blocks(logits, 32), np.int32(logits.shape[1] - 1)
    tokens = jnp.broadcast_to(jnp.arange(blocks[0].size).reshape(blocks.shape[1:]), blocks.shape)
    maxima, best = jax.lax.reduce((blocks, tokens), (np.float32(-np.inf), last), better, (2,))
    # A row of NaN must not give a token of the padding.
    return jnp.minimum(jnp.take_along_axis(best, jnp.argmax(maxima, axis=1)[:, None], axis=1)[:, 0], last)


def _shortlist_cutoff(shortlist: Array, weights: Array, settings: SamplingTensors) -> Column:
    """The least logit that top-k and then top-p keep, where top_k is at most `SHORTLIST`."""
    in_top_k = jnp.arange(shortlist.shape[1]) < settings.top_k
    weights = jnp.where(in_top_k, weights, 0)
    mass_before = jnp.cumsum(weights, axis=1) - weights
    in_top_p = (mass_before < settings.top_p * weights.sum(axis=1, keepdims=True)) | (settings.top_p == 1)
    top = shortlist.max(axis=1, keepdims=True)
    cutoff = jnp.where(in_top_k & in_top_p, shortlist, top).min(axis=1, keepdims=True)
    return jnp.where(settings.top_k > 0, cutoff, -jnp.inf)


def _searched_cutoff(scaled: Logits, settings: SamplingTensors) -> Column:
    """The same cut-off for any top_k, by a search, which costs less than sorting the vocabulary."""

    def highest(weights: Array | float, wanted: Column) -> Column:
        search = functools.partial(_highest_cutoff, scaled, weights, wanted)
        return jax.lax.platform_dependent(cuda=lambda: search(_GPU_SEARCH_BITS), default=lambda: search(1))

    by_count = jnp.where(settings.top_k > 0, highest(1.0, settings.top_k), -jnp.inf)
    weights = jnp.where(scaled >= by_count, jnp.exp(scaled), 0)
    by_mass = highest(weights, settings.top_p * weights.sum(axis=1, keepdims=True))
    return jnp.maximum(by_count, jnp.where(settings.top_p < 1, by_mass, -jnp.inf))


def _highest_cutoff(scaled: Logits, weights: Array | float, wanted: Column, bits: int) -> Column:
    """The highest cut-off that keeps the `wanted` weight. Each pass over the logits finds `bits` bits of it.

    No logit here is positive, so the 31 bits of their magnitudes order them, and the result is exact.
    """
    passes, infinity = -(-31 // bits), np.float32(np.inf).view(np.uint32)

    def cutoff(magnitude: Array) -> Column:
        return -jax.lax.bitcast_convert_type(jnp.minimum(magnitude, infinity), jnp.float32)

    def next_digit(index: Array, found: Array) -> Array:
        unit = jnp.uint32(1) << (bits * (passes - 1 - index)).astype(jnp.uint32)
        tried = (cutoff(found + digit * unit - 1) for digit in range(1, 1 << bits))
        kept = _totals(*(jnp.where(scaled >= least, weights, 0) for least in tried))
        return found + sum(jnp.where(weight < wanted, unit, 0) for weight in kept)

    return cutoff(jax.lax.fori_loop(0, passes, next_digit, jnp.zeros((len(scaled), 1), jnp.uint32)))


def _totals(*terms: Logits) -> list[Column]:
    """Each term's sum along its rows. A GPU adds them all up in one pass."""

    def together() -> list[Array]:
        zeros = [jnp.zeros((), term.dtype) for term in terms]
        return jax.lax.reduce(list(terms), zeros, lambda a, b: list(map(jnp.add, a, b)), (1,))

    sums = jax.lax.platform_dependent(cuda=together, default=lambda: [term.sum(axis=1) for term in terms])
    return [total[:, None] for total in sums]


def _largest(logits: Logits, maxima: Float[Array, "rows blocks"], count: int) -> tuple[Array, Array]:
    """An exact top-k that looks only inside the `count` blocks with the greatest maxima."""
    rows, vocab = logits.shape
    if vocab <= count * _BLOCK:
        return jax.lax.top_k(logits, min(count, vocab))
    blocks = _blocks(logits)
    _, best = jax.lax.top_k(maxima, count)
    values, at = jax.lax.top_k(jnp.take_along_axis(blocks, best[..., None], axis=1).reshape(rows, -1), count)
    return values, jnp.take_along_axis(best, at // _BLOCK, axis=1) * _BLOCK + at % _BLOCK


def _blocks(logits: Logits, size: int = _BLOCK) -> Blocks:
    padded = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % size)), constant_values=-jnp.inf)
    return padded.reshape(len(logits), -1, size)
