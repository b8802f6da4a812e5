"""Falcon-H1: Mamba-2 and attention side by side in every layer, with many fixed multipliers."""

from hybridserve.models.config import ModelConfig
from hybridserve.models.families import common
from hybridserve.models.parts import LayerConfig, MlpConfig
from hybridserve.models.settings import Settings

BODY_PREFIXES = ("model.",)
UNUSED_TENSORS = r".*\.rotary_emb\.inv_freq"


def read_config(settings: Settings) -> ModelConfig:
    def gain(of: str) -> float:
        return settings.number(f"{of}_multiplier", 1.0)

    for key in "attention_bias", "mamba_proj_bias", "projectors_bias":  # inputs' gains go on the outputs
        settings.require(key, False)
    common.require_whole_rope(settings)
    into = gain("attention_in")
    attention = common.attention(settings, gains=(into, into * gain("key"), into, gain("attention_out")))
    norm = "before gate" if settings.get("mamba_norm_before_gate", True) else "after gate"
    mamba = common.mamba(
        settings,
        settings.optional_size("mamba_d_ssm"),
        norm=norm if settings.get("mamba_rms_norm", False) else None,
        input_gains=tuple(
            gain("ssm_in") * factor for factor in settings.numbers("ssm_multipliers", (1.0,) * 5)
        ),
        output_gain=gain("ssm_out"),
    )
    gate, down = settings.numbers("mlp_multipliers", (1.0, 1.0))
    size, bias = settings.size("intermediate_size"), settings.get("mlp_bias", False)
    mlp = MlpConfig(size, bias=bias, gains=(gate, down), name="feed_forward")
    layer = LayerConfig((mamba, attention), mlp, ("input_layernorm", "pre_ff_layernorm"))
    return ModelConfig(
        family="falcon_h1",
        layers=(layer,) * settings.size("num_hidden_layers"),
        final_norm_name="final_layernorm",
        embedding_gain=gain("embedding"),
        logit_gain=gain("lm_head"),
        **common.common_fields(settings, eps=1e-5),
    )
