"""The NumPy references against transformers' recorded answers, so that they can judge the engine."""

from pathlib import Path

import numpy as np
import pytest

from tests.recorded import FIXTURES, LOGPROB_TOLERANCE, cases
from tests.references.drafts import Eagle3Head, chain_logits, eagle3_drafts, mtp_drafts
from tests.references.eagle3_heads import write_head
from tests.references.layers import log_softmax
from tests.references.targets import Target

FOLDERS = {
    "qwen3_5": FIXTURES / "qwen3_5",
    "qwen3_5_moe": FIXTURES / "qwen3_5_moe",
    "llama": FIXTURES / "llama",
    "recall": Path(__file__).parents[2] / "hybridserve" / "demo_model",
}
LAYOUTS = ["eagle", "speculators"]
TOKENS = np.random.default_rng(0).integers(256, size=40).tolist()


@pytest.mark.parametrize("name", FOLDERS)
def test_targets_give_the_recorded_logprobs(name):
    target = Target(FOLDERS[name])
    for case in cases(name)[:4]:
        prompt, answer = case["prompt_token_ids"], case["token_ids"]
        logprobs = log_softmax(target.forward(prompt + answer).logits[len(prompt) - 1 : -1])
        assert logprobs.argmax(axis=-1).tolist() == answer
        np.testing.assert_allclose(logprobs.max(axis=-1), case["logprobs"], rtol=0, atol=LOGPROB_TOLERANCE)


def test_first_mtp_drafts_are_the_recorded_ones():
    for case in cases("recall")[:4]:
        tokens = case["prompt_token_ids"] + case["token_ids"]
        lengths = range(len(case["prompt_token_ids"]) + 1, len(tokens))
        drafts = mtp_drafts(FOLDERS["recall"], tokens, 1, lengths)
        assert [drafts[n][0] for n in lengths] == case["draft_token_ids"]


def test_the_layouts_count_the_same_taps_differently(tmp_path):
    def drafts(layout, aux_layer_ids):
        options = {"aux_layer_ids": aux_layer_ids, "own_embedding": True, "norm_before_residual": False}
        head = write_head(tmp_path / layout, FOLDERS["qwen3_5"], layout=layout, **options)
        return eagle3_drafts(FOLDERS["qwen3_5"], head, TOKENS, 3, [2, 20, 40])

    assert drafts("eagle", [1, 3, 4]) == drafts("speculators", [2, 4, 5]) == drafts("eagle", None)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", FOLDERS)
def test_random_eagle3_heads_depend_on_every_input(tmp_path, name, layout):
    """A head that ignored an input would pass an engine that gets this input wrong."""
    target = Target(FOLDERS[name])
    head = Eagle3Head(target, write_head(tmp_path, FOLDERS[name], layout=layout))
    # Recorded tokens, because those that the demo model never met in training have similar embeddings.
    tokens = cases(name)[3]["prompt_token_ids"][:40]
    others = np.roll(tokens, 7).tolist()
    activations = target.forward(tokens)
    hidden = head.hidden_from(activations)
    lengths = range(20, 40, 2)

    def share_of_chains_changed(inputs_at):
        def chain(hidden, next_tokens):
            return chain_logits(head, hidden, next_tokens, 3).argmax(axis=-1).tolist()

        return np.mean([chain(*inputs_at(n)) != chain(hidden[: n - 1], tokens[1:n]) for n in lengths])

    def another_last_token(n):
        return hidden[: n - 1], [*tokens[1 : n - 1], others[n - 1]]

    def another_context(n):
        return hidden[: n - 1], [*others[1 : n - 1], tokens[n - 1]]

    def one_tap_a_token_late(tap):
        stream = [np.roll(x, int(i == tap), axis=0) for i, x in enumerate(activations.layer_inputs)]
        late = head.hidden_from(activations._replace(layer_inputs=stream))
        return lambda n: (late[: n - 1], tokens[1:n])

    for inputs_at in another_last_token, another_context, *map(one_tap_a_token_late, head.taps):
        assert share_of_chains_changed(inputs_at) >= 0.5
