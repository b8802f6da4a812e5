"""What one more attention layer adds to a step that is compiled for an H100."""

import re

import pytest

from scripts.inspect_gpu_step import ATTENTION, DENSE, compiler_of

pytestmark = pytest.mark.compile

TOKENS = 256


def shared_work(layers):
    """How often a mixed step computes cosines, and how many of its XLA kernels compute indices."""
    compiler = compiler_of(DENSE, (ATTENTION,) * layers, max_num_batched_tokens=TOKENS, max_num_seqs=8)
    text = compiler.program("forward", *compiler.shapes.buckets.mixed(TOKENS).variant).as_text()
    return text.count(" cosine("), len(re.findall(r" = \(?s32\[.* fusion\(", text.partition("\nENTRY")[2]))


def test_a_second_layer_shares_the_plan_the_rotation_and_the_page_positions():
    one, two = shared_work(1), shared_work(2)

    assert all(one) and two == one
