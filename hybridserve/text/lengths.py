"""Refuses or shortens a text that is far over the context, without tokenising all of it.

Tokenising takes about a second and 100 MB for each 400 KB. A text's size says little of its tokens, since
one token can be hundreds of bytes and a normalizer can drop any number. So they are counted a window at a
time, until there are too many.
"""

import bisect
import functools
import re
from typing import Any

from tokenizers import AddedToken, Tokenizer

from hybridserve.errors import ContextLengthError
from hybridserve.text.truncation import Truncation
from hybridserve.utils.cancellation import checkpoint

MIN_COUNTED = 1 << 16
"""A text of so many tokens, or of twice the context, is never refused here. So its error has its length."""
_MIN_MARGIN, _MARGINS_IN_WINDOW = 1024, 16
_TOKENS_PER_CUT = 8
"""More than a cut can add, by a prefixed space or a character whose bytes are split among tokens."""
_DROPS_BY_REGEX = re.compile(rb'"Replace","pattern":\{"Regex"|"behavior":"Removed"')


class LengthGuard:
    """Stands before a tokenizer, and refuses the texts that would cost much and could not be used."""

    def __init__(self, backend: Tokenizer, context: int) -> None:
        self._backend, self._context = backend, context
        self._max_tokens = max(2 * context, MIN_COUNTED)

    def check(self, text: str, backend: Tokenizer | None = None) -> None:
        """Raises `ContextLengthError` for too many tokens. `backend` is a variant of the tokenizer."""
        affordable = 2 * self._max_tokens  # in bytes, which have at most about a token each
        if 4 * len(text) <= affordable or self._drops_by_regex:
            return
        text = self._without_stripped_space(text)
        start, count, bytes_left = 0, 0, _size(text)
        while count + bytes_left > affordable and start + self._window < len(text):
            checkpoint()
            tokens, characters = self._count(text[start : start + self._window], backend or self._backend)
            count += max(tokens - _TOKENS_PER_CUT, 0)
            if count > self._max_tokens:
                raise ContextLengthError(
                    f"The prompt has over {self._max_tokens:,} tokens, "
                    f"which leaves no room for a reply in a context of {self._context:,}.",
                    count,
                    self._context,
                )
            bytes_left -= _size(text[start : start + characters])
            start += characters

    def shortened(self, text: str, truncation: Truncation, backend: Tokenizer | None = None) -> str:
        """Drops most of what a truncation will drop. What is left has more tokens than that will keep."""
        if len(text) <= 2 * self._window or self._drops_by_regex:
            return text
        backend, keeps_end, count = backend or self._backend, truncation.side == "left", 0
        for size in range(self._window, len(text) - self._window, self._window):
            checkpoint()
            start = len(text) - size if keeps_end else size - self._window
            window = text[start : start + self._window]
            window = window.strip() if self._stripping_tokens else window  # one outside it may swallow that
            (tokens,) = backend.encode_batch_fast([window], add_special_tokens=False)
            if (count := count + max(len(tokens) - _TOKENS_PER_CUT, 0)) > truncation.length:
                size += self._window  # so that the tokens which this cut changes are dropped too
                return text[-size:] if keeps_end else text[:size]
        return text

    def _count(self, window: str, backend: Tokenizer) -> tuple[int, int]:
        """Returns how many tokens start the window whatever follows it, and the characters that they cover.

        They end before the window's margin, and if possible with a word, after which tokenising starts anew.
        """
        encoding: Any = backend.encode_batch([window], add_special_tokens=False)[0]  # releases the GIL
        end = len(window) - self._margin

        def start_of(token: int) -> int:
            return encoding.token_to_chars(token)[0]

        last = bisect.bisect_right(range(len(encoding)), end, key=start_of) - 1
        if last > 0:
            first_of_word = encoding.word_to_tokens(encoding.token_to_word(last))[0]
            for token in first_of_word, last:
                if start_of(token) > end // 2:
                    return token, start_of(token)
        return max(last, 0), end  # the rest is dropped, or is one unknown token

    def _without_stripped_space(self, text: str) -> str:
        """Drops the white space that added tokens swallow, which may reach beyond any window."""
        for token in self._stripping_tokens:
            parts = text.split(token.content)
            if token.lstrip:
                parts[:-1] = map(str.rstrip, parts[:-1])
            if token.rstrip:
                parts[1:] = map(str.lstrip, parts[1:])
            text = token.content.join(parts)
        return text

    @functools.cached_property
    def _stripping_tokens(self) -> list[AddedToken]:
        return [
            token
            for token in self._backend.get_added_tokens_decoder().values()
            if token.lstrip or token.rstrip
        ]

    @functools.cached_property
    def _drops_by_regex(self) -> bool:
        """Whether a regex deletes or replaces text. No window could show how much of it a match takes."""
        steps = self._backend.normalizer, self._backend.pre_tokenizer
        return any(_DROPS_BY_REGEX.search(step.__getstate__()) for step in steps if step is not None)

    @functools.cached_property
    def _margin(self) -> int:
        """The characters at a window's end whose tokens may depend on what follows."""
        return max(_MIN_MARGIN, 2 * max(map(len, self._backend.get_vocab())))

    @property
    def _window(self) -> int:
        return _MARGINS_IN_WINDOW * self._margin


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())
