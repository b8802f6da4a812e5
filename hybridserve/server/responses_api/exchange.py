"""Answers `/v1/responses`: the response that wraps a reply's items, its usage, and how it ends.

A whole response is the last event of the stream that it would have been, so the two cannot differ.
"""

import collections
import itertools
import time
from collections.abc import Iterator
from typing import Any

from hybridserve.engine.request import Request
from hybridserve.sampling_params import SamplingParams
from hybridserve.server.errors import ApiError, PromptTooLong
from hybridserve.server.limits import check_schema_size
from hybridserve.server.openai_api.exchange import OpenAIExchange
from hybridserve.server.options import ServerOptions
from hybridserve.server.protocol import Caller, ConversationExchange, Json, Outputs, named_event
from hybridserve.server.responses_api.conversation import Conversation
from hybridserve.server.responses_api.fields import ResponsesBody
from hybridserve.server.responses_api.history import History
from hybridserve.server.responses_api.logprobs import TextLogprobs
from hybridserve.server.responses_api.output import OutputWriter
from hybridserve.server.responses_api.store import new_response_id
from hybridserve.server.responses_api.tools import Toolset
from hybridserve.text.events import TextDelta
from hybridserve.text.input_processor import InputProcessor

_ECHOED = "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id"


class ResponsesExchange(ConversationExchange):
    body_type = ResponsesBody
    body: ResponsesBody
    error_body = staticmethod(OpenAIExchange.error_body)

    def __init__(
        self, body: ResponsesBody, caller: Caller, conversation: Conversation, options: ServerOptions
    ) -> None:
        history = History(conversation.load(), body.tools)
        self.body = body = body.updated(history.settings)
        # Items may set the first two, and every keep-alive repeats all three.
        repeated = {"tools": history.listed_tools, "text": body.text.format, "metadata": body.metadata}
        for name, value in repeated.items():
            check_schema_size(name, value, options)
        instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
        if not (messages := instructions + history.messages):
            raise ApiError(400, "input is required.", param="input")
        toolset = Toolset(history.listed_tools, history.loaded_tools)
        tools = toolset.for_chat(body.tool_choice)
        variables = body.template_kwargs(caller.template_defaults)
        super().__init__(messages, tools.listed, body.sampling(tools.choice), variables, tools.callable)
        self.streams, self.cache_salt, self.priority = body.stream, body.cache_salt, body.priority
        self._conversation, self._head = conversation, self._settings(caller, toolset, conversation.stores)
        packs = "reasoning.encrypted_content" in body.include
        self._writer = OutputWriter(self._head["id"], toolset, packs_reasoning=packs)
        self._logprobs: TextLogprobs | None = None
        self._sequence = itertools.count()

    def requests(self, processor: InputProcessor, params: list[SamplingParams]) -> list[Request]:
        (request,) = super().requests(processor, params)
        self._head |= {"temperature": request.sampling.temperature, "top_p": request.sampling.top_p}
        if self.params.logprobs is not None:
            self._logprobs = TextLogprobs(processor.pieces, self.params.logprobs)
        return [request]

    def whole(self, outputs: Outputs) -> Json:
        collections.deque(self._write(outputs), maxlen=0)
        return self._finished()

    def opening_chunks(self) -> Iterator[str]:
        yield self._numbered({"type": "response.created", "response": self._response("in_progress")})
        yield self.keep_alive()

    def keep_alive(self) -> str:
        """Codex waits for an event, and a comment is none. Some clients take this one's output as theirs."""
        return self._numbered({"type": "response.in_progress", "response": self._response("in_progress")})

    def streams_refusal(self, error: ApiError) -> bool:
        return isinstance(error, PromptTooLong)  # Codex takes a 400 as a bad request, and does not compact

    def chunks(self, outputs: Outputs) -> Iterator[str]:
        return map(self._numbered, self._write(outputs))

    def closing_chunks(self, error: ApiError | None) -> Iterator[str]:
        response = self._failed(_code_of(error), str(error)) if error else self._finished()
        yield self._numbered({"type": f"response.{response['status']}", "response": response})

    def _write(self, outputs: Outputs) -> Iterator[Json]:
        if self._logprobs is None:
            yield from self._writer.write(self.events(outputs))
            return
        for step in self._logprobs.steps(outputs[0]):
            events = self.events({0: step})
            text = "".join(event.text for event in events if isinstance(event, TextDelta))
            scores = self._logprobs.take(text, continues=self._writer.in_text) if text else []
            yield from self._writer.write(events, scores)

    def _finished(self) -> Json:
        """Returns the response at its end. It is stored first, so the client can go on from it at once."""
        finish = self._writer.finish
        assert finish
        usage = self._usage(finish.num_reasoning_tokens)
        if finish.reason == "error":
            return self._failed("server_error", str(finish.stop_reason)) | {"usage": usage}
        if finish.reason == "stop":
            response = self._response("completed", usage=usage, completed_at=int(time.time()))
        elif self.streams and self.filled_context:  # or Codex would ask again, to the same end
            message = (
                f"This model's maximum context length is {self.longest} tokens, and the reply filled it."
            )
            return self._failed("context_length_exceeded", message) | {"usage": usage}
        else:
            response = self._response("incomplete", usage=usage)
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._conversation.save(response)
        return response | {"output": self._writer.output(with_logprobs=True)}

    def _failed(self, code: str, message: str) -> Json:
        self._writer.cut_off()
        return self._response("failed", error={"code": code, "message": message})

    def _response(self, status: str, **fields: Any) -> Json:
        absent = dict.fromkeys(("error", "incomplete_details", "usage", "completed_at"))
        return {**self._head, "status": status, "output": self._writer.output(), **absent, **fields}

    def _usage(self, reasoning_tokens: int) -> Json:
        prompt, reply = len(self.output.prompt_token_ids), len(self.output.outputs[0].token_ids)
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": self.output.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": prompt + reply,
        }

    def _settings(self, caller: Caller, toolset: Toolset, stores: bool) -> Json:
        """Returns the fields of the response that the reply does not change."""
        body = self.body
        text_format = body.text.format or {"type": "text"}
        if text_format["type"] == "json_schema":  # a client's types need the name
            text_format = {"name": "output"} | text_format
        return {
            "id": new_response_id(),
            "object": "response",
            "created_at": int(time.time()),
            "model": caller.model,
            **{name: getattr(body, name) for name in (*_ECHOED, "tool_choice", "top_logprobs")},
            "tools": toolset.offered,
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "text": {"format": text_format},
            "temperature": self.params.temperature,
            "top_p": self.params.top_p,
            "store": stores,
            "background": False,
            "truncation": "disabled",
        }

    def _numbered(self, event: Json) -> str:
        return named_event(event | {"sequence_number": next(self._sequence)})


def _code_of(error: ApiError) -> str:
    """Returns a failed response's code, by which Codex decides to compact, to retry or to give up."""
    if isinstance(error, PromptTooLong):
        return "context_length_exceeded"
    if error.status == 429:
        return "rate_limit_exceeded"
    return "server_error" if error.status >= 500 else "invalid_prompt"
