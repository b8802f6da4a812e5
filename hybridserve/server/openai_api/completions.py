"""Answers `/v1/completions`."""

import codecs
import dataclasses
from typing import Any

from hybridserve.engine.request import Request
from hybridserve.errors import about_prompt
from hybridserve.outputs import CompletionOutput, Logprob, RequestOutput
from hybridserve.sampling_params import SamplingParams
from hybridserve.server.integers import with_integers
from hybridserve.server.openai_api.bodies import CompletionBody
from hybridserve.server.openai_api.exchange import (
    ChoiceRenderer,
    OpenAIExchange,
    by_token_id,
    likeliest_first,
)
from hybridserve.server.protocol import Caller, Json, finite
from hybridserve.text.detokenizer import TokenPieces
from hybridserve.text.events import ReplyEvent, TextDelta
from hybridserve.text.input_processor import InputProcessor

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class _CompletionRenderer(ChoiceRenderer):
    _body: CompletionBody

    def __init__(self, index: int, body: CompletionBody, params: SamplingParams, pieces: TokenPieces) -> None:
        super().__init__(index, body, params, pieces)
        self._offset, self._decoder = 0, _Utf8Decoder("replace")

    def _delta(self, events: list[ReplyEvent]) -> Json:
        text = "".join(event.text for event in events if isinstance(event, TextDelta))
        return {"text": text} if text else {}

    def _fields(self, delta: Json, tokens: list[int], output: RequestOutput, reply: CompletionOutput) -> Json:
        body, text = self._body, delta.get("text", "")
        echoes = body.echo and not self._started
        fields: Json = {"text": (output.prompt or "") + text if echoes else text, "logprobs": None}
        if body.logprobs is not None:
            entries: list[Any] = (reply.logprobs or [])[self._sent_tokens :]
            offsets = self._prompt_offsets(output) if echoes else []
            offsets += map(self._reply_offset, tokens)
            if echoes:
                tokens, entries = output.prompt_token_ids + tokens, (output.prompt_logprobs or []) + entries
            fields["logprobs"] = self._logprobs(tokens, entries) | {"text_offset": offsets}
        shows_prompt = body.return_token_ids and not self._started
        fields["prompt_token_ids"] = output.prompt_token_ids if shows_prompt else None
        if not body.stream:
            asked = "prompt_logprobs" in body.model_fields_set
            fields["prompt_logprobs"] = by_token_id(output.prompt_logprobs) if asked else None
        return fields

    def _logprobs(self, tokens: list[int], entries: list[dict[int, Logprob] | None]) -> Json:
        pairs = zip(tokens, entries, strict=True)
        return {
            "tokens": list(map(self._name, tokens)),
            "token_logprobs": [entry and finite(entry[token].logprob) for token, entry in pairs],
            "top_logprobs": [entry and self._top(entry) for entry in entries],
        }

    def _top(self, entry: dict[int, Logprob]) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in likeliest_first(entry):
            top.setdefault(self._name(token), logprob)
        return top

    def _prompt_offsets(self, output: RequestOutput) -> list[int]:
        """Returns where each of the prompt's tokens starts in its text."""
        text, decoder = output.prompt or "", _Utf8Decoder("replace")
        offsets, offset = [], 0
        for token in output.prompt_token_ids:
            offsets.append(min(offset, len(text)))
            piece = self._pieces.piece(token)
            characters = decoder.decode(piece.data)
            if not text.startswith(characters, offset):  # the tokenizer added this token, or a space to it
                characters = "" if piece.special else characters.removeprefix(" ")
            offset += len(characters)
        self._offset = len(text)
        return offsets

    def _reply_offset(self, token: int) -> int:
        """Returns where the reply's next token starts in the text."""
        offset, piece = self._offset, self._pieces.piece(token)
        if not (piece.special and self._params.skip_special_tokens):
            self._offset += len(self._decoder.decode(piece.data))
        return offset


class CompletionExchange(OpenAIExchange):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    body_type = CompletionBody
    body: CompletionBody

    def __init__(self, body: CompletionBody, caller: Caller) -> None:
        self._prompts = _prompt_list(with_integers(body.prompt, list[int | list[int]]))
        # The engine always samples a token, which a request that only scores its prompt never sees.
        self._only_echoes = body.echo and body.max_tokens == 0
        if self._only_echoes and body.lists_logprobs:
            raise ValueError("logprob_token_ids is for a reply's tokens, so max_tokens must not be 0.")
        fields: dict[str, Any] = {"max_tokens": 1 if self._only_echoes else body.max_tokens}
        if body.echo and body.logprobs is not None:
            fields["prompt_logprobs"] = body.logprobs
        params = body.sampling(logprobs=body.logprobs, **fields)
        super().__init__(body, caller.model, params, len(self._prompts))

    def _request(self, processor: InputProcessor, prompt: int, params: SamplingParams) -> Request:
        given = self._prompts[prompt]
        kind = "prompt" if isinstance(given, str) else "prompt_token_ids"
        fields = {kind: given, "cache_salt": self.cache_salt}
        try:
            request = processor.from_prompt(f"{self._id}-{prompt}", fields, params, clamp=True)
        except ValueError as error:
            raise about_prompt(error, prompt, self.num_prompts) from None
        if self.body.echo and request.prompt is None and processor.tokenizer is not None:
            return dataclasses.replace(request, prompt=processor.decode(request.tokens))
        return request

    def _renderer(self, index: int, pieces: TokenPieces) -> ChoiceRenderer:
        return _CompletionRenderer(index, self.body, self.params, pieces)

    def _visible(self, output: RequestOutput) -> RequestOutput:
        if not self._only_echoes:
            return output
        nothing: Json = {"text": "", "token_ids": [], "logprobs": [], "stop_reason": None}
        replies = [
            dataclasses.replace(reply, **nothing, finish_reason=reply.finish_reason and "length")
            for reply in output.outputs
        ]
        return dataclasses.replace(output, outputs=replies)


def _prompt_list(prompt: Any) -> list[Any]:
    if isinstance(prompt, str):
        return [prompt]
    if not isinstance(prompt, list) or not prompt:
        raise ValueError("prompt must be a string, a list of token ids, or a non-empty list of either.")
    return prompt if isinstance(prompt[0], str | list) else [prompt]
