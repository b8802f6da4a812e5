"""Shares of weights, with no engine around them."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from hybridserve import LLM
from hybridserve.models.checkpoint import loading
from hybridserve.models.config import Formats
from hybridserve.models.layers.linear import Embedding, Linear
from hybridserve.models.sharding import Axis, Layout
from hybridserve.models.weights import weights_of
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.setup.devices import mesh_of
from tests.recorded import MODELS


def run(make, function, tensor):
    """With random weights, which are the same on every mesh."""
    layout = Layout(tensor)
    module, mesh = make(Formats("float32", "float32", 16, layout=layout)), mesh_of(jax.devices(), layout)
    loading.load_weights(loading.plan_random_loads(module, seed=0), mesh, lambda _: None)
    specs = jax.tree.unflatten(jax.tree.structure(module), [w.source.spec for w in weights_of(module)])
    on_all = jax.shard_map(function, mesh=mesh, in_specs=(specs,), out_specs=PartitionSpec(), check_vma=False)
    return np.asarray(jax.jit(on_all)(module))


def test_a_vocabulary_need_not_divide_evenly():
    def scores(embedding):
        return embedding.logits(embedding(np.arange(9)), Kernels(()))

    one, eight = (run(lambda formats: Embedding("e", 9, 4, formats), scores, n) for n in (1, 8))
    assert one.shape == (9, 9)
    np.testing.assert_allclose(eight, one, rtol=0, atol=1e-9)


def test_a_bias_is_added_once_however_many_devices_sum():
    def make(formats):
        return Linear(Axis("MLP channels", 8), {"down": 3}, formats, bias=True)

    one, four = (
        run(make, lambda linear: linear(np.ones((1, linear.kernel.shape[1]), np.float32), None), n)
        for n in (1, 4)
    )
    np.testing.assert_allclose(four, one, rtol=0, atol=1e-7)


@pytest.mark.parametrize("groups", [1, 2, 3, 8])
@pytest.mark.parametrize("tensor", [1, 2, 4])
def test_each_head_stays_with_its_group_or_the_mesh_is_refused(groups, tensor):
    layout, heads, shared = Layout(tensor), Axis("attention heads", 24), Axis("KV heads", groups)
    if groups == 3 and tensor > 1:
        with pytest.raises(ValueError, match="3 KV heads"):
            layout.held(shared)
        return
    for device in range(tensor):
        (own_heads,), (own_groups,) = layout.spans(heads, device), layout.spans(shared, device)
        as_the_kernels_pair_them = np.repeat(own_groups, len(own_heads) // len(own_groups))
        assert list(as_the_kernels_pair_them) == [head // (24 // groups) for head in own_heads]


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("qwen3_5", {"tensor_parallel_size": 3}, r"3 devices \(tensor_parallel_size\) cannot share"),
        ("recall", {"tensor_parallel_size": 4}, "2 recurrent value heads"),
        ("qwen3_5_moe", {"data_parallel_size": 3, "enable_expert_parallel": True}, "16 experts"),
        ("qwen3_5", {"enable_expert_parallel": True}, "has no experts"),
        ("qwen3_5", {"tensor_parallel_size": 8, "data_parallel_size": 2}, "16 devices, but JAX has 8"),
        ("qwen3_5", {"data_parallel_size": 0}, "data_parallel_size"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused_at_start_up(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(MODELS[model], **options)
