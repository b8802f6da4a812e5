"""Time only the weight matmuls of a dense Qwen3.5 config, as plain bfloat16 einsums in XLA.

Usage: python -m scripts.peers.time_xla_matmuls CONFIG_JSON      (needs jax)
Prints tokens per second as JSON: a yardstick for a JAX engine that writes its matmuls this way.
"""

import functools
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp

from scripts.peers.random_model import Config, random_bfloat16, read_config
from scripts.peers.workload import BATCH_SIZES, PREFILL_TOKENS, Rates, best_seconds, timing_parser


def block_widths(config: Config) -> list[tuple[int, int]]:
    """For each mixer and MLP, the width that it projects up to and the width that it projects down from."""
    mlp = config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    linear_keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    mixers = {
        "full_attention": (2 * (queries + keys), queries),
        "linear_attention": (2 * (linear_keys + values), values),
    }
    return [widths for kind in config["layer_types"] for widths in (mixers[kind], (2 * mlp, mlp))]


def project(x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.einsum("ti,oi->to", x.astype(weight.dtype), weight, preferred_element_type=jnp.float32)


@jax.jit(static_argnames="logit_rows")
def forward(
    blocks: list[tuple[jax.Array, jax.Array]], head: jax.Array, x: jax.Array, logit_rows: int
) -> jax.Array:
    for up, down in blocks:
        wide, width = project(x, up), down.shape[1]
        x += project(jnp.tanh(wide[:, :width]) * wide[:, -width:], down)
    return project(x[-logit_rows:], head)


def matmuls(config: Config) -> Callable[[int, int], None]:
    """Returns what runs the model's matmuls on some tokens, and its head on the last few of them."""
    hidden = config["hidden_size"]
    blocks = jax.device_put(
        [(random_bfloat16(up, hidden), random_bfloat16(hidden, down)) for up, down in block_widths(config)]
    )
    head = jax.device_put(random_bfloat16(config["vocab_size"], hidden))

    def run(tokens: int, logit_rows: int) -> None:
        forward(blocks, head, jnp.ones((tokens, hidden)), logit_rows).block_until_ready()

    return run


def measure(config: Config, repeats: int) -> Rates:
    run = matmuls(config)

    def rate(tokens: int, logit_rows: int) -> float:
        step = functools.partial(run, tokens, logit_rows)
        step()  # compiles
        return tokens / best_seconds(step, repeats)

    return Rates(
        f"jax {jax.__version__}",
        rate(PREFILL_TOKENS, 1),
        {batch: rate(batch, batch) for batch in BATCH_SIZES},
    )


def main() -> None:
    parser = timing_parser(__doc__)
    parser.add_argument("config", type=Path)
    args = parser.parse_args()
    print(measure(read_config(args.config), args.repeats).to_json())


if __name__ == "__main__":
    main()
