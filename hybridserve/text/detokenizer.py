"""Turns tokens into text: a reply's as its tokens arrive, and a single token's for logprobs."""

import functools
import re
from typing import Any, NamedTuple

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from hybridserve.sampling_params import SamplingParams
from hybridserve.text.parsers.shape import ReplyShape
from hybridserve.text.stop_strings import StopFinder

_CONTEXT_TOKENS = 6
"""How much of the prompt the decoder sees. Some tokenizers drop a space that starts a text."""


class IncrementalDetokenizer:
    """Builds one reply's text token by token, and cuts it at a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], params: SamplingParams, shape: ReplyShape | None = None
    ) -> None:
        """`shape` is that of a chat's reply, and None for a raw prompt."""
        self._tokenizer, self._params = tokenizer, params
        context = prompt[-_CONTEXT_TOKENS:]
        whole = not tokenizer.decode(context).endswith("\ufffd")
        self._stream = DecodeStream(context if whole else [], params.skip_special_tokens)
        self._undecoded: list[int] = []
        self._text = ""
        self._stops = StopFinder(params.stop_strings, shape) if params.stop_strings else None
        self.can_stop = self._stops is not None

    @property
    def settled(self) -> str:
        """The text so far, less an ending that could still become a stop string. It only ever grows."""
        return self._text[: self._stops.settled] if self._stops else self._text

    def add(self, token: int, *, may_stop: bool) -> str | None:
        """Appends a token's text, and returns the stop string that it completes, if any."""
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:  # the library's only type, raised where a token rewrites the text before it
            self._stream = DecodeStream([], self._params.skip_special_tokens)
            piece = self._stream.step(self._tokenizer, token)
        if piece is None:  # part of a character
            self._undecoded.append(token)
            return None
        self._undecoded.clear()
        self._text += piece
        if not (found := self._stops and self._stops.find(self._text, may_stop=may_stop)):
            return None
        self._text = self._text[: found.end if self._params.include_stop_str_in_output else found.start]
        return found.stop

    def finish(self) -> None:
        """Releases the text that was held back."""
        self._text += self._tokenizer.decode(self._undecoded, self._params.skip_special_tokens)
        self._undecoded.clear()
        self._stops = None


class TokenPiece(NamedTuple):
    """One token's name in logprobs, and its bytes."""

    name: str
    data: bytes
    special: bool


class TokenPieces:
    """Gives each token's name and bytes, even if it is only part of a character."""

    def __init__(self, tokenizer: Any | None) -> None:
        """With no tokenizer, tokens are named by their ids."""
        self._backend = tokenizer.backend_tokenizer if tokenizer is not None else None
        self._added = self._backend.get_added_tokens_decoder() if self._backend else {}
        self.piece = functools.cache(self._piece)

    def name(self, token: int, *, as_id: bool) -> str:
        return f"token_id:{token}" if as_id else self.piece(token).name

    def _piece(self, token: int) -> TokenPiece:
        token_str = self._backend.id_to_token(token) if self._backend else None
        if self._backend is None or token_str is None:  # a model can have more logits than there are tokens
            return TokenPiece(f"token_id:{token}", b"", special=False)
        text = self._backend.decode([token], False)
        if "\ufffd" in text and "\ufffd" not in token_str:
            data = _raw_bytes(token_str)
            if data != text.encode():  # part of a character
                return TokenPiece("bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data, special=False)
        if token_str.startswith("\u2581"):  # SentencePiece drops a space that starts a text
            text = token_str.replace("\u2581", " ")
        return TokenPiece(text, text.encode(), token in self._added and self._added[token].special)


def _raw_bytes(token_str: str) -> bytes:
    if fallback := re.fullmatch("<0x([0-9A-F]{2})>", token_str):
        return bytes.fromhex(fallback[1])
    return b"".join(_BYTE_OF.get(character) or character.encode() for character in token_str)


# Byte-level tokenizers spell a visible byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): bytes([byte]) for byte in _VISIBLE} | {
    chr(0x100 + index): bytes([byte]) for index, byte in enumerate(sorted({*range(0x100)} - {*_VISIBLE}))
}
