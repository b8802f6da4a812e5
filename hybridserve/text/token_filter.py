"""Enforces `allowed_token_ids` and `bad_words`, with token masks like a grammar's."""

from collections.abc import Collection, Hashable, Iterable

import numpy as np
from tokenizers import Tokenizer

from hybridserve.text.grammars.masks import Constraints, TokenMasker
from hybridserve.text.parsers.loose_json import SURROGATE

MAX_WORD_TOKENS = 128
"""Limited because a reply's ending is looked up once for each length of word, after every token."""

type Tokens = tuple[int, ...]


def spellings_of(words: Iterable[str], tokenizer: Tokenizer) -> list[Tokens]:
    """Returns each word's tokens twice: as it starts a text, and as it follows a space."""
    texts = [space + (word.lstrip() or word) for word in words for space in ("", " ")]
    if SURROGATE.search("".join(texts)):
        raise ValueError("bad_words has an invalid character.")
    spellings = [tuple(each.ids) for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
    if not all(0 < len(spelling) <= MAX_WORD_TOKENS for spelling in spellings):
        raise ValueError(f"Each of bad_words must take 1 to {MAX_WORD_TOKENS} tokens.")
    return spellings


class TokenFilter:
    """Which tokens a request's replies may take. It never changes, so its samples share it."""

    def __init__(self, vocab_size: int, allowed: Tokens, bad_words: Iterable[Tokens]) -> None:
        """With no `allowed` tokens, all are."""
        self._completions: dict[Tokens, set[int]] = {}
        """By a bad word's tokens before its last, the tokens that would complete one."""
        for word in bad_words:
            if word[-1] < vocab_size:  # a tokenizer can have tokens that the model lacks
                self._completions.setdefault(word[:-1], set()).add(word[-1])
        kept = np.full(vocab_size, not allowed)
        kept[list(allowed)] = True
        kept[list(self._completions.pop((), ()))] = False
        self._mask = np.packbits(np.pad(kept, (0, -vocab_size % 32)), bitorder="little").tobytes()
        self._lengths = sorted(set(map(len, self._completions)))
        self.memory = max(self._lengths, default=0)
        """How many of a reply's last tokens its next mask depends on."""
        if kept.sum() <= sum(map(len, self._completions.values())):
            endings = (), *self._completions
            if not all(_allows_any(self.mask_after(ending)) for ending in endings):
                raise ValueError("bad_words and allowed_token_ids can leave a reply with no token to take.")

    def mask_after(self, reply: Tokens) -> bytes:
        """Returns the bitmask of the tokens that may follow. As in vLLM, a word starts within the reply."""
        endings = (reply[-length:] for length in self._lengths)
        banned = [token for ending in endings for token in self._completions.get(ending, ())]
        if not banned:
            return self._mask
        mask = bytearray(self._mask)
        for token in banned:
            mask[token // 8] &= ~(1 << token % 8)
        return bytes(mask)


class FilterMasker:
    """Tracks one sample under a `TokenFilter`, and joins its masks with those of a grammar or a budget."""

    active = True

    def __init__(
        self, token_filter: TokenFilter, constraints: Constraints | None, end_tokens: Collection[int]
    ) -> None:
        self._filter, self._end_tokens = token_filter, end_tokens
        self._other = TokenMasker(constraints) if constraints else None
        self._ending: Tokens = ()
        self._length = 0
        self._dead_end: int | None = None
        """The position in the reply at which the latest masks had no token that the grammar allows."""

    @property
    def grammar(self) -> Hashable | None:
        return self._other.grammar if self._other else None

    @property
    def error(self) -> str | None:
        if self._dead_end is not None and self._length > self._dead_end:
            return "The grammar failed: bad_words or allowed_token_ids forbid every token that it allows"
        return self._other.error if self._other else None

    def accept(self, token: int) -> None:
        self._length += 1
        if memory := self._filter.memory:
            self._ending = (*self._ending, token)[-memory:]
        if self._other:
            self._other.accept(token)

    def masks(self, drafts: list[int]) -> list[bytes]:
        self._dead_end = None
        others = self._other.masks(drafts) if self._other else None
        count = 1 + len(drafts) if others is None else len(others)
        masks = [self._filter.mask_after((*self._ending, *drafts[:place])) for place in range(count)]
        for place, other in enumerate(others or ()):
            own = np.frombuffer(masks[place], np.uint8)
            both = (own & np.frombuffer(other, np.uint8, len(own))).tobytes()  # llguidance's can be longer
            if _allows_any(both):
                masks[place] = both
            elif self.grammar is None:  # a thinking budget is forcing the end of the reasoning
                masks[place] = other
            else:
                return [*masks[:place], self._end(other, place)]
        return masks

    def _end(self, grammars: bytes, place: int) -> bytes:
        """Returns the mask that ends the reply. That is an error, unless the grammar may end here too."""
        mask = bytearray(len(grammars))
        for token in self._end_tokens:
            mask[token // 8] |= 1 << token % 8
        if not any(grammars[token // 8] >> token % 8 & 1 for token in self._end_tokens):
            self._dead_end = self._length + place
        return bytes(mask)


def _allows_any(mask: bytes) -> bool:
    return mask != bytes(len(mask))
