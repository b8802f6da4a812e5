"""An engine that shares its devices with a trainer, or takes only some of them."""

import gc

import jax
import pytest
from jax.sharding import Mesh

from hybridserve import LLM, SamplingParams
from hybridserve.errors import EngineAsleepError
from hybridserve.runner import model_runner
from tests.engines import SMALL, engine, for_models, on_worker_of
from tests.recorded import MODELS, cases, ids, replay
from tests.tuned import Compiles, tensors_in

QWEN = on_worker_of("qwen3_5")


def live_arrays(besides=()):
    gc.collect()
    known = {id(array) for array in besides}
    return [array for array in jax.live_arrays() if id(array) not in known and not array.is_deleted()]


@for_models("qwen3_5+mtp2", slow=["qwen3_5+mtp1@1x2"])
def test_an_engine_gives_up_its_memory_and_wakes_to_the_same_answers(name):
    some = cases(name)[4:7]

    def used_with_its_host_tier():
        llm = engine(name, enable_hierarchical_cache=True)
        replay(llm, some)
        llm.reset_prefix_cache()
        replay(llm, some)
        return llm

    used_with_its_host_tier().close()  # it compiles the shared programs, which keep a few constants
    before, llm = live_arrays(), used_with_its_host_tier()
    assert live_arrays(besides=before)
    llm.sleep()
    assert llm.is_sleeping()
    assert not live_arrays(besides=before)
    with pytest.raises(EngineAsleepError, match=r"asleep; call wake_up\(\)"):
        replay(llm, some)
    llm.wake_up(tags=["weights"])
    assert llm.is_sleeping()
    llm.wake_up()
    with Compiles() as compiles:
        assert replay(llm, some)[-1].cache.tier == "host"
    assert compiles.count == 0


@QWEN
def test_after_level_2_it_serves_only_once_it_has_every_weight_again():
    llm, some = engine("qwen3_5+mtp2"), cases("qwen3_5")[:2]
    trained = {n: x for n, x in tensors_in(MODELS["qwen3_5"]).items() if "visual" not in n and "mtp" not in n}
    last = trained.popitem()
    llm.sleep()
    llm.sleep(level=2)
    llm.update_weights(trained)
    llm.wake_up()
    with pytest.raises(EngineAsleepError, match=f"lacks the tensor {last[0]}, after sleep"):
        replay(llm, some)
    llm.update_weights(dict([last]))
    replay(llm, some)


@QWEN
def test_unseeded_samples_do_not_repeat_after_waking():
    llm, replies = engine("qwen3_5"), set()
    for _ in range(3):
        (output,) = llm.generate(ids([5, 6]), SamplingParams(temperature=5, max_tokens=8, ignore_eos=True))
        replies.add(tuple(output.outputs[0].token_ids))
        llm.sleep()
        llm.wake_up()
    assert len(replies) == 3


@QWEN
def test_waking_can_be_tried_again_if_the_trainer_still_had_the_memory(monkeypatch):
    llm = engine("qwen3_5")
    llm.sleep()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(model_runner, "zeros", lambda _: 1 / 0)
        llm.wake_up()
    assert llm.is_sleeping()
    for bad in lambda: llm.sleep(level=3), lambda: llm.wake_up(tags=["cache"]):
        with pytest.raises(ValueError, match="must be"):
            bad()
    llm.wake_up()
    replay(llm, cases("qwen3_5")[:2])


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_an_engine_keeps_to_its_devices_inside_a_trainers_mesh(count):
    ours, theirs = jax.devices()[-count:], jax.make_mesh((4,), ("fsdp",), devices=jax.devices()[:4])
    given = {"devices": ours} if count == 1 else {"mesh": Mesh(ours, "x")}
    before = live_arrays()
    with jax.set_mesh(theirs):
        llm = engine("llama", **given)
        llm.sleep(level=2)
        llm.update_weights(tensors_in(MODELS["llama"]))
        llm.wake_up()
        replay(llm, cases("llama")[:3])
    assert {device for array in live_arrays(besides=before) for device in array.devices()} == set(ours)


def test_bad_devices_are_refused():
    first, second = jax.devices()[:2]
    bad = {
        "not both": {"devices": [first], "mesh": Mesh([first], "x")},
        "mesh must be": {"mesh": [first]},
        "must be a list of JAX devices": {"devices": [0, 1]},
        "must all be different": {"devices": [first, first]},
        "is 1, but 2 devices": {"devices": [first, second], "tensor_parallel_size": 1},
        "takes no devices": {"devices": [first, second], "nnodes": 2},
    }
    for message, options in bad.items():
        with pytest.raises(ValueError, match=message):
            LLM(MODELS["llama"], **SMALL, **options)
