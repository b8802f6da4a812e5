"""Times a k=1 MTP step at batch 1, beside a plain step and the draft's own weight reads.

Usage: python -m scripts.bench_draft_cost [MODEL_OR_PRESET]

The three take turns, so that a machine's drift reaches them alike.
"""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp
from flax import nnx

from hybridserve import LLM
from hybridserve.models.layers.linear import Linear
from hybridserve.models.model import Model
from hybridserve.pallas_kernels.common.xla_support import product
from hybridserve.tools.bench.engine import DECODE_CONTEXT, TOKEN_IDS, pace_of
from hybridserve.tools.presets import model_or_preset

PROMPT = list(TOKEN_IDS[:DECODE_CONTEXT])


def step_seconds(llm: LLM, tokens: int) -> float:
    pace = pace_of(llm, [PROMPT], tokens, repeats=1)
    return pace.seconds_per_token * pace.tokens_per_step


@jax.jit
def read_draft_weights(model: Model, scale: jax.Array) -> list[jax.Array]:
    """One row through each of the head's matrices, and through the output head."""
    layers = [node for _, node in nnx.iter_graph(model.drafter) if isinstance(node, Linear)]
    matrices = [layer.kernel[...] for layer in (*layers, model.target.head or model.target.embedding)]
    return [product("ti,oi->to", jnp.full((1, m.shape[1]), scale, m.dtype), m) for m in matrices]


def read_seconds(model: Model, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        jax.block_until_ready(read_draft_weights(model, jnp.float32(0.5)))
    return (time.perf_counter() - start) / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="qwen3.5-0.8b")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    with model_or_preset(args.model) as (source, overrides):
        options = {
            "max_num_seqs": 1,
            "max_num_batched_tokens": 16,
            "kv_cache_memory_bytes": 256 << 20,
            **overrides,
        }
        with (
            LLM(source, **options) as plain,
            LLM(source, **options, speculative_config={"method": "mtp"}) as mtp,
        ):
            _compiling, *rounds = [
                (
                    step_seconds(plain, args.tokens),
                    read_seconds(mtp._engine.executor.model, args.tokens),
                    step_seconds(mtp, args.tokens),
                )
                for _ in range(1 + args.rounds)
            ]
    for name, times in zip(
        ("plain step", "draft's weight reads", "k=1 step"), zip(*rounds, strict=True), strict=True
    ):
        print(f"{name:<28}{1000 * statistics.median(times):9.1f} ms")
    cost = statistics.median(step / plain_step for plain_step, _, step in rounds)
    over_both = statistics.median(step / (plain_step + reads) for plain_step, reads, step in rounds)
    print(f"{'k=1 over the first two':<28}{over_both:9.3f} x")
    print(f"{'break-even acceptance':<28}{cost - 1:9.1%}")


if __name__ == "__main__":
    main()
