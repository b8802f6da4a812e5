"""What a layer declares is all that the engine needs to know of it."""

import dataclasses
import itertools

import pytest

from hybridserve.models.interface import Layer
from hybridserve.models.layers import block
from hybridserve.models.layers.attention import Attention
from tests.engines import engine, on_worker_of
from tests.recorded import cases, replay
from tests.tiers.conversations import evict


def test_a_layer_with_no_scratch_estimate_cannot_be_built():
    class Forgetful(Layer):
        pass

    with pytest.raises(TypeError, match="scratch"):
        Forgetful()


class AttentionInItsOwnGroup(Attention):
    def caches(self):
        return {name: dataclasses.replace(cache, group="new") for name, cache in super().caches().items()}


@on_worker_of("llama")
def test_a_cache_group_that_one_layer_declares_is_allocated_hit_and_tiered(monkeypatch):
    kinds = itertools.cycle([Attention, AttentionInItsOwnGroup, Attention])
    monkeypatch.setattr(block, "Attention", lambda *args: next(kinds)(*args))
    llm = engine("llama", enable_hierarchical_cache=True, decode_bucket=False)
    _, new = llm._engine.coordinators[0].paged
    new.pool.release([new.pool.take() for _ in range(9)])  # so that the two block tables differ
    case = max(cases("llama"), key=lambda case: len(case["prompt_token_ids"]))
    hit = len(case["prompt_token_ids"]) - 1

    replay(llm, [case])
    (again,) = replay(llm, [case])
    assert again.cache.group_hits == {"attention": hit, "new": hit}
    evict(llm)
    (restored,) = replay(llm, [case])
    assert (restored.num_cached_tokens, restored.cache.tier) == (hit, "host")
