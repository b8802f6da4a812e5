"""Greedy chains of drafts from Qwen3.5's MTP head and from EAGLE-3 heads.

Row t of either head sits at position t and pairs a hidden vector for token t with the embedding of token
t + 1. The target supplies that vector wherever it has run. Each deeper draft adds one row, made of the head's
own last vector and last draft, and no later chain sees those rows.
"""

import numpy as np

from tests.references.layers import Module, add_mlp, attention, decoder_layer, read_config, read_tensors
from tests.references.targets import Target

LAST_ROW = slice(-1, None)  # a head has one layer, so the other rows matter only as keys and values


class MtpHead:
    def __init__(self, target):
        assert target.config["mtp_num_hidden_layers"] == 1
        self.target = target
        self.module = target.checkpoint.child("mtp")

    def hidden_from(self, activations):
        return activations.hidden

    def step(self, hidden, next_tokens):
        """The last row's logits, and the vector that it hands on: the one after `mtp.norm`."""
        head = self.module
        embedded = head.norm("pre_fc_norm_embedding", self.target.embedding[next_tokens])
        x = head.linear("fc", np.hstack([embedded, head.norm("pre_fc_norm_hidden", hidden)]))
        output = head.norm("norm", decoder_layer(head.child("layers.0"), "full_attention", x, LAST_ROW)[0])
        return self.target.lm_head @ output, output


def default_taps(num_layers):
    """The layers whose inputs an EAGLE-3 head reads when its config names none."""
    return [2, num_layers // 2, num_layers - 3]


def eagle3_taps(config, num_layers):
    """Indices into `Activations.layer_inputs`."""
    key = "eagle_aux_hidden_state_layer_ids"
    if config.get(key):  # speculators and vLLM name the layer that a vector enters
        taps = config[key]
    elif config.get("eagle_config", {}).get(key):  # SpecForge and SGLang name the layer that it leaves
        taps = [layer + 1 for layer in config["eagle_config"][key]]
    else:
        taps = default_taps(num_layers)
    assert len(set(taps)) == 3 and all(0 <= tap <= num_layers for tap in taps), f"unusable taps {taps}"
    return sorted(taps)  # the engines collect them as the layers run, whatever the listed order


class Eagle3Head:
    def __init__(self, target, folder):
        config, tensors = read_config(folder), read_tensors(folder)
        self.module = Module(config.get("transformer_layer_config", config), tensors)
        self.layer = self.module.child("midlayer" if "midlayer.hidden_norm.weight" in tensors else "layers.0")
        self.norm_before_residual = config.get("norm_before_residual", False)
        self.taps = eagle3_taps(config, target.num_layers)
        self.embedding = tensors.get("embed_tokens.weight", target.embedding)
        self.target_ids = np.arange(len(tensors["lm_head.weight"])) + tensors.get("d2t", 0)

    def hidden_from(self, activations):
        return self.module.linear("fc", np.hstack([activations.layer_inputs[tap] for tap in self.taps]))

    def step(self, hidden, next_tokens):
        """The last row's logits over the target's ids, and the vector it hands on: the one before `norm`."""
        layer = self.layer
        normed = layer.norm("hidden_norm", hidden)
        x = np.hstack([layer.norm("input_layernorm", self.embedding[next_tokens]), normed])
        residual = normed if self.norm_before_residual else hidden
        output = add_mlp(layer, residual[LAST_ROW] + attention(layer.child("self_attn"), x, LAST_ROW))[0]
        logits = np.full(len(self.embedding), -np.inf)
        logits[self.target_ids] = self.module.linear("lm_head", self.module.norm("norm", output))
        return logits, output


def chain_logits(head, hidden, next_tokens, k):
    """`[k, vocabulary]`: the logits behind each of k greedy drafts."""
    chain = []
    for _ in range(k):
        logits, own_hidden = head.step(hidden, next_tokens)
        chain.append(logits)
        hidden, next_tokens = np.vstack([hidden, own_hidden]), [*next_tokens, logits.argmax()]
    return np.array(chain)


def draft_logits(target, head, tokens, k, lengths) -> dict[int, np.ndarray]:
    """For each n, the chain after `tokens[:n]`, of which the target has computed all but the last."""
    tokens, lengths = list(tokens), list(lengths)
    assert all(2 <= n <= len(tokens) for n in lengths), lengths
    hidden = head.hidden_from(target.forward(tokens))  # causal, so its prefixes serve every length
    return {n: chain_logits(head, hidden[: n - 1], tokens[1:n], k) for n in lengths}


def greedy_drafts(target, head, tokens, k, lengths) -> dict[int, list[int]]:
    chains = draft_logits(target, head, tokens, k, lengths)
    return {n: logits.argmax(axis=-1).tolist() for n, logits in chains.items()}


def mtp_drafts(folder, tokens, k, lengths) -> dict[int, list[int]]:
    target = Target(folder)
    return greedy_drafts(target, MtpHead(target), tokens, k, lengths)


def eagle3_drafts(target_folder, head_folder, tokens, k, lengths) -> dict[int, list[int]]:
    target = Target(target_folder)
    return greedy_drafts(target, Eagle3Head(target, head_folder), tokens, k, lengths)
