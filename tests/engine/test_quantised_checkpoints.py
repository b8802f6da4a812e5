"""A checkpoint that its format's own library packed answers as the copy that the library dequantises."""

import contextlib
import json
from unittest import mock

import jax
import pytest

from hybridserve import LLM
from hybridserve.options import EngineOptions
from hybridserve.pallas_kernels.common.op import Op
from hybridserve.setup.sharing import SharedPrograms
from tests.engine.test_family_heads import assert_recorded_drafts
from tests.engines import ONE_THREAD, fill_pools_with_nan
from tests.recorded import FIXTURES, replay, shortened

QUANTISED = FIXTURES / "quantised"
NAMES = sorted(folder.name for folder in QUANTISED.iterdir())
MTP = {"method": "mtp", "num_speculative_tokens": 2}
KERNELS = "gpu", "gpu-mma", "tpu"
QUICK = "awq", "compressed_int4_asymmetric", "compressed_mixed", "gptq", "gptq_v2", "modelopt_mixed"
"""They hold every packing but block FP8's."""
SHARDED_IN_CI = "auto_round_gptq", "block_fp8", "modelopt_mixed", "modelopt_mixed_mamba"
"""They hold each kind of weight. CI runs the others on one device."""
INTERPRETED_IN_CI = {"gpu": "modelopt_mixed", "gpu-mma": "awq", "tpu": "modelopt_mixed"}
"""They hold four-bit integers, NVFP4 and FP8 with row scales. Block FP8 is in test_meshes.py."""

SLOW, EXHAUSTIVE = [pytest.mark.slow], [pytest.mark.slow, pytest.mark.exhaustive]


def for_names(marks_of):
    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in NAMES])


def recorded(name):
    return json.loads((QUANTISED / name / "expected.json").read_text())


@contextlib.contextmanager
def started(name, **options):
    """Every step runs in one bucket, which saves compiling. The longer prompt takes two steps."""
    options |= {"dtype": "float32", "max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 64}
    options |= {"kv_cache_memory_bytes": 1 << 20}
    one_bucket = SharedPrograms(
        capacity=EngineOptions(**options), decode_bucket=False, xla_options=ONE_THREAD
    )
    with one_bucket.in_use(), LLM(QUANTISED / name, **options) as llm:
        fill_pools_with_nan(llm)
        yield llm


@for_names(lambda name: [] if name in QUICK else EXHAUSTIVE if name in SHARDED_IN_CI else SLOW)
def test_the_tokens_are_those_of_the_dequantised_copy(name):
    with started(name) as llm:
        replay(llm, recorded(name))


@for_names(lambda name: SLOW if name in SHARDED_IN_CI else EXHAUSTIVE)
def test_with_mtp_on_two_devices_the_drafts_are_too(name):
    with started(name, speculative_config=MTP, tensor_parallel_size=2) as llm:
        for case in recorded(name):
            assert_recorded_drafts(llm, case, cached=0)


def byte_arrays(tree):
    """The types and sizes of quantised weights, but for an n-gram table, which no matmul reads."""
    return {
        (leaf.dtype.name, leaf.size)
        for path, leaf in jax.tree.leaves_with_path(tree)
        if hasattr(leaf, "dtype") and leaf.dtype.itemsize == 1 and "table" not in jax.tree_util.keystr(path)
    }


@contextlib.contextmanager
def matmul_operands():
    """For each back end, the arrays of bytes that the traced programs hand to its matmuls."""
    in_a_step, seen = Op.in_a_step, {}

    def spying(op, backend):
        def run(*arguments):
            if op.name in ("grouped_matmul", "grouped_mlp"):
                seen.setdefault(str(backend), set()).update(byte_arrays(arguments))
            return in_a_step(op, backend)(*arguments)

        return run

    with mock.patch.object(Op, "in_a_step", spying):
        yield seen


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        pytest.param(name, kernels, marks=SLOW if name == INTERPRETED_IN_CI[kernels] else EXHAUSTIVE)
        for name in NAMES
        for kernels in KERNELS
    ],
)
def test_on_the_interpreted_kernels(name, kernels):
    with matmul_operands() as seen, started(name, kernels=kernels) as llm:
        replay(llm, [shortened(recorded(name)[0], 3)])
        assert seen == {f"{kernels} (interpreted)": byte_arrays(llm._engine.executor.runner.model)}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", ["awq", "modelopt_mixed"])
def test_on_the_interpreted_kernels_with_mtp_on_two_devices(name, kernels):
    options = {"kernels": kernels, "speculative_config": MTP, "tensor_parallel_size": 2}
    with matmul_operands() as seen, started(name, **options) as llm:
        assert_recorded_drafts(llm, shortened(recorded(name)[0], 5), cached=0)
        assert list(seen) == [f"{kernels} (interpreted)"]
