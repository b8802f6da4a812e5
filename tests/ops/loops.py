"""The ops as their papers write them, a token at a time. They share no code with the package."""

import jax
import jax.numpy as jnp
import numpy as np


def _scan(step, state, *inputs):
    state, out = jax.lax.scan(step, state, [x.swapaxes(0, 1) for x in inputs])
    return out.swapaxes(0, 1), state


def delta_rule(q, k, v, g, beta, initial_state):
    """S = (I - beta k k') Diag(alpha) S + beta k v', from Kimi Linear. Gated DeltaNet has one alpha."""
    q, k = (x / jnp.sqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-6) for x in (q, k))
    q, k = (jnp.repeat(x, v.shape[2] // x.shape[2], axis=2) for x in (q, k))

    def step(state, token):
        q, k, v, alpha, beta = token
        forget = jnp.eye(k.shape[-1]) - jnp.einsum("bh,bhi,bhj->bhij", beta, k, k)
        state = forget @ (alpha[..., None] * state) + jnp.einsum("bh,bhk,bhv->bhkv", beta, k, v)
        return state, jnp.einsum("bhk,bhkv->bhv", q, state) / np.sqrt(k.shape[-1])

    return _scan(step, initial_state, q, k, v, jnp.exp(g).reshape(*beta.shape, -1), beta)


def mamba2(x, dt, A, B, C, D, z, dt_bias, initial_states):
    dt = jnp.clip(jax.nn.softplus(dt + dt_bias), 0.05, 2.0)
    B, C = (jnp.repeat(each, len(A) // each.shape[2], axis=2) for each in (B, C))

    def step(state, token):
        x, dt, B, C = token
        state = jnp.exp(dt * A)[..., None, None] * state + jnp.einsum("bh,bhp,bhn->bhpn", dt, x, B)
        return state, jnp.einsum("bhpn,bhn->bhp", state, C) + D[:, None] * x

    out, state = _scan(step, initial_states, x, dt, B, C)
    return out * jax.nn.silu(z), state


def causal_conv1d(x, weight, bias, initial_states):
    def step(state, token):
        window = jnp.concatenate([state, token[0][..., None]], axis=-1)
        return window[..., 1:], jax.nn.silu(jnp.sum(window * weight, axis=-1) + bias)

    return _scan(step, initial_states, x)


def paged_attention(q, kv_pages, block_table, cache_seqlens, scale):
    out, (_, length, heads, dim), page_size = np.zeros(q.shape), q.shape, kv_pages.shape[2]
    for row, token, head in np.ndindex(q.shape[:3]):
        seen = np.arange(cache_seqlens[row] - length + token + 1)
        kv_head = head * kv_pages.shape[1] // heads
        entries = kv_pages[block_table[row, seen // page_size], kv_head, seen % page_size].astype(np.float64)
        weights = np.exp(entries[:, :dim] @ q[row, token, head].astype(np.float64) * scale)
        out[row, token, head] = weights @ entries[:, dim:] / weights.sum()
    return out
