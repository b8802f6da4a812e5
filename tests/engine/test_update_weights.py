"""After `update_weights`, an engine must be the same as one that started on those weights."""

import asyncio
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hybridserve import AsyncLLM, load_model
from hybridserve.errors import EngineAsleepError
from hybridserve.models.checkpoint.files import TensorFiles
from hybridserve.runner.weights import LiveWeights
from tests.engines import engine, exhaustive, for_models, fp8_copy, on_worker_of, random_tokens, used_engine
from tests.recorded import (
    FAMILIES,
    FIXTURES,
    MODELS,
    answer_of,
    assert_answers,
    greedy,
    ids,
    model_in,
)
from tests.servers import braked
from tests.tuned import Compiles, assert_same_weights, tensors_in, tuned, weights_in

PROMPT = ids(random_tokens(300, seed=0))
LAYER = "model.language_model.layers.0"
NORM, GATE = f"{LAYER}.input_layernorm.weight", f"{LAYER}.mlp.gate_proj.weight"
QWEN = on_worker_of("qwen3_5")


def answer(llm, prompt=PROMPT, tokens=6):
    (output,) = llm.generate(prompt, greedy(tokens))
    return output


def fresh_answer(name, tokens=6):
    return answer_of(answer(engine(name, model=tuned(model_in(name))), tokens=tokens))


@for_models("qwen3_5+mtp2", slow=["qwen3_5+mtp1@1x2"])
def test_no_tier_serves_a_prefix_from_other_weights(name, tmp_path):
    tiers = {"enable_hierarchical_cache": True, "hicache_storage": tmp_path}
    llm, expected = engine(name, **tiers), fresh_answer(name)
    old = answer(llm)
    assert answer_of(old) != expected
    llm.update_weights(tensors_in(tuned("qwen3_5")))
    first = answer(llm)
    llm.reset_prefix_cache()
    second = answer(llm)
    assert (first.num_cached_tokens, second.cache.tier) == (0, "host")
    for output in first, second:
        assert_answers(output, expected)

    llm.close()
    restarted = answer(engine(name, **tiers))
    assert restarted.cache.tier == "storage"
    assert_answers(restarted, answer_of(old))
    other = engine(name, **tiers)
    other.update_weights(tensors_in(tuned("qwen3_5")))
    assert answer(other).num_cached_tokens == 0


@QWEN
def test_requests_in_flight_finish_on_the_old_weights_and_later_calls_keep_their_order():
    old, new = answer_of(answer(used_engine("qwen3_5"), tokens=20)), fresh_answer("qwen3_5")
    llm, other = engine("qwen3_5", front=AsyncLLM), tensors_in(tuned("qwen3_5", only="up_proj"))

    async def last(stream):
        return [output async for output in stream][-1]

    async def run():
        with braked(llm, steps=12):  # enough for each one's first token
            running, endless = llm.generate(PROMPT, greedy(20)), llm.generate(PROMPT, greedy(700), "endless")
            await asyncio.gather(anext(running), anext(endless))
            updates = asyncio.gather(*map(llm.update_weights, [other, tensors_in(tuned("qwen3_5"))]))
            later = asyncio.create_task(last(llm.generate(PROMPT, greedy(6))))
            await asyncio.sleep(0)
        assert_answers(await last(running), old)
        await llm.abort("endless")  # it must not wait for the updates, which wait for this request
        assert (await last(endless)).outputs[0].finish_reason == "abort"
        await updates
        assert_answers(await later, new)

    asyncio.run(run())


@QWEN
def test_no_call_passes_an_earlier_request_that_is_slow_to_prepare(monkeypatch):
    old, new = answer_of(answer(used_engine("qwen3_5"))), fresh_answer("qwen3_5")
    llm, released = engine("qwen3_5", front=AsyncLLM), threading.Event()
    weights, prepare = tensors_in(tuned("qwen3_5")), llm._input_processor.from_prompt

    def slowly(request_id, **rest):
        assert request_id != "slow" or released.wait(60)
        return prepare(request_id, **rest)

    async def ask(request_id=None):
        return [output async for output in llm.generate(PROMPT, greedy(6), request_id)][-1]

    async def run():
        slow, cancelled = asyncio.create_task(ask("slow")), asyncio.create_task(llm.sleep(2))
        await asyncio.sleep(0)
        cancelled.cancel()
        assert_answers(await ask(), old)  # another request need not wait for it
        calls = asyncio.gather(llm.update_weights(weights), ask(), llm.sleep(), llm.wake_up(), ask())
        await asyncio.sleep(0.05)
        weights.clear()  # the update has what it was given
        released.set()
        assert_answers(await slow, old)
        for output in (await calls)[1::3]:
            assert_answers(output, new)
        assert not await llm.is_sleeping()

    monkeypatch.setattr(llm._input_processor, "from_prompt", slowly)
    try:
        asyncio.run(run())
    finally:
        released.set()


@QWEN
def test_arrays_that_are_donated_while_an_update_waits_leave_the_old_weights_serving():
    expected, llm = answer_of(answer(used_engine("qwen3_5"))), engine("qwen3_5", front=AsyncLLM)
    new = jax.device_put(tensors_in(tuned("qwen3_5")))

    async def run():
        await anext(endless := llm.generate(PROMPT, greedy(700)))
        update = asyncio.create_task(llm.update_weights(new))
        await asyncio.sleep(0)
        new[GATE].delete()
        await endless.aclose()
        with pytest.raises(ValueError, match="has been deleted"):
            await update
        assert_answers([output async for output in llm.generate(PROMPT, greedy(6))][-1], expected)

    asyncio.run(run())


@QWEN
def test_an_update_that_is_cancelled_while_it_waits_holds_nothing_up():
    expected, llm = answer_of(answer(used_engine("qwen3_5"))), engine("qwen3_5", front=AsyncLLM)

    async def run():
        endless = llm.generate(PROMPT, greedy(700))
        await anext(endless)
        update = asyncio.create_task(llm.update_weights(tensors_in(tuned("qwen3_5"))))
        await asyncio.sleep(0)
        update.cancel()
        assert_answers([output async for output in llm.generate(PROMPT, greedy(6))][-1], expected)
        assert not (await anext(endless)).finished
        await endless.aclose()

    asyncio.run(run())


@QWEN
def test_a_bad_update_leaves_the_old_weights_serving():
    llm, good = engine("qwen3_5"), tensors_in(tuned("qwen3_5"))
    expected, before, gate = answer_of(answer(llm)), weights_in(llm), good[GATE]
    (deleted := jnp.array(gate)).delete()
    bad = {
        "no tensor .*gate_prj.weight; the nearest is .*gate_proj": {GATE.replace("proj", "prj"): gate},
        r"has shape \(\d+, 3\), but": {GATE: gate[:, :3]},
        "is int32, but must be": {GATE: gate.astype(np.int32)},
        "must be a JAX or NumPy array, not list": {GATE: [1.0]},
        "has been deleted": {GATE: deleted},
        "a NaN.* in the tensor .*gate_proj": {GATE: np.full_like(gate, np.nan)},
        "both give": {GATE.replace(".language_model", ""): gate},
        "both whole and in shards": {GATE.replace(".weight", ".shard_0.weight"): gate},
        "must be strings": {0: gate},
    }
    for message, change in bad.items():
        with pytest.raises(ValueError, match=message):
            llm.update_weights(good | change)
    for message, given in {"None of these": {}, "takes a model from load_model": [gate]}.items():
        with pytest.raises(ValueError, match=message):
            llm.update_weights(given)
    with pytest.raises(ValueError, match="inside jit"):
        jax.jit(lambda x: llm.update_weights({GATE: x}))(gate)
    assert all(map(np.array_equal, weights_in(llm), before))
    output = answer(llm)
    assert output.num_cached_tokens > 0
    assert_answers(output, expected)


@QWEN
def test_an_update_that_fails_part_of_the_way_serves_nothing_until_it_is_given_again(monkeypatch):
    llm, new, write = engine("qwen3_5"), tensors_in(tuned("qwen3_5")), LiveWeights._write

    def out_of_memory(weights, target, tensor):
        if target.entry.name == GATE:
            raise MemoryError
        return write(weights, target, tensor)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(LiveWeights, "_write", out_of_memory)
        llm.update_weights(new)
    with pytest.raises(EngineAsleepError, match="an update that failed"):
        answer(llm)
    llm.update_weights(new)
    assert_answers(answer(llm), fresh_answer("qwen3_5"))


@QWEN
def test_one_part_of_a_fused_weight_is_copied_from_any_sharding_with_no_compile():
    folder, llm = tuned("qwen3_5", only="up_proj"), engine("qwen3_5")
    ups = {name: array for name, array in tensors_in(folder).items() if "up_proj" in name}
    across = NamedSharding(Mesh(jax.devices()[4:], "fsdp"), PartitionSpec(None, "fsdp"))
    llm.update_weights({name: jax.device_put(-array, across) for name, array in ups.items()})
    given = jax.device_put(ups, across)
    with Compiles() as compiles:
        llm.update_weights(given)
    assert compiles.count == 0
    for array in given.values():
        array.delete()
    assert_same_weights(llm, engine("qwen3_5", model=folder))


@QWEN
def test_the_specs_are_the_checkpoints_tensors_that_are_in_use():
    stored = {name: array.shape for name, array in tensors_in(MODELS["qwen3_5"]).items()}
    assert {name: spec.shape for name, spec in used_engine("qwen3_5+mtp2").weight_specs().items()} == stored
    specs = engine("qwen3_5", language_model_only=True).weight_specs()
    assert specs.keys() == {name for name in stored if not name.startswith(("mtp.", "model.visual."))}


@on_worker_of("recall")
def test_a_tied_head_must_equal_the_embedding():
    llm = engine("recall")
    name, embedding = next(item for item in tensors_in("demo").items() if "embed_tokens" in item[0])
    llm.update_weights({name: embedding, "lm_head.weight": embedding.copy()})
    with pytest.raises(ValueError, match="is tied to"):
        llm.update_weights({name: embedding, "lm_head.weight": 2 * embedding})


MESHES = "qwen3_5_moe+mtp1@4x2ep", "nemotron_h@1x4", "kimi_linear@2x2ep", "qwen4_exp@1x2"


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MESHES, *exhaustive(*FAMILIES)])
def test_every_weight_equals_a_fresh_engines(name):
    llm, folder = engine(name), tuned(model_in(name))
    llm.update_weights(tensors_in(folder))
    fresh = engine(name, model=folder)
    fresh._engine.executor.load_tower()
    assert_same_weights(llm, fresh)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "quantization"), [("qwen3_5_moe@1x2", "fp8"), ("nemotron_h", "int8")])
def test_weights_are_quantised_as_they_are_while_loading(name, quantization):
    options = {"quantization": quantization, "language_model_only": True}
    llm, folder = engine(name, **options), tuned(model_in(name))
    llm.update_weights(tensors_in(folder))
    assert_same_weights(llm, engine(name, model=folder, **options))


@pytest.mark.slow
def test_an_fp8_checkpoint_takes_its_own_tensors():
    llm, files = engine("fp8@1x2", language_model_only=True), TensorFiles(fp8_copy()[0])
    stored = {name: files.read(name, tuple(map(range, shape))) for name, shape in files.shapes.items()}
    scale = next(name for name in llm.weight_specs() if name.endswith("_scale_inv"))
    with pytest.raises(ValueError, match="must come with"):
        llm.update_weights({scale: stored[scale]})
    llm.sleep(level=2)
    llm.update_weights(stored)
    assert_same_weights(llm, engine("fp8@1x2", language_model_only=True))


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["block_fp8", "modelopt_fp8", "compressed_fp8"])
def test_floats_are_quantised_to_a_checkpoints_own_scheme(folder):
    llm = engine("qwen3_5", model=str(FIXTURES / "quantised" / folder))
    catalogue = llm._engine.executor.catalogue
    name = next(n for n, entry in catalogue.entries.items() if n.endswith("o_proj.weight") and entry.scheme)
    floats = np.random.default_rng(0).standard_normal(llm.weight_specs()[name].shape, np.float32)
    llm.update_weights({name: floats})
    values, scales = (
        weights_in(llm)[part.entry.index] for part in catalogue.parts_with(catalogue.find(name))
    )
    scales = scales.reshape(len(scales), -1)
    spread = np.kron(scales, np.ones(np.array(values.shape) // scales.shape))
    # FP8 has three bits of mantissa, and its smallest step is 2**-9.
    np.testing.assert_allclose(
        values.astype(np.float32) * spread, floats, rtol=2**-4, atol=spread.max() / 512
    )


def test_a_four_bit_weight_is_not_made_from_floats():
    llm = engine("qwen3_5", model=str(FIXTURES / "quantised" / "gptq"))
    name, spec = next(item for item in llm.weight_specs().items() if item[1].dtype == np.uint8)
    with pytest.raises(ValueError, match="four bits"):
        llm.update_weights({name: np.ones((spec.shape[0], 2 * spec.shape[1]), np.float32)})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nemotron_h", "qwen4_exp", *exhaustive("qwen3_5", "kimi_linear@1x2")])
def test_a_loaded_models_weights_replace_random_ones_in_one_call(name):
    """Random weights have stacked experts, and Nemotron's checkpoint has them one by one."""
    llm = engine(name, load_format="dummy", language_model_only=True)
    llm.sleep(level=2)
    llm.update_weights(load_model(MODELS[model_in(name)]))
    llm.wake_up()
    llm._engine.require_awake()
    assert_same_weights(llm, engine(name, language_model_only=True))


def test_experts_in_another_layout_must_all_come_together():
    llm, tensors = engine("nemotron_h", load_format="dummy"), tensors_in(MODELS["nemotron_h"])
    name = next(name for name in tensors if ".experts.1." in name)
    with pytest.raises(ValueError, match="must all come together"):
        llm.update_weights({name: tensors[name]})
