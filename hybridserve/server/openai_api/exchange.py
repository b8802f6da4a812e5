"""What chats and completions share: choices, the chunks around them, and the usage.

A whole reply is rendered as a stream's only chunk would be, so the two cannot differ.
"""

import abc
import time
import uuid
from collections.abc import Iterator
from typing import Any, ClassVar

from hybridserve.engine.output_processor import changed_replies
from hybridserve.engine.request import Request
from hybridserve.outputs import CompletionOutput, Logprob, RequestOutput
from hybridserve.sampling_params import SamplingParams
from hybridserve.server.errors import ApiError
from hybridserve.server.openai_api.bodies import GenerationBody
from hybridserve.server.protocol import Exchange, Json, Outputs, finite, prioritised, to_json
from hybridserve.text.detokenizer import TokenPieces
from hybridserve.text.events import Finish, ReplyEvent
from hybridserve.text.grammars.builder import may_constrain
from hybridserve.text.input_processor import InputProcessor

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_NULL_IN_WHOLE = dict.fromkeys(
    ("service_tier", "system_fingerprint", "kv_transfer_params", "ec_transfer_params", "metrics")
)
_NULL_IN_WHOLE_CHOICE = dict.fromkeys(("routed_experts", "weight_versions"))
"""vLLM sends these as null, and a program that was written against it may read them."""


class OpenAIExchange(Exchange):
    """What the two routes share: `n` choices for each prompt, the chunks around them, and the usage."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    body: GenerationBody

    def __init__(self, body: GenerationBody, model: str, params: SamplingParams, num_prompts: int) -> None:
        self.body, self.params, self.num_prompts = body, params, num_prompts
        self.streams, self.cache_salt = body.stream, body.cache_salt
        self.constrained = may_constrain(params, getattr(body, "tools", None))
        self._id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        kind = self.chunk_object if body.stream else self.whole_object
        self._head = {"id": self._id, "object": kind, "created": int(time.time()), "model": model}
        self._outputs: Outputs = {}
        self._rendered: dict[int, list[CompletionOutput]] = {}

    def requests(self, processor: InputProcessor, params: list[SamplingParams]) -> list[Request]:
        requests = [self._request(processor, prompt, each) for prompt, each in enumerate(params)]
        requests = [prioritised(processor, request, self.body.priority) for request in requests]
        self._readers = list(map(processor.reader, requests))
        choices = range(self.num_prompts * self.body.n)
        self._renderers = [self._renderer(index, processor.pieces) for index in choices]
        return requests

    def whole(self, outputs: Outputs) -> Json:
        choices = [choice | _NULL_IN_WHOLE_CHOICE for choice in self._render(dict(sorted(outputs.items())))]
        fields = {"choices": choices, "usage": self._usage(), **self._prompt_fields()}
        return self._head | fields | _NULL_IN_WHOLE

    def chunks(self, outputs: Outputs) -> Iterator[str]:
        options, first = self.body.stream_options, not self._outputs
        choices = list(self._render(outputs))  # all first, so that the usage sent with each counts them all
        usage = self._usage() if options.include_usage and options.continuous_usage_stats else None
        for choice in choices:
            chunk = {**self._head, "choices": [choice]}
            if options.include_usage:
                chunk["usage"] = usage
            if first:
                chunk, first = chunk | self._prompt_fields(), False
            yield _sse(chunk)

    def closing_chunks(self, error: ApiError | None) -> Iterator[str]:
        if error:
            yield _sse(self.error_body(error))
        elif self.body.stream_options.include_usage:
            yield _sse({**self._head, "choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    @staticmethod
    def error_body(error: ApiError) -> Json:
        usual = "server_error" if error.status >= 500 else "invalid_request_error"
        kind = _ERROR_TYPES.get(error.status, usual)
        return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}

    @abc.abstractmethod
    def _request(self, processor: InputProcessor, prompt: int, params: SamplingParams) -> Request: ...

    @abc.abstractmethod
    def _renderer(self, index: int, pieces: TokenPieces) -> "ChoiceRenderer": ...

    def _visible(self, output: RequestOutput) -> RequestOutput:
        """Returns the output as the client is to see it."""
        return output

    def _prompt_fields(self) -> Json:
        """Returns further fields for the first chunk."""
        return {}

    def _render(self, outputs: Outputs) -> Iterator[Json]:
        """Yields an entry of "choices" for each reply that has something to send."""
        for prompt, output in outputs.items():
            self._outputs[prompt] = output = self._visible(output)
            first = output.outputs[0]
            if output.prompt_logprobs is not None and not (first.token_ids or first.finish_reason):
                continue  # every choice starts with the prompt's logprobs, which the first sample computes
            changed = changed_replies(output.outputs, self._rendered.get(prompt, []))
            self._rendered[prompt] = output.outputs
            for reply in changed:
                renderer = self._renderers[prompt * self.body.n + reply.index]
                if choice := renderer.render(self._readers[prompt].events(reply), output, reply):
                    yield choice

    def _usage(self) -> Json:
        outputs = self._outputs.values()
        prompt = sum(len(output.prompt_token_ids) for output in outputs)
        completion = sum(len(reply.token_ids) for output in outputs for reply in output.outputs)
        reasoning = sum(each.finish.num_reasoning_tokens for each in self._renderers if each.finish)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(output.num_cached_tokens for output in outputs)},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }


class ChoiceRenderer(abc.ABC):
    """Renders one reply's events as entries of "choices"."""

    def __init__(self, index: int, body: Any, params: SamplingParams, pieces: TokenPieces) -> None:
        self._index, self._body, self._params, self._pieces = index, body, params, pieces
        self._sent_tokens = 0
        self._started = self._called = False
        self.finish: Finish | None = None

    def render(self, events: list[ReplyEvent], output: RequestOutput, reply: CompletionOutput) -> Json | None:
        """Returns the next entry, or None if there is nothing to send yet."""
        finish = events[-1] if events and isinstance(events[-1], Finish) else None
        if self.finish or not (reply.token_ids or finish):
            return None
        has_tokens = len(reply.token_ids) > self._sent_tokens
        shows_tokens = self._params.logprobs is not None or self._body.return_token_ids
        delta = self._delta(events)
        if self._started and not (delta or finish or (has_tokens and shows_tokens)):
            return None
        tokens = reply.token_ids[self._sent_tokens :]  # only now, as text can be held back for long
        fields = self._fields(delta, tokens, output, reply)
        fields |= {"index": self._index, "finish_reason": None, "stop_reason": None}
        if finish:
            made_calls = self._called and finish.reason == "stop"
            fields["finish_reason"] = "tool_calls" if made_calls else finish.reason
            fields["stop_reason"] = finish.stop_reason
        fields["token_ids"] = tokens if self._body.return_token_ids else None
        self._started, self.finish, self._sent_tokens = True, finish, len(reply.token_ids)
        return fields

    @abc.abstractmethod
    def _delta(self, events: list[ReplyEvent]) -> Json:
        """Renders the events. The result is empty if they add nothing that the client sees."""

    @abc.abstractmethod
    def _fields(self, delta: Json, tokens: list[int], output: RequestOutput, reply: CompletionOutput) -> Json:
        """Returns the route's fields, for that delta and the tokens that have not been sent."""

    def _name(self, token: int) -> str:
        return self._pieces.name(token, as_id=self._body.return_tokens_as_token_ids)


def _sse(chunk: Json) -> str:
    return f"data: {to_json(chunk)}\n\n"


def likeliest_first(entry: dict[int, Logprob]) -> list[tuple[int, float]]:
    return sorted(((token, finite(each.logprob)) for token, each in entry.items()), key=lambda pair: -pair[1])


def by_token_id(entries: list[dict[int, Logprob] | None] | None) -> list[Any] | None:
    """Returns `prompt_logprobs` in vLLM's form."""
    return entries and [
        entry and {token: vars(each) | {"logprob": finite(each.logprob)} for token, each in entry.items()}
        for entry in entries
    ]
