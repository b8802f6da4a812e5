"""Each format's config gives each module its scheme, wherever it is kept, or is refused by name."""

import json

import pytest

from hybridserve.models import quantisation
from hybridserve.models.checkpoint import fingerprint
from hybridserve.models.checkpoint.files import read_model_config
from hybridserve.models.checkpoint.stamps import stamp_of
from hybridserve.models.config import Formats
from hybridserve.models.families import read_config
from hybridserve.models.quantisation.scheme import E2M1, FP8, UINT4
from hybridserve.options import EngineOptions
from hybridserve.setup.model import abstract_model, formats_for
from hybridserve.tools.presets import PRESETS
from tests.models.quantisation.packing import AWQ, GPTQ, INT4, NVFP4, compressed

LAYER, BODIES = "model.language_model.layers", ("model.language_model.", "model.")
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": True}
BY_CHANNEL = {"type": "float", "num_bits": 8, "strategy": "channel"}
BY_16 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
BASE = PRESETS["qwen3.5-35b-a3b"] | {"num_hidden_layers": 4, "layer_types": None}


def scheme_of(config, module):
    """The type and group size of a module, which is in a layer if its name starts with a number."""
    formats = Formats("float32", "float32", 16, quantisation=quantisation.read(config), bodies=BODIES)
    scheme = formats.scheme("{body}layers." * module[0].isdigit() + module)
    return scheme and (scheme.dtype, scheme.block and scheme.block[1])


RULES = {
    "modelopt-wildcards": (
        NVFP4 | {"ignore": ["lm_head", f"{LAYER}.0.linear_attn*", "*.shared_expert.*", "mlp.gate", "mtp*"]},
        dict.fromkeys(("lm_head", "0.linear_attn.out_proj", "1.mlp.shared_expert.up_proj", "mtp.fc"))
        | dict.fromkeys(("10.linear_attn.out_proj", "0.mlp.gate_proj"), (E2M1, 16)),
    ),
    "modelopt-mixed": (
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {
                f"{LAYER}.1.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
                "model.layers.1.self_attn.q_proj": {"quant_algo": "FP8"},
            },
        },
        {"1.mlp.experts.0.up_proj": (E2M1, 16), "1.self_attn.q_proj": (FP8, None)}
        | dict.fromkeys(("11.mlp.experts.0.up_proj", "1.self_attn.k_proj", "lm_head")),
    ),
    "compressed-overlaps": (
        {
            "quant_method": "compressed-tensors",
            "format": "mixed-precision",
            "config_groups": {
                "rest": {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4, "group_size": 64}},
                "mlps": {"targets": [r"re:.*mlp\.\w+_proj$", f"{LAYER}.7.mlp.up_proj"], "weights": BY_16},
                "last": {"targets": [r"re:.*layers\.7\.mlp"], "weights": BY_CHANNEL},
            },
            "ignore": [f"{LAYER}.0.linear_attn", f"{LAYER}.0.linear_attn.in_proj_a", "re:mtp", "re:layers"],
        },
        {"6.mlp.gate_proj": (E2M1, 16), "7.mlp.gate_proj": (FP8, None), "7.mlp.up_proj": (E2M1, 16)}
        | {"0.linear_attn.out_proj": (UINT4, 64), "lm_head": (UINT4, 64)}
        | dict.fromkeys(("0.linear_attn.in_proj_a", "mtp.fc", "model.embed_tokens")),
    ),
    "gptq-dynamic": (
        GPTQ
        | {"lm_head": False}
        | {
            "dynamic": {
                "lm_head": {},
                r"+:.*\.1\.self_attn": {"group_size": 64},
                "-:.*attn.*": {},
                "-:mlp": {},
            }
        },
        {"lm_head": None, "1.self_attn.q_proj": (UINT4, 64), "2.self_attn.q_proj": None}
        | {"2.mlp.up_proj": (UINT4, 32)},
    ),
    "awq-substrings": (
        AWQ | {"modules_to_not_convert": ["attn", "model.layers.0."]},
        {
            "0.mlp.up_proj": None,
            "1.self_attn.q_proj": None,
            "10.mlp.up_proj": (UINT4, 32),
            "lm_head": (UINT4, 32),
        },
    ),
    "auto-round": (
        AUTO_ROUND
        | {"block_name_to_quantize": "model.language_model.layers,mtp.layers"}
        | {
            "extra_config": {
                ".*shared_expert.*": {"bits": 16, "data_type": "fp"},
                f"{LAYER}.1.mlp.shared_expert.up_proj": {"group_size": 32},
                "in_proj_a": {"bits": 16},
                "lm_head": {"bits": 4, "group_size": 64},
            }
        },
        {"1.mlp.shared_expert.up_proj": (UINT4, 32), "lm_head": (UINT4, 64)}
        | dict.fromkeys(("0.linear_attn.out_proj", "mtp.layers.0.mlp.up_proj"), (UINT4, 128))
        | dict.fromkeys(("1.mlp.shared_expert.down_proj", "0.linear_attn.in_proj_a", "mtp.fc")),
    ),
}


@pytest.mark.parametrize("name", RULES)
def test_each_module_gets_the_scheme_that_its_formats_rules_give(name):
    config, expected = RULES[name]
    assert {module: scheme_of(config, module) for module in expected} == expected


def mixed(**layers):
    return NVFP4 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("gptq", "quantization_config must be a JSON object"),
        ({"quant_method": "mxfp4"}, "quant_method is 'mxfp4'.*the formats are fp8, modelopt"),
        ({"load_in_4bit": True}, "has no quant_method"),
        (NVFP4 | {"quant_algo": "W4A8_AWQ"}, "quant_algo is 'W4A8_AWQ'"),
        (NVFP4 | {"group_size": 32}, "group_size is 32"),
        (NVFP4 | {"ignore": "lm_head"}, "ignore must be a list of names"),
        (mixed(), "has no quantized_layers"),
        (mixed(lm_head={"quant_algo": "MXFP8"}), "quantized_layers.lm_head.quant_algo is 'MXFP8'"),
        (mixed(**{f"{LAYER}.1.mlp.experts.0.up_proj": NVFP4}), "layers.1.mlp.experts, gate_proj and up_proj"),
        (INT4 | {"format": "marlin-24"}, "format is 'marlin-24'"),
        (INT4 | {"format": "float-quantized"}, "format is 'float-quantized'"),
        (INT4 | {"config_groups": {}}, "has no config_groups"),
        (INT4 | {"ignore": ["re:("]}, r"ignore has the invalid pattern '\('"),
        (INT4 | {"transform_config": {"config_groups": {"u": {}}}}, "sets transform_config"),
        (INT4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        (compressed(num_bits=8, strategy="channel", symmetric=False), "num_bits is 8.*must be symmetric"),
        (compressed(type="int", num_bits=4, group_size=32, actorder="group"), "actorder is 'group'"),
        (compressed(**BY_CHANNEL, symmetric=False), "symmetric is False"),
        (GPTQ | {"desc_act": True}, "desc_act is True"),
        (GPTQ | {"sym": "no"}, "sym is 'no'"),
        (GPTQ | {"group_size": 0}, "group_size is 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"dynamic": {"lm_head": {"bits": 8}}}, "dynamic.lm_head.bits is 8"),
        (AWQ | {"version": "gemv"}, "version is 'gemv'"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "'auto_round:llm_compressor'"),
        (AUTO_ROUND | {"extra_config": {"mlp.gate": {"bits": 3}}}, "extra_config.mlp.gate.bits is 3"),
        (AUTO_ROUND | {"bits": 8, "packing_format": "auto_round:auto_awq"}, "bits is 8"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(config, cause):
    with pytest.raises(ValueError, match=cause):
        abstract_model(read_config(BASE | {"quantization_config": config}), EngineOptions())


def saved(folder, config, **files):
    for name, content in {"config": BASE | config, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("file", "content", "same_as"),
    [
        ("hf_quant_config", {"producer": {}, "quantization": {"quant_algo": "NVFP4"}}, NVFP4),
        ("quantize_config", {"bits": 4, "group_size": 32, "sym": False, "lm_head": True}, GPTQ),
        (
            "quant_config",
            {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"},
            AWQ | {"lm_head": False},
        ),
    ],
)
def test_the_format_may_be_in_a_file_of_its_own(tmp_path, file, content, same_as):
    assert read_model_config(saved(tmp_path, {}, **{file: content})).quantisation == quantisation.read(
        same_as
    )


@pytest.mark.parametrize("nested", [False, True])
def test_the_other_file_adds_to_config_json(tmp_path, nested):
    given, side = {"quantization_config": NVFP4}, {"quant_algo": "W4A16_NVFP4", "kv_cache_quant_algo": "FP8"}
    folder = saved(
        tmp_path, {"text_config": given} if nested else given, hf_quant_config={"quantization": side}
    )
    config = read_model_config(folder)
    assert (config.quantisation, config.kv_scales) == (quantisation.read(NVFP4), "FP8")


@pytest.mark.parametrize(
    ("config", "key", "ours", "spelling", "theirs"),
    [
        (GPTQ, "checkpoint_format", "gptq", "checkpoint_format", "gptq_v2"),
        (GPTQ, "checkpoint_format", "gptq", "format", "gptq_v2"),
        (GPTQ, "bits", 4, "bits", 8),
        (GPTQ, "sym", False, "sym", True),
        (GPTQ, "desc_act", False, "desc_act", True),
        (AWQ, "group_size", 32, "q_group_size", 64),
        (NVFP4, "quant_algo", "NVFP4", "quant_algo", "FP8"),
    ],
)
def test_files_that_disagree_are_refused_until_an_override_settles_it(
    tmp_path, config, key, ours, spelling, theirs
):
    side = {name: value for name, value in config.items() if name != key} | {spelling: theirs}
    given = config | {key: ours}
    folder = saved(tmp_path, {"quantization_config": given}, quantize_config=side)
    for overrides in None, {"quantization_config": {"lm_head": True}}:
        with pytest.raises(
            ValueError, match=f"config.json sets {key} .* quantize_config.json sets {spelling}"
        ):
            read_model_config(folder, overrides)
    amendment = {"quantization_config": {key: ours}}
    for overrides in amendment, {"text_config": amendment}, {"quantization_config": given}:
        assert read_model_config(folder, overrides).quantisation == quantisation.read(given)


@pytest.mark.parametrize(
    ("config", "differences"),
    [
        (GPTQ | {"sym": True, "checkpoint_format": "gptq"}, {"checkpoint_format": "gptq_v2"}),
        (GPTQ | {"group_size": -1, "desc_act": False}, {"desc_act": True, "damp_percent": 0.1}),
        (AWQ | {"version": "gemm"}, {"version": "GEMM"}),
    ],
)
def test_files_may_differ_where_the_numbers_do_not(tmp_path, config, differences):
    folder = saved(tmp_path, {"quantization_config": config}, quantize_config=config | differences)
    assert read_model_config(folder).quantisation == quantisation.read(config)


def test_that_file_is_watched_and_is_part_of_the_tiers_key_if_it_counts(tmp_path):
    def key(config, version):
        folder = saved(tmp_path, config, quantize_config=GPTQ | {"checkpoint_format": version})
        return fingerprint.of_config(folder)

    assert key({}, "gptq") != key({}, "gptq_v2")
    in_fp8 = {"quantization_config": PRESETS["qwen3.5-35b-a3b-fp8"]["quantization_config"]}
    beside, stamp = key(in_fp8, "gptq"), stamp_of(tmp_path)
    (tmp_path / "quantize_config.json").unlink()
    assert fingerprint.of_config(tmp_path) == beside
    assert stamp_of(tmp_path) != stamp


def test_the_quantization_option_may_only_name_the_checkpoints_own_format():
    def chosen(config, option):
        config = read_config(BASE | {"quantization_config": config})
        return formats_for(config, EngineOptions(quantization=option)).quantisation.name

    assert (chosen(NVFP4, "modelopt_fp4"), chosen(GPTQ, "moe_wna16")) == ("modelopt", "gptq")
    for config, option, cause in (GPTQ, "awq", "in gptq already"), (None, "awq", "is not quantised"):
        with pytest.raises(ValueError, match=cause):
            chosen(config, option)
