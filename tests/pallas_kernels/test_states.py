"""States in pages: what is stored comes back bit for bit, in either order, and nothing else changes."""

import dataclasses

import jax
import numpy as np
import pytest

from hybridserve.pallas_kernels import (
    causal_conv,
    page_write,
    paged_attention,
    recurrent_decode,
    recurrent_prefill,
)
from hybridserve.pallas_kernels.common import tpu_states
from hybridserve.pallas_kernels.common.examples import DECODES, ExampleRow, Scenario, pool_for
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.pallas_kernels.common.rows import NULL_SLOT
from hybridserve.pallas_kernels.common.shapes import AttentionShape, ConvShape, RecurrentShape
from hybridserve.pallas_kernels.common.states import Page, StatePool
from tests.pallas_kernels.cases import FP8, FP8_PAGE, LATENT_PAGE, PAGE, SHAPES, TINY_PAGE
from tests.pallas_kernels.checks import assert_matches_reference, silent_interpreter

BF16, TPU = "bfloat16", Backend("tpu", interpret=True)
BIG_PAGE = Page((4, 256, 512), BF16)


def random_bits(rng, shape, dtype):
    """Among them are NaNs of every kind, infinities and denormals."""
    return rng.integers(0, 256, (*shape[:-1], shape[-1] * np.dtype(dtype).itemsize), np.uint8).view(dtype)


@pytest.mark.parametrize("tiled", [False, True], ids=["plain", "tiled"])
@pytest.mark.parametrize(
    ("page", "shape", "dtype"),
    [
        (PAGE, (2, 64, 256), "float32"),
        (LATENT_PAGE, (3, 2, 640), BF16),
        (Page((2, 16, 256), FP8), (3, 64, 128), BF16),
        (Page((1, 8, 48), "float32"), (5, 3, 33), BF16),
        (TINY_PAGE, (3,), "int32"),
    ],
)
def test_a_state_comes_back_bit_for_bit_and_changes_only_its_own_pages(page, shape, dtype, tiled):
    rng, count = np.random.default_rng(0), page.count(shape, dtype)
    table = rng.permutation(3 * (count + 1)).reshape(3, -1).astype(np.int32)
    pages, states = (
        random_bits(rng, (table.size, *page.shape), page.dtype),
        random_bits(rng, (3, *shape), dtype),
    )
    slots = np.array([2, NULL_SLOT, 0], np.int32)

    pool = jax.jit(StatePool.store)(StatePool(pages, table, 1, shape, dtype, tiled), slots, states)

    states[1] = 0
    assert np.asarray(jax.jit(StatePool.load)(pool, slots)).tobytes() == states.tobytes()
    others = np.setdiff1d(table, table[[0, 2], 1:])
    assert np.asarray(pool.pages)[others].tobytes() == pages[others].tobytes()


@pytest.mark.parametrize("backend", [Backend("xla"), TPU], ids=str)
@pytest.mark.parametrize("page", [TINY_PAGE, Page((1, 16, 32), FP8)], ids=lambda page: page.dtype)
def test_a_step_moves_what_it_keeps_only_as_bits(page, backend, capfd):
    """The convolution shifts its state, so all but the oldest input must come back as they were."""
    shape, rng = dataclasses.replace(SHAPES[ConvShape]["tiny"], page=page), np.random.default_rng(0)
    pool, *inputs, slots = causal_conv.OP.example(shape, DECODES)
    pages = random_bits(rng, pool.pages.shape, page.dtype)
    pool = pool_for(backend.name, pool).with_pages(pages)

    with silent_interpreter(capfd):
        after, _ = causal_conv.OP.implementation(backend)(pool, *inputs, slots)

    kept, shifted = np.asarray(pool.load(slots.read)[:, 1:]), np.asarray(after.load(slots.write)[:, :-1])
    assert kept.tobytes() == shifted.tobytes()
    others = np.setdiff1d(pool.table, pool.pages_of(slots.write))
    assert np.asarray(after.pages)[others].tobytes() == pages[others].tobytes()


@pytest.mark.parametrize("backend", [Backend("xla"), pytest.param(TPU, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("kv_dtype", [BF16, FP8])
def test_attention_neither_reads_nor_changes_the_bits_of_states(kv_dtype, backend, capfd):
    """States fill the other pages, and an earlier state the unused part of a request's last one."""
    shape, live = AttentionShape(2, 1, 32, 16, BF16, kv_dtype), DECODES.mask("decode")

    def among_states(op):
        pages, *inputs = op.example(shape, DECODES)
        unused = np.isnan(pages.astype(np.float32))
        mixed = np.where(unused, random_bits(np.random.default_rng(0), pages.shape, kv_dtype), pages)
        with silent_interpreter(capfd):
            results = (op.implementation(backend)(x, *inputs) for x in (pages, mixed))
            return mixed, *(np.asarray(jax.tree.leaves(result)[0]) for result in results)

    _, expected, out = among_states(paged_attention.OP)
    assert out[live].tobytes() == expected[live].tobytes()

    before, expected, after = among_states(page_write.OP)
    unused = np.isnan(expected.astype(np.float32))
    assert after[~unused].tobytes() == expected[~unused].tobytes()
    of_states = unused.all(axis=(1, 2, 3))
    assert of_states.any()
    assert after[of_states].tobytes() == before[of_states].tobytes()


@pytest.mark.parametrize(
    ("page", "state", "part", "dtype", "copies", "kib"),
    [
        (PAGE, (32, 128, 128), (8, 128, 128), "float32", 8, 64),
        (LATENT_PAGE, (32, 128, 128), (8, 128, 128), "float32", 16, 32),
        (BIG_PAGE, (32, 128, 128), (8, 128, 128), "float32", 1, 512),
        (PAGE, (3, 64, 128), (3, 64, 128), BF16, 1, 48),
        (BIG_PAGE, (3, 64, 128), (3, 64, 128), BF16, 1, 48),
        (Page((2, 16, 512), BF16), (3, 48, 128), (3, 48, 128), BF16, 3, 16),
        # Three of a head's four strips divide this page's bytes, and would fit exactly, but do not tile it.
        (Page((3, 64, 512), BF16), (3, 320, 128), (3, 320, 128), BF16, 4, 64),
    ],
)
def test_a_tpu_moves_a_state_in_few_copies_and_little_else(page, state, part, dtype, copies, kib):
    pages, table = jax.ShapeDtypeStruct((64, *page.shape), page.dtype), np.zeros((1, 64), np.int32)
    parts = tpu_states.StateParts.of(StatePool(pages, table, 0, state, dtype, tiled=True), part)
    assert (parts.num_pieces, Page(parts.piece, page.dtype).nbytes) == (copies, kib << 10)


@pytest.mark.parametrize(
    ("op", "page"),
    [
        (recurrent_decode.OP, LATENT_PAGE),
        *(
            pytest.param(op, page, marks=pytest.mark.slow)
            for op, page in [
                (recurrent_decode.OP, Page((1, 1024, 512), "float32")),
                (recurrent_decode.OP, Page((3, 16, 512), FP8)),
                (recurrent_decode.OP, None),
                (recurrent_prefill.OP, LATENT_PAGE),
                (recurrent_prefill.OP, BIG_PAGE),
                (recurrent_prefill.OP, FP8_PAGE),
                (recurrent_prefill.OP, None),
            ]
        ),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_a_tpu_finds_each_part_of_a_state_wherever_the_pages_cut_it(op, page, capfd):
    shape = RecurrentShape(2, 8, 128, 128, BF16, page=page)
    prefills = ExampleRow("prefill", 9, 5, snapshots=(4,)), ExampleRow("prefill", 7)
    if op is recurrent_prefill.OP:
        assert_matches_reference(op, TPU, shape, Scenario(prefills, 16, 2), capfd)
    else:
        in_quarters = dataclasses.replace(TPU, tiles=(("block_elements", 2 << 14),))
        assert_matches_reference(op, in_quarters, shape, DECODES, capfd)


def test_a_tpu_kernel_refuses_states_in_the_plain_order():
    arguments = recurrent_decode.OP.example(SHAPES[RecurrentShape]["tiny"], DECODES)
    with pytest.raises(ValueError, match="tiled=True"):
        recurrent_decode.OP.implementation(TPU)(*arguments)


@pytest.mark.parametrize("rule", ["delta", "kda", "mamba2"])
def test_a_cpu_updates_a_large_state_in_parts(rule, capfd):
    shape = RecurrentShape(4, 8, 128, 128, "float32", rule=rule, page=Page((2, 16, 512), "bfloat16"))
    assert recurrent_decode.OP.example(shape, DECODES)[0].parts(128 << 10) == 4
    assert_matches_reference(recurrent_decode.OP, Backend("xla"), shape, DECODES, capfd)
