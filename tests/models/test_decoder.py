"""The model as a pure function, with no engine around it."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hybridserve.models.checkpoint.files import open_tensors
from hybridserve.models.checkpoint.loading import load_weights, naming_of, plan_loads
from hybridserve.models.config import Formats
from hybridserve.models.decoder import Decoder
from hybridserve.models.interface import ForwardBatch
from hybridserve.models.model import Model
from hybridserve.models.pools import Pools
from hybridserve.models.sharding import Layout
from hybridserve.pallas_kernels.common.dispatch import KernelChoice, Kernels
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.pallas_kernels.common.rows import NULL_SLOT, BlockTable, Rows, StateSlots
from hybridserve.setup.devices import mesh_of
from hybridserve.setup.startup import open_model
from tests.recorded import LOGPROB_TOLERANCE, MODELS, cases

TOKENS = 32


def one_prefill(tokens, kernels):
    def ints(*values):
        return np.int32(values)

    return ForwardBatch(
        tokens=np.pad(np.int32(tokens), (0, TOKENS - len(tokens))),
        positions=np.arange(TOKENS, dtype=np.int32),
        rows=Rows(np.int32(0), np.int32(1), ints(0), ints(len(tokens)), decode_only=False),
        table=BlockTable(ints(1, 0)[None], ints(0), ints(0)),
        slots=StateSlots(ints(NULL_SLOT), ints(1), np.full(TOKENS, NULL_SLOT, np.int32)),
        kernels=kernels,
    )


@pytest.mark.parametrize("name", ["qwen3_5", "llama"])
def test_on_the_reference_ops_one_trace_gives_the_logprobs_of_transformers(name):
    """This ties the references, to which every kernel is held, to an outside truth."""
    folder, config = open_model(MODELS[name])
    model = Decoder(config, Formats("float32", "float32", page_size=16))
    load_weights(
        plan_loads(model, naming_of(config), open_tensors(folder)),
        mesh_of(jax.devices(), Layout()),
        lambda _: None,
    )
    kernels = Kernels(
        tuple(
            KernelChoice(op, shape, Backend("reference")) for op, shape in dict.fromkeys(Model(model).ops())
        )
    )
    arrays = [
        {key: np.full((2, *c.shape), np.nan, c.dtype) for key, c in layer.items()} for layer in model.caches()
    ]
    pools = Pools(arrays, None, Model(model).state_layout())
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def logprobs_of(model, pools, batch):
        hidden, _, pools = model(pools, batch)
        return jax.nn.log_softmax(model.logits(hidden, kernels)), pools

    for case in cases(name)[:3]:
        prompt, reply = case["prompt_token_ids"], case["token_ids"]
        logprobs, updated = logprobs_of(model, pools, one_prefill(prompt + reply, kernels))
        chex.assert_shape(logprobs, (TOKENS, config.vocab_size))
        chex.assert_type(logprobs, jnp.float32)
        chex.assert_trees_all_equal_shapes_and_dtypes(updated, pools)
        chosen = np.asarray(logprobs)[len(prompt) - 1 + np.arange(len(reply)), reply]
        chex.assert_trees_all_close(chosen, np.float32(case["logprobs"]), atol=LOGPROB_TOLERANCE, rtol=0)
