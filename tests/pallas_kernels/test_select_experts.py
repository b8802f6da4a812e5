"""The router's back ends against its reference, and through the GPU's compiler."""

import numpy as np
import pytest

from hybridserve.pallas_kernels.common.examples import MIXED, decodes
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.pallas_kernels.common.shapes import RouterShape
from hybridserve.pallas_kernels.select_experts import OP
from tests import deviceless
from tests.pallas_kernels.checks import assert_matches_reference

BACKENDS = Backend("xla"), Backend("gpu", True)
ROUTERS = {
    "qwen": RouterShape(256, 8, 512, "bfloat16", shared_gate=True),
    "whole_softmax": RouterShape(72, 10, 48, "float16", renormalise=False, gain=0.5),
    "sigmoid": RouterShape(288, 8, 256, "float32", sigmoid=True, gain=2.5),
    "groups": RouterShape(64, 6, 32, "float32", sigmoid=True, renormalise=False, groups=8, chosen_groups=3),
}


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize("router", ROUTERS)
def test_the_choice_matches_the_reference(router, backend, capfd):
    assert_matches_reference(OP, backend, ROUTERS[router], MIXED, capfd)


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_of_equals_the_lower_number_wins_and_padding_chooses_no_expert(backend):
    logits = np.log(np.array([[1, 3, 3, 6], [1, 1, 1, 1], [4, 3, 2, 1]], np.float32))
    kernel, live = np.eye(4, dtype=np.float32), np.array([1, 1, 0], np.int32)
    routing = OP.implementation(backend)(kernel, None, logits, live, RouterShape(4, 2, 4, "float32"))
    assert routing.chosen.tolist() == [[3, 1], [0, 1], [4, 4]]
    np.testing.assert_allclose(routing.weights[:2], [[2 / 3, 1 / 3], [1 / 2, 1 / 2]], rtol=1e-6)


def test_no_expert_is_chosen_twice_when_logits_overflow():
    kernel, x = np.array([[-1], [-1], [1], [-1]], np.float32), np.full((1, 1), np.inf, np.float32)
    run = OP.implementation(Backend("gpu", True))
    assert run(kernel, None, x, np.ones(1, np.int32), RouterShape(4, 3, 1, "float32")).chosen.tolist() == [
        [2, 0, 1]
    ]


@pytest.mark.compile
@pytest.mark.parametrize("tokens", [1, 6, 64])
@pytest.mark.parametrize("router", ROUTERS)
def test_kernel_compiles(router, tokens):
    assert OP.unsupported("gpu", ROUTERS[router], deviceless.device("h100")) is None
    arguments = deviceless.placed_on("h100", OP.example(ROUTERS[router], decodes(*[1] * tokens)))
    assert "mosaic_gpu" in OP.implementation(Backend("gpu")).lower(*arguments).compile().as_text()


@pytest.mark.compile
@pytest.mark.parametrize("chip", deviceless.MMA_GPUS)
def test_every_generation_compiles_it_with_no_spill(chip):
    assert OP.unsupported("gpu", ROUTERS["qwen"], deviceless.device(chip)) is None
    (kernel,) = deviceless.gpu_kernels(chip, OP, OP.example(ROUTERS["qwen"], decodes(*[1] * 6)))
    assert not kernel.spilled_bytes
