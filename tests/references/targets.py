"""Qwen3.5 and Llama over a whole token list."""

from typing import NamedTuple

import numpy as np

from tests.references.layers import Module, decoder_layer, read_config, read_tensors


class Activations(NamedTuple):
    # Entry i is the residual stream that enters layer i; one more entry holds what enters the final norm.
    layer_inputs: list[np.ndarray]
    hidden: np.ndarray  # after the final norm
    logits: np.ndarray


class Target:
    def __init__(self, folder):
        outer = read_config(folder)
        self.config = outer.get("text_config", outer)
        self.checkpoint = Module(self.config, read_tensors(folder))
        self.backbone = self.checkpoint.child("model.language_model" if "text_config" in outer else "model")
        self.embedding = self.backbone["embed_tokens.weight"]
        self.lm_head = self.embedding if outer["tie_word_embeddings"] else self.checkpoint["lm_head.weight"]
        self.num_layers = self.config["num_hidden_layers"]

    def forward(self, tokens) -> Activations:
        stream = [self.embedding[list(tokens)]]
        for index, kind in enumerate(self.config.get("layer_types", ["full_attention"] * self.num_layers)):
            stream.append(decoder_layer(self.backbone.child(f"layers.{index}"), kind, stream[-1]))
        hidden = self.backbone.norm("norm", stream[-1])
        return Activations(stream, hidden, hidden @ self.lm_head.T)
