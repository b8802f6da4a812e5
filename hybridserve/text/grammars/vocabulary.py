"""Adapts a tokenizer for llguidance, and compiles grammars against it."""

import dataclasses
from collections.abc import Collection

import llguidance
from tokenizers import Tokenizer

from hybridserve.text.tokenizer import copy_with_flags

_SPECIAL = b"\xff"
"""llguidance's prefix for a special token's bytes, which no text in a grammar matches."""


@dataclasses.dataclass(frozen=True)
class _TokenizerAdapter:
    """A tokenizer in the form that `llguidance.TokenizerWrapper` takes."""

    tokenizer: Tokenizer
    tokens: list[bytes]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids


class Vocabulary:
    """llguidance's view of a tokenizer.

    Added tokens such as `</think>` count as their text, so a grammar constrains just what the parser reads.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: Collection[int]) -> None:
        if not end_tokens:
            raise ValueError("This checkpoint names no end token, which a constrained reply needs.")
        self.end_tokens, ends = frozenset(end_tokens), sorted(end_tokens)
        self.everything = b"\xff" * 4 * -(-size // 32)
        added, known = tokenizer.get_added_tokens_decoder(), tokenizer.get_vocab_size()
        usual = llguidance.LLTokenizer(tokenizer.to_str(), max(size, known), ends)
        self.pieces = []
        for token in range(size):
            special = added[token].special if token in added else usual.is_special_token(token)
            self.pieces.append((_SPECIAL if special or token in ends else b"") + usual.decode_bytes([token]))
        # What a grammar forces is text, even where it spells a special token.
        end_texts = {added[end].content for end in ends if end in added}
        text_encoder = copy_with_flags(tokenizer, end_texts, special=True)
        text_encoder.encode_special_tokens = True
        self.encode = _TokenizerAdapter(text_encoder, self.pieces, ends[0])
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self.encode), eos_token=ends)

    def only(self, *tokens: int) -> bytes:
        """Returns the bitmask that allows only these tokens."""
        mask = bytearray(len(self.everything))
        for token in tokens:
            mask[token // 8] |= 1 << token % 8
        return bytes(mask)

    def consume_without_gil(self, matcher: llguidance.LLMatcher, tokens: list[int]) -> None:
        """Gives a matcher its tokens. llguidance releases the GIL for that only in a batch of two or more."""
        executor, failed = llguidance.LLExecutor(1), llguidance.LLMatcher(self._tokenizer, "", log_level=0)
        for token in tokens:
            executor.consume_token_par([(matcher, token), (failed, 0)])

    def compile(self, grammar: str) -> llguidance.LLMatcher:
        """Compiles a grammar. It tries one token and rolls it back, so most faults show before a step."""
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0)
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        allowed &= ~int.from_bytes(self.only(*self.end_tokens), "little")
        if allowed and matcher.consume_token(allowed.bit_length() - 1):
            matcher.rollback(1)
        if matcher.is_error():
            cause = matcher.get_error().splitlines()[0][:300].rstrip(".")
            raise ValueError(f"The reply's schema or grammar cannot be enforced ({cause}).")
        return matcher
