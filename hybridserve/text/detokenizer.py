"""A reply's text, built as its tokens arrive, and cut at a stop string."""

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from hybridserve.sampling_params import SamplingParams

_CONTEXT_TOKENS = 6
"""How much of the prompt the decoder sees. Some tokenizers drop a space that starts a text."""


class IncrementalDetokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], params: SamplingParams) -> None:
        self._tokenizer, self._params, self._stops = tokenizer, params, params.stop_strings
        context = prompt[-_CONTEXT_TOKENS:]
        whole = not tokenizer.decode(context).endswith("\ufffd")
        self._stream = DecodeStream(context if whole else [], params.skip_special_tokens)
        self._undecoded: list[int] = []
        self._text = ""
        self._held_back = max(map(len, self._stops), default=1) - 1

    @property
    def can_stop(self) -> bool:
        return bool(self._stops)

    @property
    def settled(self) -> str:
        """The text that no later token can take back, so each value extends the one before."""
        return self._text[: -self._held_back] if self._held_back else self._text

    def add(self, token: int, *, may_stop: bool) -> str | None:
        """Returns the stop string that this token completes, if any."""
        piece = self._decode(token)
        if piece is None:  # part of a character
            self._undecoded.append(token)
            return None
        self._undecoded.clear()
        known = len(self._text)
        self._text += piece
        return self._cut_at_stop(known) if may_stop and self._stops else None

    def finish(self) -> None:
        self._text += self._tokenizer.decode(self._undecoded, self._params.skip_special_tokens)
        self._undecoded.clear()
        self._held_back = 0

    def _decode(self, token: int) -> str | None:
        try:
            return self._stream.step(self._tokenizer, token)
        except Exception:  # the library's only type, raised where a token rewrites the text before it
            self._stream = DecodeStream([], self._params.skip_special_tokens)
            return self._stream.step(self._tokenizer, token)

    def _cut_at_stop(self, known: int) -> str | None:
        """Cuts at the stop string that is completed first, wherever in the new text that is."""
        starts = ((self._text.find(stop, max(known - len(stop) + 1, 0)), stop) for stop in self._stops)
        found = [(start + len(stop), start, stop) for start, stop in starts if start >= 0]
        if not found:
            return None
        end, start, stop = min(found)
        self._text = self._text[: end if self._params.include_stop_str_in_output else start]
        return stop
