"""The gated delta rule and KDA as flash-linear-attention has them, and Mamba-2 as mamba_ssm has it."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hybridserve.ops import backends, chunked
from hybridserve.ops.arguments import Sizes, require_one_type
from hybridserve.ops.backends import KernelsOption
from hybridserve.pallas_kernels import recurrent_prefill
from hybridserve.pallas_kernels.common.conv_inputs import L2_EPS
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.pallas_kernels.common.shapes import RecurrentShape, Rule
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.pallas_kernels.common.xla_projection import silu_gated

_LEAST_LOG_DECAY = -40.0
"""This erases a state already. A chunk's decays are summed, so a far lower one would swamp the others."""


def gated_delta_rule(
    q: Float[Array, "batch length key_heads key_dim"],
    k: Float[Array, "batch length key_heads key_dim"],
    v: Float[Array, "batch length heads value_dim"],
    g: Float[Array, "batch length heads"],
    beta: Float[Array, "batch length heads"],
    *,
    scale: float | None = None,
    initial_state: Float[Array, "batch heads key_dim value_dim"] | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    kernels: KernelsOption = "auto",
) -> tuple[
    Float[Array, "batch length heads value_dim"], Float[Array, "batch heads key_dim value_dim"] | None
]:
    """flash-linear-attention's `chunk_gated_delta_rule`. Returns the output, and the final state or None.

    At each token, S *= exp(g), then S += beta * outer(k, v - k @ S), and the output is scale * q @ S.
    `g` is at most 0, and -inf resets the state. `scale` is by default key_dim ** -0.5. Consecutive heads
    share a key head. The final state is in float32.
    """
    state, out = _delta("delta", q, k, v, g, beta, scale, initial_state, use_qk_l2norm_in_kernel, kernels)
    return out, state if output_final_state else None


def kda(
    q: Float[Array, "batch length key_heads key_dim"],
    k: Float[Array, "batch length key_heads key_dim"],
    v: Float[Array, "batch length heads value_dim"],
    g: Float[Array, "batch length heads key_dim"],
    beta: Float[Array, "batch length heads"],
    *,
    scale: float | None = None,
    initial_state: Float[Array, "batch heads key_dim value_dim"] | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    kernels: KernelsOption = "auto",
) -> tuple[
    Float[Array, "batch length heads value_dim"], Float[Array, "batch heads key_dim value_dim"] | None
]:
    """flash-linear-attention's `chunk_kda`: `gated_delta_rule` with a decay for each key channel."""
    state, out = _delta("kda", q, k, v, g, beta, scale, initial_state, use_qk_l2norm_in_kernel, kernels)
    return out, state if output_final_state else None


def mamba2(
    x: Float[Array, "batch length heads head_dim"],
    dt: Float[Array, "batch length heads"],
    A: Float[Array, "heads"],
    B: Float[Array, "batch length groups state_dim"],
    C: Float[Array, "batch length groups state_dim"],
    *,
    D: Float[Array, "heads"] | Float[Array, "heads head_dim"] | None = None,
    z: Float[Array, "batch length heads head_dim"] | None = None,
    dt_bias: Float[Array, "heads"] | None = None,
    initial_states: Float[Array, "batch heads head_dim state_dim"] | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    kernels: KernelsOption = "auto",
) -> (
    Float[Array, "batch length heads head_dim"]
    | tuple[Float[Array, "batch length heads head_dim"], Float[Array, "batch heads head_dim state_dim"]]
):
    """mamba_ssm's `mamba_chunk_scan_combined`. With `return_final_states` it returns those too, in float32.

    `dt` gets its bias, its softplus and its limits, in that order. Then at each token,
    S = exp(dt * A) * S + dt * outer(x, B), and the output is (S @ C + D * x) * silu(z). `A` is at most 0.
    """
    sizes = Sizes()
    sizes.check("x", x, "batch length heads head_dim")
    sizes.check("dt", dt, "batch length heads")
    sizes.check("A", A, "heads")
    sizes.check("B", B, "batch length groups state_dim")
    sizes.check("C", C, "batch length groups state_dim")
    sizes.check_optional("D", D, "heads head_dim" if getattr(D, "ndim", 1) > 1 else "heads")
    sizes.check_optional("z", z, "batch length heads head_dim")
    sizes.check_optional("dt_bias", dt_bias, "heads")
    sizes.check_optional("initial_states", initial_states, "batch heads head_dim state_dim")
    sizes.check_multiple("heads", "groups")
    require_one_type(x=x, B=B, C=C)

    x, dt = jnp.asarray(x), jnp.asarray(dt, jnp.float32)
    dt = dt if dt_bias is None else dt + dt_bias
    dt = jnp.clip(jax.nn.softplus(dt) if dt_softplus else dt, *dt_limit)
    written = (x * dt[..., None]).astype(x.dtype)
    state, out = _recur("mamba2", kernels, initial_states, C, B, written, dt * A, None)
    out = out if D is None else (out + x * D.reshape(len(D), -1).astype(jnp.float32)).astype(x.dtype)
    out = out if z is None else silu_gated(out, z)
    return (out, state) if return_final_states else out


def _delta(
    rule: Rule,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    scale: float | None,
    initial_state: Array | None,
    normalise: bool,
    kernels: KernelsOption,
) -> tuple[Array, Array]:
    sizes = Sizes()
    sizes.check("q", q, "batch length key_heads key_dim")
    sizes.check("k", k, "batch length key_heads key_dim")
    sizes.check("v", v, "batch length heads value_dim")
    sizes.check("g", g, "batch length heads key_dim" if rule == "kda" else "batch length heads")
    sizes.check("beta", beta, "batch length heads")
    sizes.check_optional("initial_state", initial_state, "batch heads key_dim value_dim")
    sizes.check_multiple("heads", "key_heads")
    require_one_type(q=q, k=k, v=v)

    v, (q, k) = jnp.asarray(v), (jnp.asarray(x, jnp.float32) for x in (q, k))
    if normalise:
        q, k = (x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + L2_EPS) for x in (q, k))
    q = q * (sizes["key_dim"] ** -0.5 if scale is None else scale)
    if rule == "kda":  # its kernels take no shared keys
        q, k = (jnp.repeat(x, sizes["heads"] // sizes["key_heads"], axis=2) for x in (q, k))
    start = None if initial_state is None else initial_state.swapaxes(2, 3)
    state, out = _recur(rule, kernels, start, q.astype(v.dtype), k.astype(v.dtype), v, g, beta)
    return state.swapaxes(2, 3), out


def _recur(
    rule: Rule,
    kernels: KernelsOption,
    state: Array | None,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array | None,
) -> tuple[chunked.State, Array]:
    """Takes `chunked.recurrence`'s arguments."""
    (_, _, key_heads, key_dim), (batch, _, heads, value_dim) = k.shape, v.shape
    shape = RecurrentShape(key_heads, heads, key_dim, value_dim, v.dtype.name, rule=rule)
    backend = backends.backend_for(recurrent_prefill.OP, shape, kernels)
    state = jnp.zeros((batch, *shape.state), jnp.float32) if state is None else state
    state, g, beta = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), (state, g, beta))
    g = jnp.maximum(g, _LEAST_LOG_DECAY)
    run = chunked.recurrence if backend == backends.XLA else functools.partial(_with_kernel, backend)
    result: tuple[Array, Array] = run(state, q, k, v, g, beta)
    return result


@functools.partial(jax.jit, static_argnums=0)
def _with_kernel(backend: Backend, *arrays: Array | None) -> tuple[Array, Array]:
    def kernel(state: Array, q: Array, *others: Array | None) -> tuple[Array, Array]:
        (batch, length), inputs = q.shape[:2], jax.tree.map(backends.packed, (q, *others))
        places = backends.prefill_rows(batch, length), backends.slots_in_place(batch, len(inputs[0]))
        pool, out = recurrent_prefill.OP.in_a_step(backend)(StatePool.dense(state), *inputs, *places)
        return pool.pages, backends.unpacked(out, batch, length)

    result: tuple[Array, Array] = backends.with_gradient_of(chunked.recurrence, kernel)(*arrays)
    return result
