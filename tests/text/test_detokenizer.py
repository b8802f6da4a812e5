"""A reply's text, against the tokenizer's own decoding of the whole."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

import hybridserve
from hybridserve import SamplingParams
from hybridserve.text.detokenizer import IncrementalDetokenizer

TOKENIZER = Tokenizer.from_file(str(Path(hybridserve.__file__).parent / "demo_model" / "tokenizer.json"))
REPLY = "I will read the notes. It is héron 🦊 907."


def stream(tokens, **params):
    text, seen = IncrementalDetokenizer(TOKENIZER, [47, 314], SamplingParams(**params)), []
    for token in tokens:
        stop = text.add(token, may_stop=True)
        seen.append(text.settled)
        if stop:
            break
    text.finish()
    assert all(text.settled.startswith(earlier) for earlier in seen)
    return text.settled, len(seen)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 639), min_size=1, max_size=12))
def test_any_tokens_decode_as_the_whole_does(tokens):
    assert stream(tokens)[0] == TOKENIZER.decode(tokens)


def test_a_stray_byte_that_spoils_earlier_text_does_not_stop_the_engine():
    """With Llama 2's kind of decoder, one invalid byte turns the whole run of bytes before it invalid."""
    tokenizer = Tokenizer(models.BPE({"x": 0, "<0x41>": 1, "<0xE9>": 2}, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    text = IncrementalDetokenizer(tokenizer, [0], SamplingParams())
    for token in 1, 2, 0, 0:
        text.add(token, may_stop=True)
    assert text.settled.startswith("A") and text.settled.endswith("xx")


@pytest.mark.parametrize("keep", [False, True])
def test_every_substring_works_as_a_stop_string(keep):
    tokens = TOKENIZER.encode(REPLY).ids
    for stop in {REPLY[start : start + length] for start in range(len(REPLY)) for length in (1, 2, 5, 11)}:
        text, count = stream(tokens, stop=["never", stop], include_stop_str_in_output=keep)
        assert text == REPLY[: REPLY.index(stop) + keep * len(stop)]
        assert stop in TOKENIZER.decode(tokens[:count]) and stop not in TOKENIZER.decode(tokens[: count - 1])
