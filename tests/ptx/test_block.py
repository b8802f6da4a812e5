"""The emulator catches the faults that it is there for."""

import numpy as np
import pytest

from tests import ptx

REVERSE = """
$L__func_begin0:
    ld.param.b64 %source, [kernel_param_0];
    ld.param.b64 %target, [kernel_param_1];
    mul.wide.u32 %own, %tid.x, 16;
    add.s64 %source, %source, %own;
    cp.async.cg.shared.global [%own], [%source], 16;
    cp.async.commit_group;
    cp.async.wait_group 0;
    bar.sync 0;
    sub.s64 %opposite, 2032, %own;
    ld.shared.v4.b32 {%a, %b, %c, %d}, [%opposite];
    add.s64 %target, %target, %own;
    st.v4.b32 [%target], {%a, %b, %c, %d};
    ret;
$L__func_end0:
"""
ROWS = np.arange(512, dtype=np.int32).reshape(128, 4)


def reversed_by(code):
    ptx.run_kernel(code, [ROWS, out := np.zeros_like(ROWS)], grid=1)
    return out


def test_threads_exchange_rows_through_shared_memory():
    np.testing.assert_array_equal(reversed_by(REVERSE), ROWS[::-1])


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("wait_group 0", "wait_group 1", "not been awaited"),
        ("bar.sync 0;", "", "race"),
        ("[%target]", "[%target+16]", "outside array 1"),
        ("[%opposite]", "[%opposite+8]", "misaligned"),
    ],
)
def test_a_fault_is_reported(right, wrong, message):
    with pytest.raises(ptx.Fault, match=message):
        reversed_by(REVERSE.replace(right, wrong))
