"""Llama and its look-alikes, such as SmolLM2: attention alone."""

from hybridserve.models.config import AttentionConfig, ModelConfig, Settings, common_fields

BODY_PREFIXES = ("model.",)
UNUSED_TENSORS = r".*\.rotary_emb\.inv_freq"


def read_config(settings: Settings) -> ModelConfig:
    heads = settings.size("num_attention_heads")
    head_dim = settings.size("head_dim", settings.size("hidden_size") // heads)
    attention = AttentionConfig(
        heads=heads,
        kv_heads=settings.size("num_key_value_heads", heads),
        head_dim=head_dim,
        rope=settings.rope(head_dim),
        bias=settings.get("attention_bias", False),
    )
    return ModelConfig(
        family="llama",
        mixers=(attention,) * settings.size("num_hidden_layers"),
        norm_offset=0.0,
        mlp_bias=settings.get("mlp_bias", False),
        **common_fields(settings),
    )
