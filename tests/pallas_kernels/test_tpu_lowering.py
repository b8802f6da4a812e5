"""The TPU kernels at real models' shapes through Pallas's half of the compiler, which needs no libtpu.

It rejects illegal blocks, and operations with no lowering. Layouts and VMEM are left to `test_compile`.
"""

import types

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from hybridserve.pallas_kernels import causal_conv, recurrent_decode
from hybridserve.pallas_kernels.common.examples import ExampleRow, Scenario
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.pallas_kernels.common.shapes import ConvShape, RecurrentShape
from hybridserve.pallas_kernels.common.states import Page
from tests.pallas_kernels.cases import FP8, PAGE, delta_inputs, grown
from tests.pallas_kernels.test_compile import BF16, POOL_BYTES, cases

KINDS = {"v5e": "TPU v5 lite", "v6e": "TPU v6 lite", "tpu7x": "TPU7x"}


def chip(target):
    return types.SimpleNamespace(platform="tpu", device_kind=KINDS[target])


def lowered(op, shape, bucket, target):
    pool, *inputs = op.example(shape, bucket)
    device = AbstractDevice(device_kind=KINDS[target], num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        traced = op.implementation(Backend("tpu")).trace(grown(pool, POOL_BYTES, tiled=True)[0], *inputs)
        return traced.lower(lowering_platforms=("tpu",)).as_text()


def tpu_cases():
    for case in cases():
        if case.values[-1] in KINDS:
            is_quick = case.id.endswith(("v5e-4b-one_decode", "v6e-4b-k1-one_decode"))
            yield pytest.param(*case.values, id=case.id, marks=[] if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("op", "shape", "bucket", "target"), list(tpu_cases()))
def test_kernel_lowers_to_mosaic(op, shape, bucket, target):
    assert op.unsupported("tpu", shape, chip(target)) is None
    assert "tpu_custom_call" in lowered(op, shape, bucket, target)


def test_rows_whose_pages_overflow_scalar_memory_are_refused_with_the_options_to_set():
    shape = RecurrentShape(1, 32, 128, 128, BF16, page=Page((1, 16, 128), BF16))
    with pytest.raises(ValueError, match=r"scalar memory.*max_num_seqs.*block_size"):
        lowered(recurrent_decode.OP, shape, Scenario((ExampleRow("decode", 1, 9),), 256, 256), "v6e")


@pytest.mark.parametrize(
    ("page", "reason"),
    [(Page(PAGE.shape, "float16"), "kv_cache_dtype"), (Page((4, 16, 192), FP8), "lanes")],
)
def test_pages_that_a_chip_cannot_hold_states_in_are_refused(page, reason):
    assert reason in causal_conv.OP.unsupported(
        "tpu", ConvShape(delta_inputs(16, 32), 4, BF16, page=page), chip("v6e")
    )
    shape = RecurrentShape(16, 32, 128, 128, BF16, page=page)
    assert reason in recurrent_decode.OP.unsupported("tpu", shape, chip("v6e"))
