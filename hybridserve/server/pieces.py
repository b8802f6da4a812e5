"""Tokens as the API shows them."""

import functools
import math
import re
from typing import Any, NamedTuple

from hybridserve.outputs import Logprob

_FLOOR = -9999.0
"""OpenAI's logprob for an impossible token. JSON has no infinity."""


class Piece(NamedTuple):
    name: str
    data: bytes
    special: bool


class Pieces:
    def __init__(self, tokenizer: Any | None) -> None:
        """With no tokenizer, tokens are named by their ids."""
        self._backend = tokenizer.backend_tokenizer if tokenizer is not None else None
        self._added = self._backend.get_added_tokens_decoder() if self._backend else {}
        self.piece = functools.cache(self._piece)

    def name(self, token: int, *, as_id: bool) -> str:
        return f"token_id:{token}" if as_id else self.piece(token).name

    def _piece(self, token: int) -> Piece:
        spelling = self._backend.id_to_token(token) if self._backend else None
        if self._backend is None or spelling is None:  # a model can have more logits than there are tokens
            return Piece(f"token_id:{token}", b"", special=False)
        text = self._backend.decode([token], False)
        if "\ufffd" in text and "\ufffd" not in spelling:
            data = _raw_bytes(spelling)
            if data != text.encode():  # part of a character
                return Piece("bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data, special=False)
        if spelling.startswith("\u2581"):  # SentencePiece drops a space that starts a text
            text = spelling.replace("\u2581", " ")
        return Piece(text, text.encode(), token in self._added and self._added[token].special)


def _raw_bytes(spelling: str) -> bytes:
    if fallback := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
        return bytes.fromhex(fallback[1])
    return b"".join(_BYTE_OF.get(character) or character.encode() for character in spelling)


# Byte-level tokenizers spell a visible byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): bytes([byte]) for byte in _VISIBLE} | {
    chr(0x100 + index): bytes([byte]) for index, byte in enumerate(sorted({*range(0x100)} - {*_VISIBLE}))
}


def finite(logprob: float) -> float:
    return max(logprob, _FLOOR) if math.isfinite(logprob) else _FLOOR


def likeliest_first(entry: dict[int, Logprob]) -> list[tuple[int, float]]:
    return sorted(((token, finite(each.logprob)) for token, each in entry.items()), key=lambda pair: -pair[1])


def by_token_id(entries: list[dict[int, Logprob] | None] | None) -> list[Any] | None:
    """vLLM's form of `prompt_logprobs`."""
    return entries and [
        entry and {token: vars(each) | {"logprob": finite(each.logprob)} for token, each in entry.items()}
        for entry in entries
    ]
