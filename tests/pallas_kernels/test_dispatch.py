"""On a chip, a kernel serves only after passing its check, and never gives way silently."""

import functools
import threading
from types import SimpleNamespace

import pytest

from hybridserve.pallas_kernels import causal_conv, paged_attention
from hybridserve.pallas_kernels.common.dispatch import choose_kernels
from hybridserve.pallas_kernels.common.op import Backend, Op
from hybridserve.pallas_kernels.common.shapes import AttentionShape, ConvShape
from hybridserve.setup import kernel_checks
from tests.pallas_kernels.cases import delta_inputs

CONV = causal_conv.OP, ConvShape(delta_inputs(2, 2, 16), 4, "float32")
USES = [
    (causal_conv.OP, ConvShape(delta_inputs(16, 32), 4, "bfloat16")),
    (paged_attention.OP, AttentionShape(16, 4, 256, 16, "bfloat16", "bfloat16")),
]


def gpu(capability):
    client = SimpleNamespace(platform_version="cuda 13000")
    return SimpleNamespace(
        platform="gpu", device_kind="NVIDIA", compute_capability=capability, core_count=132, client=client
    )


def test_a_shape_that_a_kernel_cannot_take_gets_the_xla_form_and_a_reason():
    odd_heads = paged_attention.OP, AttentionShape(16, 4, 48, 16, "bfloat16", "bfloat16")
    conv, attention, odd = choose_kernels([*USES, odd_heads], "auto", gpu("8.0"), lambda *_: None).choices
    assert [choice.backend.name for choice in (conv, attention, odd)] == ["gpu", "gpu", "xla"]
    assert "head size" in odd.reason and not odd.failed_check


def test_a_kernel_that_fails_its_check_gives_way_only_under_auto():
    choices = choose_kernels(USES, "auto", gpu("9.0"), lambda *_: "it is wrong").choices
    assert [(choice.backend.name, choice.failed_check) for choice in choices] == [("xla", True)] * 2
    with pytest.raises(ValueError, match=r"causal_conv cannot serve \(it is wrong\)"):
        choose_kernels(USES, "gpu", gpu("9.0"), lambda *_: "it is wrong")
    with pytest.raises(ValueError, match="cannot run on NVIDIA"):
        choose_kernels(USES, "tpu", gpu("9.0"), lambda *_: None)


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (lambda pool, out: (pool, (*out[:2], out[2] * 1.01)), "differs from its reference"),
        (lambda pool, out: (pool.with_pages(pool.pages.at[:].set(0)), out), "differs from its reference"),
        (lambda pool, out: 1 / 0, "raised ZeroDivisionError"),
    ],
    ids=["output", "stray_write", "crash"],
)
def test_the_check_catches_a_faulty_kernel_and_remembers_only_a_pass(fault, verdict, monkeypatch, tmp_path):
    (op, shape), real = CONV, Op.implementation
    check = functools.partial(
        kernel_checks.remembered_problem, tmp_path, gpu("9.0"), op, Backend("xla"), shape
    )

    def faulty(op, backend):
        return (
            real(op, backend)
            if backend.name == "reference"
            else lambda *args: fault(*real(op, backend)(*args))
        )

    with monkeypatch.context() as patch:
        patch.setattr(Op, "implementation", faulty)
        assert verdict in check() and verdict in check()
    assert check() is None
    monkeypatch.setattr(Op, "implementation", faulty)
    assert check() is None


def test_kernels_are_checked_side_by_side_and_keep_their_order():
    together = threading.Barrier(len(USES), timeout=30)

    def verify(op, *_):
        together.wait()
        return op.name

    choices = choose_kernels(USES, "auto", gpu("9.0"), verify).choices
    assert [choice.reason for choice in choices] == [op.name for op, _ in USES]
