"""Time transformers on a dense Qwen3.5 config's shapes, with random bfloat16 weights.

Usage: python -m scripts.peers.time_transformers CONFIG_JSON      (needs torch, transformers 5.27, ml_dtypes)
Prints tokens per second as JSON.
"""

import math
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3_5TextConfig
from transformers.initialization import no_init_weights
from transformers.modeling_outputs import CausalLMOutputWithPast

from scripts.peers.random_model import LOG_DECAY, Config, mrope_section, random_bfloat16, read_config
from scripts.peers.workload import (
    BATCH_SIZES,
    DECODE_CONTEXT,
    DECODE_STEPS,
    PREFILL_TOKENS,
    Rates,
    best_seconds,
    timing_parser,
    usable_cores,
)


def build_model(config: Config) -> PreTrainedModel:
    rope = config["rope_parameters"] | {"mrope_section": mrope_section(config)}
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(
            Qwen3_5TextConfig(**config | {"rope_parameters": rope}), dtype=torch.bfloat16
        )
    model.tie_weights()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.fill_(math.log(-LOG_DECAY))
        else:
            parameter.copy_(
                torch.from_numpy(random_bfloat16(*parameter.shape).view(np.int16)).view(torch.bfloat16)
            )
    return model.eval()


def prefill(model: PreTrainedModel, batch: int, length: int) -> CausalLMOutputWithPast:
    return model(torch.randint(model.config.vocab_size, (batch, length)), use_cache=True, logits_to_keep=1)


def decode_step(model: PreTrainedModel, last: CausalLMOutputWithPast) -> CausalLMOutputWithPast:
    return model(last.logits.argmax(-1), cache=last.cache, use_cache=True)


def decode_rate(model: PreTrainedModel, batch: int, repeats: int) -> float:
    """The context is filled once, and each repeat goes on from the last."""
    last = prefill(model, batch, DECODE_CONTEXT)

    def decode() -> None:
        nonlocal last
        for _ in range(DECODE_STEPS):
            last = decode_step(model, last)

    return batch * DECODE_STEPS / best_seconds(decode, repeats)


@torch.inference_mode()
def measure(config: Config, repeats: int) -> Rates:
    model = build_model(config)
    warm_up = decode_step(model, prefill(model, 1, 8))
    if not warm_up.logits.isfinite().all():
        raise RuntimeError("The random model's logits are not finite, so its timings would mean nothing.")
    return Rates(
        f"transformers {transformers.__version__}, torch {torch.__version__}",
        PREFILL_TOKENS / best_seconds(lambda: prefill(model, 1, PREFILL_TOKENS), repeats),
        {batch: decode_rate(model, batch, repeats) for batch in BATCH_SIZES},
    )


def main() -> None:
    parser = timing_parser(__doc__)
    parser.add_argument("config", type=Path)
    args = parser.parse_args()
    torch.set_num_threads(usable_cores())
    print(measure(read_config(args.config), args.repeats).to_json())


if __name__ == "__main__":
    main()
