"""The public ops against plain loops, in XLA and on the interpreted kernels."""

import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hybridserve import ops
from hybridserve.ops import backends
from hybridserve.pallas_kernels.common.op import Op
from tests.ops import loops

TOLERANCES = {"float32": 2e-5, "bfloat16": 2e-2}
"""The kernels' own, as a share of the largest value."""
_DELTA = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
OPS = {
    "gated_delta_rule": (functools.partial(ops.gated_delta_rule, **_DELTA), loops.delta_rule),
    "kda": (functools.partial(ops.kda, **_DELTA), loops.delta_rule),
    "mamba2": (
        functools.partial(ops.mamba2, dt_softplus=True, dt_limit=(0.05, 2.0), return_final_states=True),
        loops.mamba2,
    ),
    "causal_conv1d": (
        functools.partial(ops.causal_conv1d, activation="silu", return_final_states=True),
        loops.causal_conv1d,
    ),
}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
exhaustive = functools.partial(pytest.param, marks=[pytest.mark.slow, pytest.mark.exhaustive])


def arrays_for(name, length=75, key_dim=32, value_dim=16):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    tokens, values = (2, length), (2, length, 4, value_dim)
    if name == "causal_conv1d":
        arrays = {"x": normal(*tokens, 256), "weight": normal(256, 4), "bias": normal(256)}
        return arrays | {"initial_states": normal(2, 256, 3)}
    # One head never decays, and one's inverse decay overflows within a chunk.
    rates, (q, k) = np.float32([0, 0.02, 0.5, 6]), normal(2, *tokens, 2, key_dim) + 0.5
    if name == "mamba2":
        arrays = {"x": normal(*values), "dt": normal(*tokens, 4), "A": -rates, "B": k, "C": q, "D": normal(4)}
        return arrays | {
            "z": normal(*values),
            "dt_bias": normal(4),
            "initial_states": normal(2, 4, value_dim, key_dim),
        }
    g = -rng.random((*tokens, 4, key_dim), np.float32) * rates[:, None]
    arrays = {"q": q, "k": k, "v": normal(*values), "g": g if name == "kda" else g[..., 0]}
    return arrays | {
        "beta": rng.random((*tokens, 4), np.float32),
        "initial_state": normal(2, 4, key_dim, value_dim),
    }


def in_type(arrays, dtype):
    activations = {*"qkvxBC", "kv_pages"}
    return {key: jnp.asarray(x, dtype) if key in activations else x for key, x in arrays.items()}


def assert_close(actual, expected, dtype="float32"):
    for (path, a), b in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        assert a.shape == b.shape, path
        error = np.abs(np.float32(a) - b).max() / np.abs(b).max()
        assert error <= TOLERANCES[dtype], (path, error)


def with_gradients(function, arrays):
    def loss(arrays):
        results = function(**arrays)
        return sum(jnp.sum(x * np.cos(np.arange(x.size)).reshape(x.shape)) for x in results), results

    return jax.jit(jax.grad(loss, has_aux=True))(arrays)


@pytest.fixture
def backends_run(monkeypatch):
    """The back ends of the engine's ops that are traced."""
    seen, in_a_step = [], Op.in_a_step
    monkeypatch.setattr(Op, "in_a_step", lambda op, b: seen.append(str(b)) or in_a_step(op, b))
    return seen


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        *((name, "auto") for name in OPS if name != "kda"),
        slow("kda", "auto"),
        *(slow(name, kernels) for name in OPS for kernels in ("gpu", "tpu")),
        *(exhaustive(name, "gpu-mma") for name in OPS),
    ],
)
def test_outputs_final_states_and_gradients_are_those_of_a_plain_loop(name, kernels, backends_run):
    (op, loop), arrays = OPS[name], arrays_for(name)
    assert_close(with_gradients(functools.partial(op, kernels=kernels), arrays), with_gradients(loop, arrays))
    assert {*backends_run} == (set() if kernels == "auto" else {f"{kernels} (interpreted)"})


@pytest.mark.parametrize(
    ("name", "kernels"),
    [slow("mamba2", "xla"), slow("gated_delta_rule", "tpu"), *(exhaustive(name, "gpu") for name in OPS)],
)
def test_bfloat16_gives_bfloat16(name, kernels):
    (op, loop), arrays = OPS[name], arrays_for(name, length=20)
    out, state = op(**in_type(arrays, "bfloat16"), kernels=kernels)
    assert out.dtype == "bfloat16" and state.dtype == ("bfloat16" if name == "causal_conv1d" else "float32")
    assert_close((out, state), loop(**arrays), "bfloat16")


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        *(slow(name, "xla") for name in OPS),
        slow("causal_conv1d", "tpu"),
        *(exhaustive(name, "gpu") for name in OPS),
        *(exhaustive(name, "tpu") for name in OPS if name != "causal_conv1d"),
    ],
)
def test_one_token_with_no_state_starts_from_zeros_under_vmap(name, kernels):
    (op, loop), arrays = OPS[name], arrays_for(name, length=1)
    (state,) = (key for key in arrays if key.startswith("initial_state"))
    zeros = {state: 0 * arrays.pop(state)}
    both = {key: np.stack([x, x / 2]) for key, x in arrays.items()}
    actual = jax.vmap(lambda arrays: op(**arrays, kernels=kernels))(both)
    assert_close(actual, jax.vmap(lambda arrays: loop(**arrays, **zeros))(both))


@pytest.mark.slow
def test_the_defaults_are_those_of_the_torch_libraries():
    q, k, v, g, beta, _ = arrays_for("gated_delta_rule", length=1).values()
    out, state = ops.gated_delta_rule(q, k, v, g, beta, scale=3.0)
    assert state is None
    assert_close(out, 3 * (np.repeat((q * k).sum(-1), 2, axis=2) * beta)[..., None] * v)
    assert_close(ops.mamba2(v, beta, -beta[0, 0], k, q), out / 3)
    x, weight, _, _ = arrays_for("causal_conv1d", length=1).values()
    assert_close(ops.causal_conv1d(x, weight, activation=None), x * weight[:, -1])


def attention_arrays(length):
    rng = np.random.default_rng(0)
    pages = rng.standard_normal((9, 2, 16, 128), np.float32)
    pages[0] = pages[7, :, 5:] = np.nan  # what no sequence has written
    return {
        "q": rng.standard_normal((3, length, 4, 64), np.float32),
        "kv_pages": pages,
        "block_table": np.array([[3, 7, -1], [8, 1, 5], [2, 4, 99]]),
        "cache_seqlens": np.array([21, 48, 19]),
    }


@pytest.mark.parametrize(
    ("length", "kernels"),
    [
        (19, "auto"),
        slow(1, "auto"),
        *(slow(length, kernels) for length in (1, 19) for kernels in ("gpu", "tpu")),
        *(exhaustive(length, "gpu-mma") for length in (1, 19)),
    ],
)
def test_paged_attention_is_a_softmax_over_each_sequences_pages(length, kernels):
    arrays = attention_arrays(length)
    assert_close(ops.paged_attention(**arrays, kernels=kernels), loops.paged_attention(**arrays, scale=1 / 8))


@pytest.mark.slow
def test_paged_attention_takes_a_scale_and_says_that_it_has_no_gradient():
    q, *others = attention_arrays(1).values()
    assert_close(ops.paged_attention(q, *others, scale=0.3), loops.paged_attention(q, *others, scale=0.3))
    with pytest.raises(NotImplementedError, match="has no gradient"):
        jax.grad(lambda q: ops.paged_attention(q, *others).sum())(q)


@pytest.mark.parametrize("lengths", [[33, 48, 19], [21, 49, 19], [21, 48, 18], [21, 48, 33]])
def test_a_sequence_outside_its_pages_is_an_error_or_under_jit_nan(lengths):
    arrays = attention_arrays(19)
    arrays["kv_pages"] = np.nan_to_num(arrays["kv_pages"])
    is_bad, arrays["cache_seqlens"] = lengths != arrays["cache_seqlens"], np.array(lengths)
    with pytest.raises(ValueError, match=f"Sequence {is_bad.argmax()} is out of range"):
        ops.paged_attention(**arrays)
    out = np.asarray(jax.jit(ops.paged_attention)(**arrays))
    assert np.isnan(out[is_bad]).all() and np.isfinite(out[~is_bad]).all()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("kda", {"g": np.zeros((2, 5, 4))}, "g must have the shape [batch=2, length=5, heads=4, key_dim=32]"),
        ("kda", {"initial_state": np.zeros((2, 4, 16, 32))}, "key_dim=32, value_dim=16], not [2, 4, 16, 32]"),
        (
            "kda",
            dict.fromkeys("qk", np.zeros((2, 5, 3, 32))),
            "heads (4) must be a multiple of key_heads (3)",
        ),
        ("gated_delta_rule", {"q": np.zeros((2, 0, 2, 32))}, "q is empty: its length is 0"),
        ("gated_delta_rule", {"v": np.zeros((2, 5, 4, 16), "float16")}, "k is float32, v is float16"),
        ("gated_delta_rule", {"beta": None}, "beta must be a JAX or NumPy array, not NoneType"),
        ("gated_delta_rule", {"kernels": "cuda"}, "kernels must be"),
        ("mamba2", {"A": np.zeros(4, int)}, "A must have a type that is floating, not int64"),
        ("mamba2", {"D": np.zeros(1)}, "D must have the shape [heads=4], not [1]"),
        ("causal_conv1d", {"x": np.zeros((2, 256, 5))}, "weight must have the shape [channels=5, width]"),
        ("causal_conv1d", {"initial_states": np.zeros((2, 256, 4))}, "width-1=3], not [2, 256, 4]"),
        ("causal_conv1d", {"activation": "relu"}, "activation must be"),
        ("causal_conv1d", {"activation": None, "kernels": "tpu"}, "always apply SiLU"),
        ("paged_attention", {"kv_pages": np.zeros((9, 2, 16, 64))}, "2*head_dim=128], not [9, 2, 16, 64]"),
        ("paged_attention", {"kv_pages": np.zeros((9, 2, 12, 128))}, "a page_size of 12"),
        (
            "paged_attention",
            {"cache_seqlens": np.ones(2, int)},
            "cache_seqlens must have the shape [batch=3]",
        ),
    ],
)
def test_a_wrong_argument_is_named(name, changes, message):
    op, arrays = (
        (OPS[name][0], arrays_for(name, 5)) if name in OPS else (ops.paged_attention, attention_arrays(1))
    )
    with pytest.raises(ValueError, match=re.escape(message)):
        jax.eval_shape(lambda: op(**arrays | changes))


def test_a_chip_gets_its_kernel_or_an_error_and_never_xla_unasked(monkeypatch):
    h100 = types.SimpleNamespace(platform="gpu", device_kind="H100", compute_capability="9.0", core_count=132)
    monkeypatch.setattr(backends, "default_device", lambda: h100)
    arrays = arrays_for("gated_delta_rule", 5, key_dim=64, value_dim=64)

    def trace(dtype, kernels):
        jax.eval_shape(lambda: ops.gated_delta_rule(**in_type(arrays, dtype), kernels=kernels))

    def refuse(op, backend):
        raise LookupError(f"reached {backend}.")

    monkeypatch.setattr(Op, "in_a_step", refuse)
    with pytest.raises(LookupError, match=r"reached gpu\."):
        trace("bfloat16", "auto")
    with pytest.raises(ValueError, match=r'round float32 to tf32.*pass kernels="xla"'):
        trace("float32", "auto")
    with pytest.raises(ValueError, match="cannot run on H100"):
        trace("bfloat16", "tpu")
    trace("float32", "xla")


@pytest.mark.parametrize("name", ["gated_delta_rule", slow("kda")])
def test_a_log_decay_of_minus_infinity_resets_the_state(name):
    (op, loop), arrays = OPS[name], arrays_for(name)
    arrays["g"][:, 40] = -np.inf
    assert_close(op(**arrays), loop(**arrays))
