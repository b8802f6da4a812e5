"""A request's sampling settings as one row of integers, which stays on the device with its request slot."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from hybridserve.runner.batch import Sampling
from hybridserve.sampling_params import MAX_LOGIT_BIASES, MAX_STOP_TOKENS

NO_TOKEN = 1 << 30
"""Pads the lists of tokens. It is out of range, so a scatter drops it."""

_INTEGERS = "prompt_length", "min_length", "max_length", "top_k", "sample"
_FLOATS = "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
_SECTIONS = np.cumsum([len(_INTEGERS), len(_FLOATS), 2, MAX_STOP_TOKENS, MAX_LOGIT_BIASES, MAX_LOGIT_BIASES])
WIDTH = int(_SECTIONS[-1])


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


def encode(sampling: Sampling) -> np.ndarray:
    row = np.full(WIDTH, NO_TOKEN, np.int32)
    integers, floats, seed, stop_tokens, bias_tokens, bias_values = np.split(row, _SECTIONS[:-1])
    integers[:] = [getattr(sampling, name) for name in _INTEGERS]
    floats.view(np.float32)[:] = [getattr(sampling, name) for name in _FLOATS]
    seed.view(np.uint32)[:] = divmod(sampling.seed % 2**64, 2**32)
    stop_tokens[: len(sampling.stop_tokens)] = sorted(sampling.stop_tokens)
    for index, (token, bias) in enumerate(sampling.logit_bias):
        bias_tokens[index], bias_values.view(np.float32)[index] = token, bias
    return row


def decode(rows: Int[Array, "rows width"]) -> SamplingTensors:
    integers, floats, seed, stop_tokens, bias_tokens, bias_values = jnp.split(rows, _SECTIONS[:-1], axis=1)
    floats, bias_values = (jax.lax.bitcast_convert_type(x, jnp.float32) for x in (floats, bias_values))
    columns = [*jnp.split(integers, len(_INTEGERS), axis=1), *jnp.split(floats, len(_FLOATS), axis=1)]
    return SamplingTensors._make([*columns, seed.astype(jnp.uint32), stop_tokens, bias_tokens, bias_values])
