"""`load_model` against transformers' recorded answers and gradients, and under JAX's transformations."""

import functools
import json
import re
import shutil
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors.flax import load_file, save_file

from hybridserve import load_model
from hybridserve.models.checkpoint.files import TensorFiles, open_tensors
from tests.engines import engine
from tests.library.sketches import sketch, token_batch
from tests.recorded import FAMILIES, FIXTURES, MODELS, answer_of, cases, greedy, ids

TOLERANCE = 1e-4
"""Of a logprob, and of a tensor as a share of its norm."""
GRADIENTS = {case["family"]: case for case in json.loads((FIXTURES / "gradients.json").read_text())}
QUANTISED = sorted(folder.name for folder in (FIXTURES / "quantised").iterdir())
TOKENS = token_batch()[:, :9]


def tiered(names, default=(), exhaustive=()):
    def marks(name):
        return [pytest.mark.slow] * (name not in default) + [pytest.mark.exhaustive] * (name in exhaustive)

    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks(name)) for name in names])


@functools.cache
def shared_model(name, **options):
    """The model "small" has a recurrence, experts and attention, in only three layers."""
    if name == "small":
        layers = {"num_hidden_layers": 3, "hybrid_override_pattern": "ME*"}
        return load_model(MODELS["nemotron_h"], load_format="dummy", hf_overrides=layers, **options)
    return load_model(MODELS[name], **options)


def loss_of(logits, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(logits[..., :-1, :], tokens[..., 1:]).mean()


def loss(model, tokens=TOKENS):
    return loss_of(model(tokens), tokens)


def assert_logprobs(model, some_cases):
    """Runs the cases as one batch, padded on the right."""
    texts = [case["prompt_token_ids"] + case["token_ids"] for case in some_cases]
    logits = model([text + [0] * (max(map(len, texts)) - len(text)) for text in texts])
    for logprobs, case in zip(np.asarray(jax.nn.log_softmax(logits)), some_cases, strict=True):
        at = len(case["prompt_token_ids"]) - 1 + np.arange(len(case["token_ids"]))
        np.testing.assert_allclose(logprobs[at, case["token_ids"]], case["logprobs"], atol=TOLERANCE, rtol=0)


def assert_sketch(name, tensor, recorded):
    np.testing.assert_allclose(
        sketch(name, tensor), recorded, atol=TOLERANCE * recorded[0], rtol=0, err_msg=name
    )


def whole(tensors, name):
    tensor = tensors.read(name, tuple(map(range, tensors.shapes[name])))
    return tensor if tensor.dtype == np.int64 else tensor.astype(np.float32)


@tiered(FAMILIES, default=["qwen3_5"])
def test_every_family_gives_the_logprobs_of_transformers(name):
    assert_logprobs(shared_model(name), cases(name))


@tiered(QUANTISED, exhaustive={*QUANTISED} - {"block_fp8"})
def test_a_quantised_checkpoint_gives_plain_weights_and_its_recorded_logprobs(name):
    model = load_model(FIXTURES / "quantised" / name)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model)} == {"float32"}
    assert_logprobs(model, cases(f"quantised/{name}"))


@pytest.mark.slow
def test_logprobs_are_the_engines():
    prompt = cases("recall")[0]["prompt_token_ids"]
    (output,) = engine("recall").generate([ids(prompt)], greedy(8), use_tqdm=False)
    assert_logprobs(load_model("demo"), [{"prompt_token_ids": prompt} | answer_of(output)])


@tiered(GRADIENTS, exhaustive=["glm5_next"])
def test_gradients_and_hidden_states_are_those_of_transformers(name):
    recorded, tokens = GRADIENTS[name], token_batch()

    def with_hidden_states(model):
        logits, hidden_states = model(tokens, output_hidden_states=True)
        return loss_of(logits, tokens), hidden_states

    run = jax.jit(jax.value_and_grad(with_hidden_states, has_aux=True))
    (value, hidden_states), gradients = run(shared_model(name))
    assert abs(value - recorded["loss"]) <= TOLERANCE
    assert [list(state.shape) for state in hidden_states] == recorded["hidden_shapes"]
    for state, expected in zip(hidden_states, recorded["hidden_states"], strict=True):
        assert_sketch("hidden", state, expected)
    tensors = {key: np.asarray(x) for key, x in gradients.weights(stacked=True).items()}
    assert {key for key, x in tensors.items() if x.dtype != np.int64 and x.any()} == recorded[
        "gradients"
    ].keys()
    for key, expected in recorded["gradients"].items():
        assert_sketch(key, tensors[key], expected)


@tiered(FAMILIES, default=["nemotron_h"], exhaustive=["llama", "qwen3_5", "granitemoehybrid", "falcon_h1"])
def test_weights_are_the_checkpoints_tensors(name):
    model, folder = shared_model(name), Path(MODELS[name])
    tensors, files = open_tensors(folder), TensorFiles(folder)
    stacked, apart = model.weights(stacked=True), model.weights()
    unused = r".*(visual\.|mtp\.|ngram_heads_).*"
    assert stacked.keys() == {key for key in tensors.shapes if not re.fullmatch(unused, key)}
    for key, tensor in stacked.items():
        np.testing.assert_array_equal(tensor, whole(tensors, key), strict=True, err_msg=key)
    one_by_one = {key for key in files.shapes if re.search(r"\.experts\.\d", key) and "mtp." not in key}
    assert apart.keys() == one_by_one | {key for key in stacked if "*" not in key}
    for key in one_by_one:
        np.testing.assert_array_equal(apart[key], whole(files, key), strict=True, err_msg=key)


@tiered(["qwen3_5", "qwen4_exp", "nemotron_h", "quantised/gptq", "quantised/modelopt_nvfp4"])
def test_a_model_that_is_saved_as_the_guide_says_loads_with_its_trained_weights(name, tmp_path):
    source = Path(MODELS.get(name, FIXTURES / name))
    shutil.copytree(source, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = json.loads((source / "config.json").read_text())
    config.pop("quantization_config", None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    trained = jax.tree.map(lambda x: jnp.asarray(np.asarray(x) + 0.03), load_model(source))
    save_file(dict(trained.weights()), tmp_path / "model.safetensors")
    chex.assert_trees_all_equal(jax.tree.leaves(load_model(tmp_path)), jax.tree.leaves(trained))


@tiered(["qwen4_exp", "nemotron_h"])
def test_a_tensor_that_is_saved_beside_its_old_shards_or_experts_is_refused(name, tmp_path):
    shutil.copytree(MODELS[name], tmp_path, dirs_exist_ok=True)
    path = tmp_path / "model.safetensors"
    save_file(load_file(path) | dict(shared_model(name).weights(stacked=True)), path)
    with pytest.raises(ValueError, match=r"(shard_0|experts\.0)\S* stand for the same weight"):
        load_model(tmp_path)


def test_weights_compile_nothing_the_second_time(caplog):
    dict(shared_model("nemotron_h").weights())
    other = jax.tree.map(lambda x: jnp.asarray(np.asarray(x) + 1), shared_model("nemotron_h"))
    with jax.log_compiles():
        dict(other.weights())
    assert not caplog.records


@tiered(["small", "qwen4_exp"], default=["small"], exhaustive=["qwen4_exp"])
def test_an_optimiser_lowers_the_loss_with_one_trace_and_leaves_routing_biases_alone(name):
    model = nnx.clone(shared_model(name))
    before, optimiser = (
        model.weights(),
        nnx.Optimizer(model, optax.adamw(1e-3, weight_decay=0.1), wrt=nnx.Param),
    )
    chex.clear_trace_counter()

    @nnx.jit
    @chex.assert_max_traces(n=1)
    def step(model, optimiser):
        value, gradients = nnx.value_and_grad(loss)(model)
        optimiser.update(model, gradients)
        return value

    assert step(model, optimiser) > step(model, optimiser) > step(model, optimiser)
    kept = {key for key, tensor in model.weights().items() if np.array_equal(tensor, before[key])}
    assert kept == {key for key in before if key.endswith(("e_score_correction_bias", "layer_multipliers"))}


@tiered(["small", "qwen4_exp", "glm5_next"], exhaustive=["qwen4_exp", "glm5_next"])
def test_under_vmap_and_checkpointing_each_sequences_gradients_add_up_to_the_batchs(name):
    model = shared_model(name, gradient_checkpointing=True)
    each = jax.jit(jax.vmap(jax.grad(loss), in_axes=(None, 0)))(model, TOKENS)
    together = jax.jit(jax.grad(loss))(shared_model(name))
    for apart, expected in zip(jax.tree.leaves(each), jax.tree.leaves(together), strict=True):
        assert np.linalg.norm(np.mean(np.asarray(apart), 0) - expected) <= TOLERANCE * np.linalg.norm(
            expected
        )


@pytest.mark.slow
def test_sharded_weights_and_tokens_give_the_same_logits():
    model = shared_model("small")
    halves = NamedSharding(Mesh(jax.devices()[:2], "x"), PartitionSpec("x"))
    sharded = jax.tree.map(lambda x: x if len(x) % 2 else jax.device_put(x, halves), model)
    logits = jax.jit(lambda model, tokens: model(tokens))(sharded, jax.device_put(TOKENS, halves))
    np.testing.assert_allclose(logits, model(TOKENS), atol=TOLERANCE, rtol=0)


@tiered(["small", "recall", "kimi_linear"], exhaustive=["recall", "kimi_linear"])
def test_a_mesh_with_explicit_axes_and_shard_map_give_the_same_gradients(name):
    """Not the random qwen3_5: float32 rounding alone moves its gradients by 1e-3, in transformers too."""
    model, mesh = shared_model(name), jax.make_mesh((2,), ("x",), devices=jax.devices()[:2])
    halves, expected = NamedSharding(mesh, PartitionSpec("x")), jax.jit(jax.grad(loss))(model).weights()
    whole = NamedSharding(mesh, PartitionSpec())
    sharded, tokens = jax.tree.map(
        lambda x: jax.device_put(x, whole if len(x) % 2 else halves), (model, TOKENS)
    )

    def on_each(model, tokens):
        return jax.lax.pmean(loss(model, tokens), "x")

    specs = {"in_specs": (whole.spec, halves.spec), "out_specs": whole.spec}
    mapped = jax.shard_map(on_each, mesh=mesh, check_vma=name == "recall", **specs)  # it has no experts
    with jax.set_mesh(mesh):
        explicit = jax.jit(jax.grad(loss))(sharded, tokens)
        manual = jax.jit(jax.grad(mapped))(jax.device_put(model, whole), tokens)
    for gradients in explicit, manual:
        for key, tensor in gradients.weights().items():
            np.testing.assert_allclose(tensor, expected[key], atol=TOLERANCE * np.abs(expected[key]).max())


def products_in(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from products_in(inner)


@tiered(FAMILIES, exhaustive={*FAMILIES} - {"kimi_linear"})
def test_no_float32_product_lets_an_accelerator_round_its_inputs(name):
    """A CPU ignores the setting, so no value would show it."""
    products = list(products_in(jax.make_jaxpr(jax.grad(loss))(shared_model(name))))
    assert {each.params["precision"] for each in products} == {(jax.lax.Precision.HIGHEST,) * 2}


@tiered(["small", "kimi_linear"], exhaustive=["kimi_linear"])
def test_a_gradients_memory_is_linear_in_length(name):
    def memory(length):
        program = jax.jit(jax.grad(loss)).lower(shared_model(name), np.zeros((1, length), np.int32)).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert memory(3840) <= 11 * memory(384)


@tiered(["small", *FAMILIES], exhaustive=FAMILIES)
def test_bfloat16_gives_float32_logits_and_gradients_of_each_weights_type(name):
    model = shared_model(name, dtype="bfloat16")
    assert jax.eval_shape(lambda: model(TOKENS)).dtype == "float32"
    value, gradients = jax.jit(jax.value_and_grad(loss))(model)
    chex.assert_trees_all_equal_shapes_and_dtypes(gradients, model)
    assert all(np.isfinite(np.float32(leaf)).all() for leaf in jax.tree.leaves(gradients))
    assert abs(value - loss(shared_model(name))) < 0.05 * value


@pytest.mark.slow
def test_checkpointing_keeps_less_for_the_backward_pass():
    def kept(model):
        residuals = jax.eval_shape(lambda model: jax.vjp(lambda m: m(token_batch()), model)[1], model)
        return sum(leaf.size for leaf in jax.tree.leaves(residuals))

    assert kept(shared_model("small", gradient_checkpointing=True)) < kept(shared_model("small")) / 2


def test_random_weights_need_only_a_config_and_follow_the_seed(tmp_path):
    (tmp_path / "config.json").write_bytes((FIXTURES / "llama" / "config.json").read_bytes())
    first, again, other = (
        load_model(tmp_path, load_format="dummy", seed=seed, hf_overrides={"vocab_size": 300})
        for seed in (1, 1, 2)
    )
    assert jax.eval_shape(lambda: first(TOKENS)).shape == (2, 9, 300)
    assert first.weights().keys() == shared_model("llama").weights().keys()
    chex.assert_trees_all_equal(first, again)
    assert not any(jax.tree.leaves(jax.tree.map(np.array_equal, first, other)))


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([[1, 256]], "The token id 256 is outside the vocabulary, 0 to 255."),
        (np.array([[-100, 1]]), "The token id -100 is outside"),
        (np.array([[2**32 + 1]]), "The token id 4294967297 is outside"),
        (np.ones((1, 2)), "integer token ids, not float64"),
        ("Hello", "integer token ids, not text"),
        ({"input_ids": [[1]]}, "integer token ids, not dict"),
        ([[1, 2], [3]], "differ in length; pad them on the right"),
        ([[]], "not be empty"),
        (7, "the shape [batch, length]"),
        (np.ones((1, 4097), int), "4,097 tokens, over the model's 4,096"),
    ],
)
def test_bad_tokens_are_refused(tokens, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        shared_model("llama")(tokens)


def test_under_jit_an_unknown_token_makes_the_rest_of_its_sequence_nan():
    logits = jax.jit(shared_model("llama").__call__)(np.array([[1, 256, 3], [1, 2, -1], [1, 2, 3]]))
    assert np.isnan(logits).mean(axis=-1).tolist() == [[0, 1, 1], [0, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "./nowhere"}, "There is no folder"),
        ({"model": "demo", "dtype": "int8"}, "dtype must be"),
        ({"model": "demo", "revision": "v1"}, "revision is only for a model on the hub"),
        ({"model": "demo", "hf_overrides": {"vocab_size": 9}}, "config.json implies"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        load_model(**arguments)
