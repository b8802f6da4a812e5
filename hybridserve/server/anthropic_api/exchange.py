"""Answers `/v1/messages` and its `count_tokens`: the message around the content, its usage, and errors."""

import dataclasses
import datetime
import uuid
from collections.abc import Iterator
from typing import ClassVar

from hybridserve.engine.request import Request
from hybridserve.sampling_params import SamplingParams
from hybridserve.server.anthropic_api.content import Content, Display
from hybridserve.server.anthropic_api.conversation import chat_of, is_prefill
from hybridserve.server.anthropic_api.fields import NO_THREADS, CountBody, MessagesBody, Thinking
from hybridserve.server.anthropic_api.tools import Toolbox
from hybridserve.server.errors import ApiError, PromptTooLong
from hybridserve.server.protocol import Body, Caller, ConversationExchange, Json, Outputs, named_event
from hybridserve.text.events import Finish
from hybridserve.text.input_processor import InputProcessor

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class MessagesExchange(ConversationExchange):
    body_type: ClassVar[type[Body]] = MessagesBody
    body: CountBody

    def __init__(self, body: CountBody, caller: Caller) -> None:
        toolbox = Toolbox(body.tools)
        chat = chat_of(body.system, body.messages, toolbox)
        variables = body.template_kwargs(caller.template_defaults)
        if chat and is_prefill(chat[-1]):
            variables |= {"continue_final_message": True, "add_generation_prompt": False}
        offered = toolbox.offered(body.tool_choice)
        super().__init__(chat, toolbox.listed, body.sampling(), variables, callable_tools=offered)
        self.body, self.streams = body, body.stream
        self.cache_salt, self.priority = body.cache_salt, body.priority
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
        self._head["model"] = caller.model
        self._content = Content(_display(body.thinking))
        self._started = False
        self._prompt_tokens = self._cached_tokens = self._output_tokens = 0

    def requests(self, processor: InputProcessor, params: list[SamplingParams]) -> list[Request]:
        if processor.reply_format.reasoning is None:  # a model that never reasons is within any budget
            params = [dataclasses.replace(params[0], thinking_token_budget=None)]
        (request,) = super().requests(processor, params)
        self._prompt_tokens = len(request.tokens)
        return [request]

    def whole(self, outputs: Outputs) -> Json:
        self._render(outputs)
        return {**self._head, "content": self._content.blocks(), **self._ending(), "usage": self._usage()}

    def keep_alive(self) -> str:
        return self._start() + named_event({"type": "ping"})

    def chunks(self, outputs: Outputs) -> Iterator[str]:
        if not ((reply := outputs[0].outputs[0]).token_ids or reply.finish_reason):
            return
        events = self._render(outputs)
        yield self._start()
        yield from map(named_event, events)

    def closing_chunks(self, error: ApiError | None) -> Iterator[str]:
        if error:
            yield named_event(self.error_body(error))
        else:
            yield named_event({"type": "message_delta", "delta": self._ending(), "usage": self._usage()})
            yield named_event({"type": "message_stop"})

    @staticmethod
    def error_body(error: ApiError) -> Json:
        message = str(error)
        if isinstance(error, PromptTooLong):  # Claude Code compacts on these words, and reads the numbers
            message = f"prompt is too long: {error.length} tokens > {error.limit - 1} maximum"
        kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        details = {"details": {"error_code": NO_THREADS}} if error.code == NO_THREADS else {}
        return {"type": "error", "error": {"type": kind, "message": message, **details}}

    def _start(self) -> str:
        """Returns `message_start`, once. It waits for a token or a ping, so it can tell the cache's hit."""
        if self._started:
            return ""
        self._started = True
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = self._input_usage() | {"output_tokens": 0}
        return named_event({"type": "message_start", "message": self._head | empty | {"usage": usage}})

    def _render(self, outputs: Outputs) -> list[Json]:
        events = self.events(outputs)
        self._cached_tokens = self.output.num_cached_tokens
        if self.body.max_tokens == 0:  # it only fills the cache
            self._finish = Finish("length", None, 0)
            return []
        self._output_tokens = len(self.output.outputs[0].token_ids)
        if events and isinstance(events[-1], Finish):
            self._finish = events[-1]
        return list(self._content.render(events))

    def _ending(self) -> Json:
        reason, sequence = self._finish.reason, None
        if reason == "error":
            name = "schema_enforcement_failed"
        elif reason == "length":
            name = "model_context_window_exceeded" if self.filled_context else "max_tokens"
        elif self._content.has_calls:
            name = "tool_use"
        elif isinstance(self._finish.stop_reason, str):
            name, sequence = "stop_sequence", self._finish.stop_reason
        else:
            name = "end_turn"
        return {"stop_reason": name, "stop_sequence": sequence}

    def _input_usage(self) -> Json:
        return {
            "input_tokens": self._prompt_tokens - self._cached_tokens,
            "cache_read_input_tokens": self._cached_tokens,
            "cache_creation_input_tokens": 0,
        }

    def _usage(self) -> Json:
        details = {"thinking_tokens": self._finish.num_reasoning_tokens}
        return self._input_usage() | {"output_tokens": self._output_tokens, "output_tokens_details": details}


class CountExchange(MessagesExchange):
    """Only its prompt is made."""

    body_type = CountBody


def _display(thinking: Thinking | None) -> Display:
    if thinking and not thinking.on:  # some models reason all the same
        return "dropped"
    return "omitted" if thinking and thinking.display == "omitted" else "shown"


def model_card(name: str, created: int, longest: int) -> Json:
    """Returns what `/v1/models` says of a model to Anthropic's clients."""
    created_at = datetime.datetime.fromtimestamp(created, datetime.UTC).isoformat()
    fields = {"type": "model", "id": name, "display_name": name, "created_at": created_at}
    return fields | {"lifecycle": "active", "max_input_tokens": longest - 1, "max_tokens": longest - 1}
