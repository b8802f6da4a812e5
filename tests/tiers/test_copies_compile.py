"""The programs that move pages and states, at Qwen3.5-397B's shapes on 8 devices."""

import math
import re

import jax
import pytest

from hybridserve.models.families import read_config
from hybridserve.options import EngineOptions
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.runner.compiler import Compiler
from hybridserve.runner.packing import Buckets, Sizes
from hybridserve.runner.state import Shapes
from hybridserve.setup.devices import mesh_of
from hybridserve.setup.model import abstract_model
from hybridserve.tools.presets import PRESETS
from tests import deviceless

pytestmark = pytest.mark.compile

RAW = PRESETS["qwen3.5-397b-a17b-fp8"]
FOUR_LAYERS = read_config(RAW | {"num_hidden_layers": 4, "layer_types": RAW["layer_types"][:4]})
PAGES, SLOTS, DEVICES = 40_000, 2_000, 8


def compiler_for(target, kv_dtype):
    options = EngineOptions(
        tensor_parallel_size=DEVICES, kv_cache_dtype=kv_dtype, speculative_config={"method": "mtp"}
    )
    model = abstract_model(FOUR_LAYERS, options)
    devices = jax.devices() if target == "cpu" else deviceless.devices(target, DEVICES)
    sizes = Sizes(PAGES, model.target.page_size, SLOTS, 4096, Buckets(64, 2048, options.window))
    return Compiler(Shapes(model, sizes, Kernels(()), mesh_of(devices, model.layout)))


def passes_over_a_pool(program):
    """Widening a pool to write a part of it is a pass too, even where it takes no memory."""
    text, pool = program.as_text(), rf"\[(?:{PAGES}|{SLOTS}),[\d,]+\]\S*"
    return re.findall(rf"= (\w+{pool} (?:copy|transpose)|f8\w+{pool} convert)\(", text)


def bytes_on_a_device(arrays):
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(arrays))


@pytest.mark.parametrize(
    ("target", "kv_dtype"),
    [("cpu", "auto"), ("cpu", "fp8"), ("h100", "auto"), ("h100", "fp8"), ("tpu7x", "fp8")],
)
def test_reads_and_writes_touch_only_their_part_of_the_pools(target, kv_dtype):
    compiler = compiler_for(target, kv_dtype)
    for kind, name in enumerate(compiler.shapes.fields):
        read, write = compiler.program("read", kind), compiler.program("write", kind)
        moved = read.memory_analysis().output_size_in_bytes
        temporary = [program.memory_analysis().temp_size_in_bytes for program in (read, write)]
        print(f"{target} {kv_dtype} {name}: moves {moved:,}, temporary {temporary[0]:,} and {temporary[1]:,}")
        assert max(temporary) <= (DEVICES + 1) * moved  # a read gathers every device's copy of a KV head
        assert write.memory_analysis().alias_size_in_bytes >= bytes_on_a_device(compiler.shapes.state.pools)
        assert not passes_over_a_pool(read) + passes_over_a_pool(write)
    assert not passes_over_a_pool(compiler.program("add_request"))
