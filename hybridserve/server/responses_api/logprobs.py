"""Finds the logprobs of a reply's text, without those of its reasoning, its calls and their markers."""

import codecs
import dataclasses
from collections.abc import Iterator

from hybridserve.outputs import Logprob, RequestOutput
from hybridserve.server.protocol import Json, finite
from hybridserve.text.detokenizer import TokenPieces


class TextLogprobs:
    """Replays a reply a token at a time, since events say nothing of tokens. Text then follows its own."""

    def __init__(self, pieces: TokenPieces, top: int) -> None:
        self._pieces, self._top = pieces, top
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._tokens_read = self._characters_read = 0
        self._untaken: list[tuple[int, dict[int, Logprob]]] = []

    def steps(self, output: RequestOutput) -> Iterator[RequestOutput]:
        """Yields the output as it was after each new token."""
        (reply,) = output.outputs
        for position in range(self._tokens_read, len(reply.token_ids)):
            token, state = reply.token_ids[position], self._decoder.getstate()
            piece = self._pieces.piece(token)
            text, start = self._decoder.decode(piece.data), self._characters_read
            if start + len(text) > len(reply.text) and not (reply.finish_reason or piece.special):
                self._decoder.setstate(state)  # its text is held back, as it may start a stop string
                return
            self._tokens_read += 1
            if not reply.text.startswith(text, start):
                if piece.special or start == len(reply.text):  # it is not in the text
                    continue
                text = text.removeprefix(" ")  # SentencePiece drops a space that starts a text
            self._characters_read = min(start + len(text), len(reply.text))
            self._untaken.append((token, (reply.logprobs or [])[position]))
            so_far = dataclasses.replace(reply, text=reply.text[: self._characters_read], finish_reason=None)
            yield dataclasses.replace(output, outputs=[so_far])
        if reply.finish_reason:
            yield output

    def take(self, text: str, *, continues: bool) -> list[Json]:
        """Returns the logprobs of the last step's text. Markers may precede it, unless it continues one."""
        tokens, self._untaken = self._untaken, []
        first, missing = len(tokens), len(text.encode(errors="replace"))
        while first and (continues or missing > 0):
            first -= 1
            missing -= len(self._pieces.piece(tokens[first][0]).data)
        return [self._entry(token, rivals) for token, rivals in tokens[first:]]

    def _entry(self, token: int, rivals: dict[int, Logprob]) -> Json:
        likeliest = sorted(rivals, key=lambda rival: -finite(rivals[rival].logprob))[: self._top]
        top = [self._scored(rival, rivals[rival]) for rival in likeliest]
        return self._scored(token, rivals[token]) | {"top_logprobs": top}

    def _scored(self, token: int, score: Logprob) -> Json:
        piece = self._pieces.piece(token)
        return {"token": piece.name, "logprob": finite(score.logprob), "bytes": list(piece.data)}
