"""A language model as a function from token ids to logits."""

import functools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from hybridserve.library.explicit_axes import with_auto_axes
from hybridserve.library.weights import CheckpointWeights, Cut, Path
from hybridserve.library.whole_sequences import DifferentiableKernels, step_for
from hybridserve.models.config import ModelConfig
from hybridserve.models.decoder import Decoder
from hybridserve.models.parts import MixedStreams

type TokenIds = Int[Array | np.ndarray, "*batch length"] | list[Any]
type Logits = Float[Array, "*batch length vocab"]


class CausalLMOutput(NamedTuple):
    logits: Logits
    hidden_states: tuple[Float[Array, "*batch length hidden"], ...]
    """As in transformers: the input of each layer, and then the last one's output after the final norm."""


class CausalLM(nnx.Module):
    """What `load_model` returns. It is a pytree whose leaves are all floating-point arrays."""

    def __init__(
        self,
        decoder: Decoder,
        config: ModelConfig,
        tensors: tuple[tuple[str, Path, Cut], ...],
        gradient_checkpointing: bool,
    ) -> None:
        self.decoder, self.gradient_checkpointing = decoder, gradient_checkpointing
        self.vocab_size, self.hidden_size = config.vocab_size, config.hidden_size
        self.context_length = config.context_length
        # transformers gives these streams an axis, and leaves gated ones end to end.
        self._stream_axis = (config.streams.count,) if isinstance(config.streams, MixedStreams) else ()
        self._tensors = nnx.static(tensors)

    @overload
    def __call__(self, tokens: TokenIds, *, output_hidden_states: Literal[False] = False) -> Logits: ...

    @overload
    def __call__(self, tokens: TokenIds, *, output_hidden_states: Literal[True]) -> CausalLMOutput: ...

    def __call__(self, tokens: TokenIds, *, output_hidden_states: bool = False) -> Logits | CausalLMOutput:
        """The float32 logits of each next token. Every sequence starts at position 0, so pad on the right.

        An id outside the vocabulary raises `ValueError`. Under `jit` or `vmap`, where that cannot be, it
        makes its sequence's results NaN from there on.
        """
        output: CausalLMOutput = _forward(self, self._checked(tokens), bool(output_hidden_states))
        return output if output_hidden_states else output.logits

    def compute_logits(self, hidden: Float[Array, "*tokens hidden"]) -> Float[Array, "*tokens vocab"]:
        """The output head, for any part of the last hidden state. A loss can then take a piece at a time."""
        if jnp.shape(hidden)[-1:] != (self.hidden_size,):
            raise ValueError(
                f"hidden must have the shape [..., {self.hidden_size}], not {jnp.shape(hidden)}."
            )
        logits: Array = _head(self, hidden)
        return logits

    def weights(self, *, stacked: bool = False) -> Mapping[str, Array]:
        """The present weights under the checkpoint's names, in its shapes, and in the parameters' types.

        Each is made when it is looked up. With `stacked`, experts that the checkpoint stores one by one come
        as one tensor, `experts.*.x`.
        """
        nodes = dict(nnx.iter_graph(self.decoder))

        def value_at(path: Path) -> Array:
            owner = nodes[path[:-1]]
            value: Array = getattr(owner, path[-1]).get_value()
            return value

        tensors = {name: (value_at(path), cut) for name, path, cut in self._tensors}
        return CheckpointWeights(tensors, stacked=stacked)

    def _checked(self, tokens: TokenIds) -> Array | np.ndarray:
        ids: Array | np.ndarray
        try:
            ids = tokens if isinstance(tokens, jax.core.Tracer) else np.asarray(tokens)
        except jax.errors.TracerArrayConversionError:  # a list that was an argument of a jitted function
            ids = jnp.asarray(tokens)
        except ValueError as error:
            raise ValueError("The sequences of tokens differ in length; pad them on the right.") from error
        if ids.size and not jnp.issubdtype(ids.dtype, jnp.integer):
            given = "text" if ids.dtype.kind in "US" else type(tokens).__name__ if not ids.ndim else ids.dtype
            raise ValueError(f"tokens must be an array of integer token ids, not {given}.")
        if not (ids.ndim and ids.size):
            raise ValueError(
                f"tokens must have the shape [batch, length] and not be empty, but has {ids.shape}."
            )
        if ids.shape[-1] > self.context_length:
            raise ValueError(
                f"A sequence has {ids.shape[-1]:,} tokens, over the model's {self.context_length:,}."
            )
        if isinstance(ids, np.ndarray) and (bad := ids[(ids < 0) | (ids >= self.vocab_size)]).size:
            raise ValueError(f"The token id {bad[0]} is outside the vocabulary, 0 to {self.vocab_size - 1}.")
        return ids


@functools.partial(jax.jit, static_argnames="with_layers")
def _forward(model: CausalLM, tokens: Int[Array, "*batch length"], with_layers: bool) -> CausalLMOutput:
    return with_auto_axes(functools.partial(_run, with_layers=with_layers), model, tokens, batch=tokens)


@jax.jit
def _head(model: CausalLM, hidden: Float[Array, "*tokens hidden"]) -> Float[Array, "*tokens vocab"]:
    def logits(decoder: Decoder, hidden: Array) -> Array:
        rows = hidden.reshape(-1, model.hidden_size).astype(decoder.embedding.dtype)
        return decoder.logits(rows, DifferentiableKernels()).reshape(*hidden.shape[:-1], model.vocab_size)

    return with_auto_axes(logits, model.decoder, hidden, batch=hidden)


def _run(model: CausalLM, tokens: Int[Array, "*batch length"], with_layers: bool) -> CausalLMOutput:
    decoder, ids = model.decoder, tokens.astype(jnp.int32)
    is_known = (ids >= 0) & (ids < model.vocab_size) & (ids.astype(tokens.dtype) == tokens)
    pools, batch = step_for(decoder, jnp.where(is_known, ids, 0).reshape(-1, tokens.shape[-1]))
    taps = range(len(decoder.blocks) * with_layers)
    last, inputs, _ = decoder(pools, batch, taps, remat=model.gradient_checkpointing)
    # A product, and not a selection, so that the gradients are NaN too.
    poison = jnp.where(jnp.cumsum(~is_known, axis=-1) > 0, jnp.nan, 1).astype(last.dtype)[..., None]
    *inputs, last = (x.reshape(*tokens.shape, -1) * poison for x in (*inputs, last))
    inputs = [x.reshape(*tokens.shape, *model._stream_axis, -1) for x in inputs]
    return CausalLMOutput(model.compute_logits(last), (*inputs, last))
