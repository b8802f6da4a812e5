"""Loads a checkpoint into the engine's layers, with parameters that any optimiser can take."""

import dataclasses
import os
from collections.abc import Mapping
from types import EllipsisType
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from hybridserve.library.causal_lm import CausalLM
from hybridserve.library.weights import Cut, Path, cuts_of
from hybridserve.models.checkpoint import files, loading
from hybridserve.models.checkpoint.tensors import Computed, Derived, Region, Tensors
from hybridserve.models.config import ModelConfig
from hybridserve.models.decoder import Decoder
from hybridserve.models.layers.experts import Router
from hybridserve.models.layers.ngram_embedding import NgramEmbedding
from hybridserve.models.weights import Spelling
from hybridserve.options import Dtype, EngineOptions
from hybridserve.setup.model import formats_for
from hybridserve.setup.startup import open_config


class Buffer(nnx.Variable):
    """A weight that no gradient trains. It is no `Param`, so that weight decay leaves it alone."""


@dataclasses.dataclass(frozen=True)
class _Words:
    """Stands in for a parameter of integers. It is static, since `jax.grad` refuses a tree that has any."""

    values: tuple[tuple[int, ...], ...]

    def __getitem__(self, index: EllipsisType) -> np.ndarray:
        return np.array(self.values, np.uint32)

    def get_value(self) -> np.ndarray:
        """As the checkpoint has them."""
        return self[...].view(np.int64)[:, 0]


def load_model(
    model: str | os.PathLike[str],
    dtype: Dtype = "float32",
    *,
    revision: str | None = None,
    hf_overrides: Mapping[str, Any] | str | None = None,
    load_format: Literal["auto", "safetensors", "dummy"] = "auto",
    seed: int = 0,
    gradient_checkpointing: bool = False,
) -> CausalLM:
    """Loads a hub name, a folder or "demo" onto JAX's default device, as a Flax NNX module.

    The arguments are `LLM`'s, and `seed` draws the weights of `load_format="dummy"`. Quantised weights become
    plain ones in `dtype`. With `gradient_checkpointing`, the backward pass computes each layer again.
    """
    options = EngineOptions(
        dtype=dtype, revision=revision, hf_overrides=hf_overrides, load_format=load_format, seed=seed
    )
    _, config = open_config(model, options)
    decoder = _plain_decoder(config, options)  # its errors come before a long download
    if load_format == "dummy":
        loads = loading.plan_random_loads(decoder, seed)
        # Random tensors' names have no prefix, so these get the family's usual one, as the engine's do.
        spellings = [
            found[1][0] for found in loading.spellings_in(decoder, loading.naming_of(config).bodies[0], ())
        ]
    else:
        folder = files.find_checkpoint(os.fspath(model), weights=True, revision=revision)
        config = files.read_model_config(folder, options.overrides)
        config, tensors = loading.settle(config, files.open_tensors(folder))
        decoder, tensors = _plain_decoder(config, options), _with_plain_tables(tensors)
        loads = loading.plan_loads(decoder, loading.naming_of(config), tensors, config.quantisation)
        spellings = [load.spelling for load in loads]
    return CausalLM(decoder, config, _load(decoder, loads, spellings), bool(gradient_checkpointing))


def _plain_decoder(config: ModelConfig, options: EngineOptions) -> Decoder:
    config = dataclasses.replace(config, quantisation=None, fp8_tables=False)
    decoder = Decoder(config, formats_for(config, options))
    for _, node in nnx.iter_graph(decoder):
        if isinstance(node, NgramEmbedding):
            node.on_host = False  # its gradient and its optimiser's state are on the device anyway
    return decoder


def _with_plain_tables(tensors: Tensors) -> Tensors:
    """Multiplies out the n-gram tables that are in FP8."""

    def plain(table: str) -> Computed:
        def read(index: Region) -> np.ndarray:
            scale = tensors.read(f"{table}_scale", (range(1),)).astype(np.float32)
            return tensors.read(table, index).astype(np.float32) * scale

        return Computed(tensors.shapes[table], "float32", read)

    scales = [name for name in tensors.shapes if name.endswith(".ngram_embedding.weight_scale")]
    tables = {name.removesuffix("_scale") for name in scales} & tensors.shapes.keys()
    return Derived(tensors, {table: plain(table) for table in tables}, hidden=scales)


def _load(
    decoder: Decoder, loads: list[loading.WeightLoad], spellings: list[Spelling]
) -> tuple[tuple[str, Path, Cut], ...]:
    """Replaces each parameter by one with a value and no metadata. Returns where each tensor went."""
    nodes = dict(nnx.iter_graph(decoder))
    paths = {id(node): path for path, node in nodes.items()}
    tensors: list[tuple[str, Path, Cut]] = []
    for load, spelling in zip(loads, spellings, strict=True):
        source, path = load.param.source, paths[id(load.param)]
        owner, attribute = nodes[path[:-1]], str(path[-1])
        value = source.read(load.tensors, load.spelling, 0, load.param.get_value().dtype)
        if source.in_words:
            setattr(owner, attribute, nnx.static(_Words(tuple(map(tuple, value.tolist())))))
        else:
            kind = Buffer if isinstance(owner, Router) and attribute == "bias" else nnx.Param
            # Committed to no device, it can meet arrays of any sharding. Waiting frees the host's copy.
            setattr(owner, attribute, kind(jax.block_until_ready(jnp.asarray(value))))
        tensors += [(name, path, cut) for name, cut in cuts_of(source, spelling).items()]
    return tuple(tensors)
