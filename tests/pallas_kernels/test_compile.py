"""Every kernel through its real compiler, at real models' shapes, with no device."""

import dataclasses

import jax
import pytest

from hybridserve.pallas_kernels import paged_attention
from hybridserve.pallas_kernels.examples import Row, Scenario
from hybridserve.pallas_kernels.op import Backend
from hybridserve.pallas_kernels.rows import PageTable
from tests import deviceless
from tests.pallas_kernels.cases import FAMILY, REAL_SHAPES, shapes_for

pytestmark = pytest.mark.compile

POOL_BYTES = 2 << 30
BUCKETS = {
    "one_decode": Scenario((Row("decode", 1, 9),), 1, 1),
    "many_decodes": Scenario((Row("decode", 1, 9),), 256, 256),
    "short_prefill": Scenario((Row("prefill", 9),), 16, 16),
    "long_prefill": Scenario((Row("prefill", 9),), 8192, 256),
}


def targets(model, bucket):
    """Long prefills take longest to compile, and the whole step's test has one for each target."""
    if model in ("qwen3.5-4b", "qwen3.5-4b-k1"):
        return ("h100", "v6e") if bucket == "long_prefill" else deviceless.BACKEND_OF
    prefill = "long_prefill" if model == "qwen3.5-27b" else "short_prefill"
    return ("h100", "v6e") if bucket in ("many_decodes", prefill) else ()


def cases():
    for op in FAMILY:
        for model, shape in shapes_for(op, REAL_SHAPES):
            for name, bucket in BUCKETS.items():
                bucket = bucket.widened(shape.window, op.serves)
                if bucket.rows[0].kind not in op.serves:
                    continue
                for target in targets(model, name):
                    yield pytest.param(op, shape, bucket, target, id=f"{op.name}-{target}-{model}-{name}")


@pytest.mark.parametrize(("op", "shape", "bucket", "target"), list(cases()))
def test_kernel_compiles_and_leaves_its_pool_in_place(op, shape, bucket, target):
    backend = deviceless.BACKEND_OF[target]
    assert op.unsupported(backend, shape, deviceless.device(target)) is None
    pool, *inputs, places = op.example(shape, bucket)
    pool = jax.ShapeDtypeStruct((POOL_BYTES // pool[0].nbytes, *pool.shape[1:]), pool.dtype)
    if isinstance(places, PageTable):  # 256 requests of 262,144 tokens
        places = dataclasses.replace(places, pages=jax.ShapeDtypeStruct((256, 16384), "int32"))
    writes = op is not paged_attention.OP

    run = jax.jit(op.implementation(Backend(backend)), donate_argnums=(0,) if writes else ())
    compiled = run.lower(*deviceless.placed_on(target, (pool, *inputs, places))).compile()

    assert ("mosaic_gpu" if backend == "gpu" else "tpu_custom_call") in compiled.as_text()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < POOL_BYTES / 2
    assert memory.alias_size_in_bytes >= writes * pool.size * pool.dtype.itemsize
