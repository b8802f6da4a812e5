"""With the TPU's kernels, quantised weights lie in memory as the matmul reads them."""

import jax
import numpy as np

from hybridserve.models.checkpoint.stamps import Watch
from hybridserve.options import EngineOptions
from hybridserve.setup.startup import build_executor, open_model
from tests.recorded import FIXTURES


def loaded_weights(kernels):
    folder, config = open_model(FIXTURES / "quantised" / "modelopt_nvfp4")
    options = EngineOptions(
        dtype="float32", kernels=kernels, tensor_parallel_size=2, kv_cache_memory_bytes=1 << 20
    )
    runner = build_executor(folder, config, options, Watch(folder)).runner
    return runner.state.model, jax.tree.leaves(runner.shapes.model)


def test_four_bit_weights_keep_their_numbers_and_have_their_outputs_last():
    (weights, shapes), (plain, _) = loaded_weights("tpu"), loaded_weights("xla")
    assert {weight.ndim for weight in weights if weight.dtype == np.uint8} == {2, 3}
    for weight, shape, expected in zip(weights, shapes, plain, strict=True):
        np.testing.assert_array_equal(weight, expected, strict=True)
        assert expected.format.layout.major_to_minor == tuple(range(expected.ndim))
        if weight.dtype == np.uint8:
            assert (
                weight.format.layout.major_to_minor[-1]
                == shape.format.layout.major_to_minor[-1]
                == weight.ndim - 2
            )
