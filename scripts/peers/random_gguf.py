"""Writes a bfloat16 GGUF with a dense Qwen3.5 config's shapes and random weights.

The file has no tokenizer: it serves llama-bench and llama-batched-bench, for speed only.
"""

from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from scripts.peers.random_model import LOG_DECAY, Config, mrope_section, random_bfloat16

NamedTensors = Iterator[tuple[str, np.ndarray]]


def write_gguf(config: Config, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "qwen35")
    _add_metadata(writer, config)
    for name, tensor in _tensors(config):
        if tensor.dtype == np.float32:
            writer.add_tensor(name, tensor)
        else:
            writer.add_tensor(name, tensor.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_metadata(writer: gguf.GGUFWriter, config: Config) -> None:
    rope = config["rope_parameters"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*mrope_section(config), 0])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])
    writer.add_full_attention_interval(config["layer_types"].index("full_attention") + 1)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")


def _tensors(config: Config) -> NamedTensors:
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    yield "token_embd.weight", random_bfloat16(config["vocab_size"], hidden)
    if not config.get("tie_word_embeddings"):
        yield "output.weight", random_bfloat16(config["vocab_size"], hidden)
    yield "output_norm.weight", _filled(1, hidden)
    for index, kind in enumerate(config["layer_types"]):
        block = [
            ("attn_norm.weight", _filled(1, hidden)),
            ("post_attention_norm.weight", _filled(1, hidden)),
            ("ffn_gate.weight", random_bfloat16(mlp, hidden)),
            ("ffn_up.weight", random_bfloat16(mlp, hidden)),
            ("ffn_down.weight", random_bfloat16(hidden, mlp)),
            *(_attention(config) if kind == "full_attention" else _gated_delta(config)),
        ]
        yield from ((f"blk.{index}.{name}", tensor) for name, tensor in block)


def _attention(config: Config) -> NamedTensors:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    yield "attn_q.weight", random_bfloat16(2 * queries, hidden)  # with the output gate
    yield "attn_k.weight", random_bfloat16(keys, hidden)
    yield "attn_v.weight", random_bfloat16(keys, hidden)
    yield "attn_output.weight", random_bfloat16(hidden, queries)
    yield "attn_q_norm.weight", _filled(1, head)
    yield "attn_k_norm.weight", _filled(1, head)


def _gated_delta(config: Config) -> NamedTensors:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = heads * config["linear_value_head_dim"]
    yield "attn_qkv.weight", random_bfloat16(2 * keys + values, hidden)
    yield "attn_gate.weight", random_bfloat16(values, hidden)
    yield "ssm_alpha.weight", random_bfloat16(heads, hidden)
    yield "ssm_beta.weight", random_bfloat16(heads, hidden)
    yield "ssm_out.weight", random_bfloat16(hidden, values)
    yield "ssm_conv1d.weight", _filled(0.25, 2 * keys + values, config["linear_conv_kernel_dim"])
    yield "ssm_dt.bias", _filled(0, heads)
    yield "ssm_a", _filled(LOG_DECAY, heads)
    yield "ssm_norm.weight", _filled(1, config["linear_value_head_dim"])


def _filled(value: float, *shape: int) -> np.ndarray:
    return np.full(shape, value, np.float32)
