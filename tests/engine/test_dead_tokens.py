"""A GPU's kernels leave a dead token's output unwritten, so it may be NaN. The XLA forms give numbers."""

import functools

import jax
import jax.numpy as jnp

from hybridserve.pallas_kernels.common import dispatch
from hybridserve.pallas_kernels.common.rows import Rows, locate_tokens
from tests import engines
from tests.engines import for_models, random_tokens
from tests.recorded import answer_of, assert_answers, ids, seeded


class SpoilingKernels(dispatch.Kernels):
    """They differ from the real ones as a static argument, so no cached trace mixes the two."""

    def __call__(self, op, shape):
        real = super().__call__(op, shape)

        def run(*arguments):
            result = real(*arguments)
            rows = next((argument for argument in arguments if isinstance(argument, Rows)), None)
            if rows is None or op.name == "page_write":  # which computes every token's queries
                return result
            spoil = functools.partial(with_nan_at_dead_tokens, rows)
            return (result[0], jax.tree.map(spoil, result[1])) if isinstance(result, tuple) else spoil(result)

        return run


def with_nan_at_dead_tokens(rows, out):
    return jnp.where(locate_tokens(rows, len(out)).live, out.T, jnp.nan).T


def outputs_and_accepted_drafts(name):
    llm, lengths = engines.engine(name), (5, 70, 1, 18, 33)
    prompts, params = [ids(random_tokens(n, n)) for n in lengths], [seeded(3 + n % 11) for n in lengths]
    outputs = llm.generate(prompts, params, use_tqdm=False)
    return outputs, llm.stats().accepted_tokens


@for_models(slow=["qwen3_5_moe+mtp2"])
def test_nan_at_dead_tokens_changes_no_answer_and_no_draft(name, monkeypatch):
    expected, accepted = outputs_and_accepted_drafts(name)
    monkeypatch.setattr(dispatch, "Kernels", SpoilingKernels)
    monkeypatch.setattr(engines, "COMPILED", {})
    outputs, still_accepted = outputs_and_accepted_drafts(name)
    for output, clean in zip(outputs, expected, strict=True):
        assert_answers(output, answer_of(clean))
    assert still_accepted == accepted > 0
