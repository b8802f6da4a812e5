"""Decides which stored tensor is the output head. As in transformers, the files win over the config."""

import dataclasses

from hybridserve.models.checkpoint.loading import body_in, naming_of
from hybridserve.models.checkpoint.tensors import Renamed, Tensors, same_values
from hybridserve.models.config import ModelConfig
from hybridserve.models.quantisation import Widened, scale_name
from hybridserve.utils.console import log

_HEAD = "lm_head.weight"


def settle_head(config: ModelConfig, tensors: Tensors) -> tuple[ModelConfig, Tensors]:
    """Returns what to build the model from, and what to load it from."""
    if _HEAD not in tensors.shapes:
        return config, tensors
    if config.quantisation and scale_name(_HEAD) in tensors.shapes:  # logits have no quantised product
        tensors = Widened(tensors, _HEAD, config.quantisation.block)
    if not config.tied_embeddings:
        return config, tensors
    embedding = f"{body_in(tensors, naming_of(config))}{config.embedding_name}.weight"
    if embedding not in tensors.shapes:
        return config, Renamed(
            tensors, {embedding if name == _HEAD else name: name for name in tensors.shapes}
        )
    if same_values(tensors, embedding, tensors, _HEAD):
        return config, tensors
    log.warning(
        f"config.json sets tie_word_embeddings, but the stored {_HEAD} differs from the embedding, so it is "
        "used as the output head, as in transformers. Set tie_word_embeddings to false to say so."
    )
    return dataclasses.replace(config, tied_embeddings=False), tensors
