"""The models that are checked and timed, with random weights. Ops and their shapes come from these."""

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from hybridserve import LLM
from hybridserve.models.config import ModelConfig
from hybridserve.models.families import read_config
from hybridserve.options import EngineOptions
from hybridserve.pallas_kernels.common.dispatch import KernelChoice, Use
from hybridserve.setup.model import abstract_model
from hybridserve.tools.plan.compiled import compiler_for
from hybridserve.tools.plan.fit import make_plan
from hybridserve.tools.presets import PRESETS
from scripts.device.machine import Machine
from tests.recorded import FIXTURES

SMALL, DENSE, EXPERTS = "qwen3.5-4b", "qwen3.5-9b", "qwen3.5-35b-a3b-fp8"
LARGE, LARGE_INT4 = "qwen3.5-27b", "qwen3.5-27b-int4"
FOUR_BIT = LARGE_INT4, "qwen3.6-27b-nvfp4", "qwen3.5-35b-a3b-gptq-int4", "qwen3.6-35b-a3b-nvfp4"
_MATMULS = "grouped_matmul", "grouped_mlp"
_WITH_MMA_FORMS = "paged_attention", "latent_attention", "page_write", "recurrent_prefill", *_MATMULS
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
SMALL_VOCABULARY = 4096

_TINY = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "head_dim": 64,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
_REAL_WIDTHS = {
    "kimi_linear": {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "num_experts": 256,
        "num_experts_per_token": 8,
        "moe_intermediate_size": 1024,
        "linear_attn_config": {"full_attn_layers": [4, 6], "kda_layers": [1, 2, 3, 5]}
        | {"head_dim": 128, "num_heads": 32, "short_conv_kernel_size": 4},
    },
    "nemotron_h": {
        "hidden_size": 2688,
        "intermediate_size": 1856,
        "num_attention_heads": 32,
        "head_dim": 128,
        "mamba_num_heads": 64,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "ssm_state_size": 128,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
    },
}
"""They turn the tests' tiny models into layers as wide as Kimi Linear's and Nemotron 3 Nano's."""


class Subject(NamedTuple):
    name: str
    settings: dict[str, Any]
    """Its config.json."""
    keywords: dict[str, Any]
    """The engine's options."""

    @property
    def config(self) -> ModelConfig:
        return read_config(self.settings)

    @property
    def options(self) -> EngineOptions:
        return EngineOptions(**self.keywords)

    def uses(self) -> list[Use]:
        platform = "tpu" if jax.default_backend() == "tpu" else "gpu"  # a rehearsal has a GPU's pages
        return abstract_model(self.config, self.options, platform).ops()

    def shallow(self, layers: int) -> "Subject":
        """With at most that many layers."""
        kinds = self.settings["layer_types"][:layers]
        return self._replace(settings=self.settings | {"num_hidden_layers": len(kinds), "layer_types": kinds})

    @contextlib.contextmanager
    def engine(self) -> Iterator[LLM]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(self.settings))
            with LLM(folder, load_format="dummy", **self.keywords) as llm:
                yield llm

    def compile_engine(self, machine: Machine) -> None:
        """What an absent chip does in place of `engine`."""
        assert machine.absent
        if refusal := (plan := make_plan(self.config, self.options, machine.absent)).refusal:
            raise ValueError(refusal)
        compiler, _ = compiler_for(plan)
        for name, variant in compiler.everything():
            compiler.program(name, *variant)


def preset(machine: Machine, name: str, **keywords: Any) -> Subject:
    settings = PRESETS[name]
    if machine.tiny:
        settings = settings | {key: size for key, size in _TINY.items() if key in settings}
        keywords |= {"max_num_seqs": min(keywords.get("max_num_seqs", 4), 4), "max_num_batched_tokens": 16}
        keywords |= {"kv_cache_memory_bytes": 16 << 20}
    return Subject(name + " with MTP" * ("speculative_config" in keywords), settings, keywords)


def few_layers(machine: Machine, name: str, layers: int, **keywords: Any) -> Subject:
    """The first layers of a preset, with a small vocabulary."""
    subject = preset(machine, name, **keywords).shallow(layers)
    return subject._replace(settings=subject.settings | {"vocab_size": SMALL_VOCABULARY})


def qwen_uses(machine: Machine) -> list[Use]:
    """The ops of the three models that have targets, and then those that drafts add."""
    models = [few_layers(machine, name, 4) for name in (SMALL, EXPERTS, DENSE)]
    uses = [use for model in (*models, few_layers(machine, SMALL, 4, **MTP)) for use in model.uses()]
    return _one_shape_each(uses) if machine.tiny else uses


def other_uses(machine: Machine, **keywords: Any) -> list[Use]:
    """One shape of each op of int8 weights, of bfloat16 experts, and of the other kinds of mixer."""
    models = [
        few_layers(machine, SMALL, 4, quantization="int8"),
        few_layers(machine, EXPERTS.removesuffix("-fp8"), 4),
    ]
    for family, widths in _REAL_WIDTHS.items():
        settings = json.loads((FIXTURES / family / "config.json").read_text()) | widths
        models.append(Subject(family, settings, keywords))
    return [] if machine.tiny else [use for model in models for use in _one_shape_each(model.uses())]


def four_bit_uses(machine: Machine) -> list[Use]:
    """The matmuls of the models with 4-bit weights."""
    uses = [
        use for name in FOUR_BIT for use in few_layers(machine, name, 4).uses() if use[0].name in _MATMULS
    ]
    return _one_shape_each(uses) if machine.tiny else uses


def mma_uses(machine: Machine) -> list[Use]:
    """The ops that multiply or convert otherwise on the other generations of GPU than on Hopper."""
    fp8_cache = few_layers(machine, LARGE, 4, kv_cache_dtype="fp8").uses()
    uses = [*qwen_uses(machine), *fp8_cache, *_one_shape_each(four_bit_uses(machine)), *other_uses(machine)]
    uses = [use for use in uses if use[0].name in _WITH_MMA_FORMS]
    return _one_shape_each(uses) if machine.tiny else uses


def portable_choices(machine: Machine) -> list[KernelChoice]:
    return [*machine.kernels(four_bit_uses(machine)).choices, *machine.mma_kernels(mma_uses(machine))]


def _one_shape_each(uses: list[Use]) -> list[Use]:
    first: dict[str, Use] = {}
    for op, shape in uses:
        first.setdefault(op.name, (op, shape))
    return list(first.values())


def label_of(choice: KernelChoice) -> str:
    """The op, and the values that tell its shape from others."""

    def values(shape: Any) -> Iterator[str]:
        for field in dataclasses.fields(shape):
            value = getattr(shape, field.name)
            if field.name in ("page", "parts") or value in (field.default, "bfloat16", None):
                continue
            if dataclasses.is_dataclass(value):
                yield f"({' '.join(values(value))})"
            else:
                unnamed = field.default is dataclasses.MISSING or isinstance(value, str)
                yield field.name if value is True else str(value) if unnamed else f"{field.name}={value}"

    return " ".join([choice.op.name, *values(choice.shape)])


def backends_of(llm: LLM) -> str:
    """Names the engine's back ends. It raises if a kernel failed its check, which XLA would then hide."""
    choices = llm._engine.executor.kernels.choices
    if failed := [f"{label_of(choice)}: {choice.reason}" for choice in choices if choice.failed_check]:
        raise AssertionError("; ".join(failed))
    return ", ".join(dict.fromkeys(f"{choice.op.name}={choice.backend}" for choice in choices))
