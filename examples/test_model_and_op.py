"""Tests of a model and of an op, as you might write them in a project of your own.

Usage: pytest examples/test_model_and_op.py, or python examples/test_model_and_op.py
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest

from hybridserve import load_model, ops


class ModelTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_logits_do_not_depend_on_later_tokens(self):
        model = load_model("demo", load_format="dummy")  # random weights need only config.json
        tokens = jnp.array([[11, 12, 13, 14], [11, 12, 13, 99]])

        logits = self.variant(lambda model, tokens: model(tokens))(model, tokens)

        chex.assert_shape(logits, (2, 4, model.vocab_size))
        chex.assert_trees_all_close(logits[0, :3], logits[1, :3], atol=1e-5)
        self.assertGreater(jnp.abs(logits[0, 3] - logits[1, 3]).max(), 1e-2)


class OpTest(chex.TestCase):
    def test_a_sequence_can_be_run_in_two_parts(self):
        rng = np.random.default_rng(0)
        q, k, v = rng.standard_normal((3, 1, 100, 2, 128), np.float32)  # batch, length, heads, dim
        beta, decay = rng.uniform(0.9, 1, (2, 1, 100, 2)).astype(np.float32)
        inputs = q, k, v, np.log(decay), beta

        def run(inputs, state=None):
            # A GPU's kernel takes no float32, and an op never falls back to XLA unless it is told to.
            options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True, "kernels": "xla"}
            return ops.gated_delta_rule(*inputs, initial_state=state, **options)

        whole, final = run(inputs)
        first, state = run([x[:, :50] for x in inputs])
        second, state = run([x[:, 50:] for x in inputs], state)

        chex.assert_trees_all_close((jnp.concatenate([first, second], 1), state), (whole, final), atol=1e-5)
        chex.assert_tree_all_finite(jax.grad(lambda inputs: run(inputs)[0].sum())(inputs))


if __name__ == "__main__":
    absltest.main()
