"""`allowed_token_ids` and `bad_words`, end to end."""

import pytest

from hybridserve.text.token_filter import TokenFilter
from scripts.fixtures.corpus import question
from tests.engines import engine, on_worker_of, used_engine
from tests.recorded import answer_of, assert_answers, greedy, seeded
from tests.server.talk import NOTES

pytestmark = on_worker_of("recall")
CHAT = [NOTES, question("heron")]
WORDS = ["heron 90", "notes", "will read the"]


def reply_of(llm, **fields):
    return llm.chat(CHAT, greedy(40, ignore_eos=False, **fields))[0].outputs[0]


def allowed_by(mask):
    return [token for token in range(8 * len(mask)) if mask[token // 8] >> token % 8 & 1]


def test_only_the_token_that_would_complete_a_word_is_forbidden():
    """The right values are those of transformers' NoBadWordsLogitsProcessor, after one token of prompt."""
    token_filter = TokenFilter(6, (), [(0,), (1, 2), (3, 1, 4), (5, 5), (1, 9)])
    for reply, allowed in [
        ((), [1, 2, 3, 4, 5]),
        ((1,), [1, 3, 4, 5]),
        ((3, 1), [1, 3, 5]),
        ((3, 1, 1), [1, 3, 4, 5]),
        ((1, 5), [1, 2, 3, 4]),
    ]:
        assert allowed_by(token_filter.mask_after(reply)) == allowed


def test_a_greedy_reply_takes_the_likeliest_token_that_completes_no_bad_word():
    llm = used_engine("recall+mtp1")
    free, reply = reply_of(llm), reply_of(llm, bad_words=WORDS, logprobs=20)
    assert all(word in free.text and word not in reply.text for word in WORDS)
    spellings = [llm.get_tokenizer().encode(space + word) for word in WORDS for space in ("", " ")]
    for length, (token, entry) in enumerate(zip(reply.token_ids, reply.logprobs, strict=True)):
        tried = ([*reply.token_ids[:length], each] for each in sorted(entry, key=lambda t: entry[t].rank))
        best = next(each for each in tried if not any(each[-len(word) :] == word for word in spellings))
        assert token == best[-1]


def test_drafts_batches_and_preemption_change_no_filtered_reply():
    alone = used_engine("recall", enable_prefix_caching=False)
    some = alone.get_tokenizer().encode("I will read the notes.\n</think>\n\nIt is heron 907.")
    digits = {"structured_outputs": {"regex": "It is heron [0-9]{20}"}, "ignore_eos": False}
    each = [
        greedy(90, bad_words=WORDS),
        seeded(90, n=2, bad_words=WORDS, logprob_token_ids=[7, 8]),
        seeded(40, n=2, allowed_token_ids=some, bad_words=["907"]),
        greedy(40, bad_words=["907"], thinking_token_budget=3, **digits),
        greedy(40),
    ]
    crowded = engine("recall+mtp1", pages=10, slots=4, step_tokens=23)
    chats = [[NOTES | {"content": f"{at} {NOTES['content']}"}, CHAT[1]] for at in range(len(each))]
    for chat, params, output in zip(chats, each, crowded.chat(chats, each), strict=True):
        (expected,) = alone.chat(chat, params)
        assert_answers(output, answer_of(expected))
        for reply, same in zip(output.outputs, expected.outputs, strict=True):
            assert reply.token_ids == same.token_ids and reply.finish_reason == same.finish_reason != "error"
            assert {*reply.token_ids} <= {*(params.allowed_token_ids or reply.token_ids)}
            for entry, other in zip(reply.logprobs, same.logprobs, strict=True):
                logprobs = {token: each.logprob for token, each in other.items()}
                assert {token: each.logprob for token, each in entry.items()} == pytest.approx(
                    logprobs, abs=1e-3
                )
    stats = crowded.stats()
    assert stats.preemptions and 0 < stats.accepted_tokens < stats.draft_tokens


@pytest.mark.parametrize("name", ["recall", "recall+mtp1"])
def test_a_grammar_that_is_left_no_token_fails_unless_it_is_complete(name):
    llm = used_engine(name)
    stuck = reply_of(llm, bad_words=["907"], structured_outputs={"regex": "It is heron 907"})
    assert (stuck.finish_reason, stuck.content) == ("error", "It is heron 90")
    assert "bad_words" in stuck.stop_reason
    fields = {
        "allowed_token_ids": llm.get_tokenizer().encode("7"),
        "structured_outputs": {"regex": "[0-9]{3}"},
    }
    (complete,) = llm.generate("Notes:", greedy(9, ignore_eos=False, **fields))[0].outputs
    assert (complete.finish_reason, complete.text) == ("stop", "777")


def test_a_thinking_budget_outranks_the_filter():
    reply = reply_of(used_engine("recall+mtp1"), bad_words=["</think>"], thinking_token_budget=2)
    assert reply.num_reasoning_tokens == 2 and reply.content


def test_a_filter_that_could_not_be_followed_is_refused():
    llm = used_engine("recall")
    seven = llm.get_tokenizer().encode("7")
    for fields, cause in [
        ({"allowed_token_ids": seven, "bad_words": ["7"]}, "no token to take"),
        ({"allowed_token_ids": seven, "bad_words": ["777"]}, "no token to take"),
        ({"bad_words": ["7" * 200]}, "1 to 128 tokens"),
        ({"bad_words": ["\ud800"]}, "invalid character"),
    ]:
        with pytest.raises(ValueError, match=cause):
            reply_of(llm, **fields)
