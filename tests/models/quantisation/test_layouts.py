"""Each layout gives a projection its own numbers, on any mesh and wherever a share cuts its groups."""

import dataclasses
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from hybridserve.models import quantisation
from hybridserve.models.checkpoint import loading
from hybridserve.models.checkpoint.tensors import Computed, Derived, slices
from hybridserve.models.config import Formats
from hybridserve.models.layers.linear import Linear, linear_ops, output_head
from hybridserve.models.quantisation.widening import widened
from hybridserve.models.sharding import Axis, Layout
from hybridserve.models.weights import weights_of
from hybridserve.pallas_kernels.common.dispatch import choose_kernels
from hybridserve.setup.devices import mesh_of
from tests.models.quantisation import packing
from tests.models.quantisation.packing import AWQ, GPTQ, INT4, NVFP4, compressed

LAYOUTS = {
    "gptq": (packing.gptq, GPTQ),
    "gptq-symmetric": (partial(packing.gptq, symmetric=True), GPTQ | {"sym": True}),
    "gptq-symmetric-mislabelled": (partial(packing.gptq, symmetric=True, offset=0), GPTQ | {"sym": True}),
    "gptq-int8": (packing.gptq_int8, GPTQ | {"bits": 8, "sym": True}),
    "gptq-int8-by-row": (
        partial(packing.gptq_int8, group=999),
        GPTQ | {"bits": 8, "sym": True, "group_size": -1},
    ),
    "gptq-v2-ragged": (
        partial(packing.gptq, group=128, offset=0),
        GPTQ | {"checkpoint_format": "gptq_v2", "group_size": 128},
    ),
    "gptq-by-row": (partial(packing.gptq, group=999), GPTQ | {"group_size": -1, "desc_act": True}),
    "awq": (packing.awq, AWQ),
    "int4": (packing.packed_int4, INT4),
    "int8": (packing.packed_int8, compressed(num_bits=8, group_size=32)),
    "int8-channel": (partial(packing.packed_int8, group=999), compressed(num_bits=8, strategy="channel")),
    "w8a8": (
        partial(packing.int8, group=999),
        compressed(num_bits=8, strategy="channel") | {"format": "int-quantized"},
    ),
    "nvfp4": (packing.nvfp4, NVFP4),
    "modelopt-channel": (packing.modelopt_channels, NVFP4 | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}),
    "modelopt-block": (packing.modelopt_blocks, NVFP4 | {"quant_algo": "FP8_PB_WO"}),
    "modelopt-copied-block": (
        partial(packing.modelopt_blocks, leaf="weight_scale_inv"),
        NVFP4 | {"quant_algo": "FP8_BLOCK_SCALES", "group_size": 128},
    ),
    "fp8-tensor": (packing.fp8, NVFP4 | {"quant_algo": "FP8"}),
    "fp8-channel": (
        lambda rng, shape: packing.fp8(rng, shape, (shape[0], 1), (1, shape[1])),
        compressed(type="float", strategy="channel"),
    ),
    "fp8-block": (
        partial(packing.fp8, scale_shape=(2, 3), block=(16, 64)),
        compressed(type="float", strategy="block", block_structure=[16, 64]),
    ),
}
OUTPUTS, INPUTS = 24, 160
"""On 4 devices, shares of either end inside a word. Those of the inputs also end inside a group."""
X = np.random.default_rng(1).standard_normal((3, INPUTS), np.float32)


@dataclasses.dataclass
class NoTensors:
    shapes: dict = dataclasses.field(default_factory=dict)
    dtypes: dict = dataclasses.field(default_factory=dict)


def settled(config, **modules):
    def computed(array):
        array = np.array(array, order="C")
        return Computed(array.shape, array.dtype.name, lambda index: array[slices(index)])

    arrays = {f"{name}.{leaf}": computed(a) for name, packed in modules.items() for leaf, a in packed.items()}
    return quantisation.read(config).settled(Derived(NoTensors(), arrays), ("",))


def run(make, function, schemes, tensors, devices, x_spec=PartitionSpec()):  # noqa: B008  (frozen)
    layout = Layout(devices)
    module = make(Formats("float32", "float32", 16, layout=layout, quantisation=schemes))
    mesh = mesh_of(jax.devices(), layout)
    loads = loading.plan_loads(module, loading.Naming(("",), ""), tensors, schemes)
    loading.load_weights(loads, mesh, lambda _: None)
    kernels = choose_kernels(linear_ops(module), "xla", jax.devices()[0], verify=None)
    specs = jax.tree.unflatten(jax.tree.structure(module), [w.source.spec for w in weights_of(module)])
    on_all = jax.shard_map(
        partial(function, kernels=kernels),
        mesh=mesh,
        in_specs=(specs, x_spec),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    return np.asarray(jax.jit(on_all)(module, X))


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_slice_of_the_common_layout_stands_for_the_files_numbers(name):
    rng, (pack, config) = np.random.default_rng(0), LAYOUTS[name]
    packed, numbers = pack(rng, (OUTPUTS, INPUTS))
    schemes, tensors = settled(config, m=packed)
    wide = widened(tensors, {"m.weight": schemes.scheme(["m"])})
    assert wide.shapes == {"m.weight": numbers.shape}
    spans = ([range(*sorted(rng.integers(0, n + 1, 2))) for n in numbers.shape] for _ in range(20))
    for index in [range(OUTPUTS), range(INPUTS)], *spans:
        np.testing.assert_array_equal(wide.read("m.weight", tuple(index)), numbers[slices(index)])


@pytest.mark.parametrize(
    "name",
    ["gptq", "gptq-v2-ragged", "gptq-by-row", "awq", "int4", "nvfp4", "fp8-block", "gptq-int8", "w8a8"],
)
def test_a_share_of_the_inputs_may_end_inside_a_group(name):
    pack, config = LAYOUTS[name]
    packed, numbers = pack(np.random.default_rng(0), (OUTPUTS, INPUTS))
    make = partial(Linear, Axis("MLP channels", INPUTS), {"m": OUTPUTS})
    out = run(make, Linear.__call__, *settled(config, m=packed), 4, PartitionSpec(None, "tensor"))
    np.testing.assert_allclose(out, X @ numbers.T, atol=1e-5)


def test_a_share_that_ends_inside_a_byte_is_refused():
    formats = Formats("float32", "float32", 16, layout=Layout(8), quantisation=quantisation.read(GPTQ))
    with pytest.raises(ValueError, match=r"5 inputs of down\.weight.*smaller tensor_parallel_size"):
        Linear(Axis("MLP channels", 40), {"down": 8}, formats)


@pytest.mark.parametrize(("name", "tokens"), [("int4", 9), ("nvfp4", 9), ("fp8-channel", 9), ("awq", 24)])
def test_a_heads_vocabulary_need_not_divide_evenly(name, tokens):
    pack, config = LAYOUTS[name]
    packed, numbers = pack(np.random.default_rng(0), (tokens, INPUTS))
    make, stored = partial(output_head, "lm_head", tokens, INPUTS), settled(config, lm_head=packed)
    out = run(make, lambda head, x, kernels: head.logits(x, kernels), *stored, 8)
    np.testing.assert_allclose(out, X @ numbers.T, atol=1e-5)


def test_fused_projections_keep_their_own_formats_and_scales():
    rng, shape = np.random.default_rng(0), (OUTPUTS, INPUTS)
    plain = rng.standard_normal(shape, np.float32) / 10
    parts = {"a": packing.nvfp4(rng, shape), "b": packing.fp8(rng, shape), "c": ({"weight": plain}, plain)}
    parts |= {"d": packing.nvfp4(rng, shape), "e": packing.fp8(rng, shape)}
    layers = {name: {"quant_algo": "NVFP4" if name in "ad" else "FP8"} for name in "abde"}
    config = NVFP4 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}

    def whole_parts(linear, x, kernels):
        return [linear.layout.joined(part, "MLP channels", 1) for part in linear.parts(x, kernels)]

    make = partial(Linear, INPUTS, dict.fromkeys(parts, Axis("MLP channels", OUTPUTS)))
    out = run(make, whole_parts, *settled(config, **{name: part[0] for name, part in parts.items()}), 4)
    np.testing.assert_allclose(out, [X @ numbers.T for _, numbers in parts.values()], atol=1e-5)
