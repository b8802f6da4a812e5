"""`/v1/completions`."""

import codecs
import dataclasses
from typing import Any

from hybridserve.engine.request import Request
from hybridserve.outputs import CompletionOutput, Logprob, RequestOutput
from hybridserve.sampling_params import SamplingParams
from hybridserve.server.exchange import Choice, Exchange, Json
from hybridserve.server.pieces import Pieces, by_token_id, finite, likeliest_first
from hybridserve.server.protocol import CompletionBody
from hybridserve.server.tokenizer_api import decode, encode
from hybridserve.text.input_processor import InputProcessor

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class CompletionExchange(Exchange):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    body: CompletionBody

    def __init__(self, body: CompletionBody, model: str, pieces: Pieces) -> None:
        self._pieces, self._prompts = pieces, _listed(body.prompt)
        # The engine always samples a token, which a request that only scores its prompt never sees.
        self._only_echoes = body.echo and body.max_tokens == 0
        own: dict[str, Any] = {"max_tokens": 1 if self._only_echoes else body.max_tokens}
        if body.echo and body.logprobs is not None:
            own["prompt_logprobs"] = body.logprobs
        super().__init__(body, model, body.sampling(logprobs=body.logprobs, **own), len(self._prompts))

    def requests(self, input_processor: InputProcessor, params: list[SamplingParams]) -> list[Request]:
        requests = []
        for index, prompt in enumerate(self._prompts):
            try:
                requests.append(self._request(input_processor, f"{self.id}-{index}", prompt, params[index]))
            except ValueError as error:
                raise ValueError(f"Prompt at index {index}: {error}" if self.prompts > 1 else error) from None
        return requests

    def choice(self, index: int) -> Choice:
        return _TextChoice(index, self.body, self.params, self._pieces)

    def shown(self, output: RequestOutput) -> RequestOutput:
        if not self._only_echoes:
            return output
        nothing: Json = {"text": "", "token_ids": [], "logprobs": [], "stop_reason": None}
        replies = [
            dataclasses.replace(reply, **nothing, finish_reason=reply.finish_reason and "length")
            for reply in output.outputs
        ]
        return dataclasses.replace(output, outputs=replies)

    def _request(
        self, input_processor: InputProcessor, request_id: str, prompt: Any, params: SamplingParams
    ) -> Request:
        fields = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        if isinstance(prompt, str) and not self.body.add_special_tokens:
            fields["prompt_token_ids"] = encode(input_processor, prompt, add_special_tokens=False)
        request = input_processor.from_prompt(
            request_id, fields | {"cache_salt": self.body.cache_salt}, params
        )
        if self.body.echo and request.prompt is None and input_processor.tokenizer is not None:
            return dataclasses.replace(request, prompt=decode(input_processor, request.tokens))
        return request


def _listed(prompt: Any) -> list[Any]:
    if isinstance(prompt, str):
        return [prompt]
    if not isinstance(prompt, list) or not prompt:
        raise ValueError("prompt must be a string, a list of token ids, or a non-empty list of either.")
    return prompt if isinstance(prompt[0], str | list) else [prompt]


class _TextChoice(Choice):
    def __init__(self, index: int, body: CompletionBody, params: SamplingParams, pieces: Pieces) -> None:
        super().__init__(index)
        self._body, self._pieces, self._skips_special = body, pieces, params.skip_special_tokens
        self._sent_text = self._offset = 0
        self._decoder = _Utf8Decoder("replace")

    def news(self, output: RequestOutput, reply: CompletionOutput) -> Json | None:
        body, first = self._body, output.outputs[0]
        if output.prompt_logprobs is not None and not (first.token_ids or first.finish_reason):
            return None  # the first sample scores the prompt for them all
        text, tokens = reply.text[self._sent_text :], reply.token_ids[self.sent_tokens :]
        per_token = body.logprobs is not None or body.return_token_ids
        if self.started and not (text or reply.finish_reason or (tokens and per_token)):
            return None
        self._sent_text = len(reply.text)
        echoes = body.echo and not self.started
        news: Json = {"text": (output.prompt or "") + text if echoes else text, "logprobs": None}
        if body.logprobs is not None:
            entries: list[Any] = (reply.logprobs or [])[self.sent_tokens :]
            offsets = self._prompt_offsets(output) if echoes else []
            offsets += map(self._reply_offset, tokens)
            if echoes:
                tokens, entries = output.prompt_token_ids + tokens, (output.prompt_logprobs or []) + entries
            news["logprobs"] = self._logprobs(tokens, entries) | {"text_offset": offsets}
        if body.return_token_ids and not self.started:
            news["prompt_token_ids"] = output.prompt_token_ids
        if "prompt_logprobs" in body.model_fields_set:
            news["prompt_logprobs"] = by_token_id(output.prompt_logprobs)
        return news

    def _logprobs(self, tokens: list[int], entries: list[dict[int, Logprob] | None]) -> Json:
        return {
            "tokens": list(map(self._name, tokens)),
            "token_logprobs": [
                e and finite(e[token].logprob) for token, e in zip(tokens, entries, strict=True)
            ],
            "top_logprobs": [entry and self._top(entry) for entry in entries],
        }

    def _top(self, entry: dict[int, Logprob]) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in likeliest_first(entry):
            top.setdefault(self._name(token), logprob)
        return top

    def _name(self, token: int) -> str:
        return self._pieces.name(token, as_id=self._body.return_tokens_as_token_ids)

    def _prompt_offsets(self, output: RequestOutput) -> list[int]:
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
        offset, piece = self._offset, self._pieces.piece(token)
        if not (piece.special and self._skips_special):
            self._offset += len(self._decoder.decode(piece.data))
        return offset
