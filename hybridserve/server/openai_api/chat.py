"""Answers `/v1/chat/completions`."""

import copy

from hybridserve.engine.request import Request
from hybridserve.outputs import CompletionOutput, Logprob, RequestOutput
from hybridserve.sampling_params import SamplingParams
from hybridserve.server.billing_header import without_billing_header
from hybridserve.server.openai_api.bodies import ChatBody
from hybridserve.server.openai_api.exchange import (
    ChoiceRenderer,
    OpenAIExchange,
    by_token_id,
    likeliest_first,
)
from hybridserve.server.protocol import Caller, Json, finite
from hybridserve.text.detokenizer import TokenPieces
from hybridserve.text.events import CallArguments, CallStart, Finish, ReasoningDelta, ReplyEvent, TextDelta
from hybridserve.text.input_processor import InputProcessor

_NULL_IN_MESSAGE = dict.fromkeys(
    ("content", "reasoning_content", "reasoning", "refusal", "audio", "function_call")
)


class _ChatRenderer(ChoiceRenderer):
    _body: ChatBody

    def __init__(
        self, index: int, body: ChatBody, params: SamplingParams, pieces: TokenPieces, echoed: str
    ) -> None:
        super().__init__(index, body, params, pieces)
        self._echoed, self._empty = echoed, True

    def _delta(self, events: list[ReplyEvent]) -> Json:
        reasoning, content = "", "" if self._started else self._echoed
        calls: dict[int, Json] = {}
        for event in events:
            match event:
                case TextDelta(text):
                    content += text
                case ReasoningDelta(text):
                    reasoning += text
                case CallStart(index, call_id, name):
                    function = {"name": name, "arguments": ""}
                    calls[index] = {"id": call_id, "type": "function", "function": function}
                    self._called = True
                case CallArguments(index, text):
                    calls.setdefault(index, {"function": {"arguments": ""}})["function"]["arguments"] += text
        self._empty = self._empty and not (reasoning or content or calls)
        delta: Json = {}
        if reasoning and self._body.shows_reasoning:
            delta["reasoning_content"] = delta["reasoning"] = reasoning
        # Content is null beside reasoning or calls, and otherwise a string even if it is empty.
        if content or (self._empty and events and isinstance(events[-1], Finish)):
            delta["content"] = content
        if calls:
            indexed = [{"index": index, **call} for index, call in calls.items()]
            delta["tool_calls"] = indexed if self._body.stream else list(calls.values())
        return delta

    def _fields(self, delta: Json, tokens: list[int], output: RequestOutput, reply: CompletionOutput) -> Json:
        delta = delta if self._started else {"role": "assistant", **delta}
        logprobs = None
        if reply.logprobs is not None:
            entries = reply.logprobs[self._sent_tokens :]
            logprobs = {"content": list(map(self._logprob_entry, tokens, entries))}
        if self._body.stream:
            return {"delta": delta, "logprobs": logprobs}
        return {"message": _NULL_IN_MESSAGE | delta, "logprobs": logprobs}

    def _logprob_entry(self, token: int, entry: dict[int, Logprob]) -> Json:
        count = None if self._body.lists_logprobs else self._body.top_logprobs
        top = [self._token(*each) for each in likeliest_first(entry)[:count]]
        return self._token(token, finite(entry[token].logprob)) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Json:
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self._pieces.piece(token).data)}


class ChatExchange(OpenAIExchange):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body_type = ChatBody
    body: ChatBody

    def __init__(self, body: ChatBody, caller: Caller) -> None:
        if body.top_logprobs and not body.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true.")
        max_tokens = body.max_completion_tokens or body.max_tokens
        params = body.sampling(max_tokens=max_tokens, logprobs=body.top_logprobs if body.logprobs else None)
        super().__init__(body, caller.model, params, num_prompts=1)
        self.constrained |= body.reasoning_budget is not None
        self.messages = without_billing_header(body.messages)
        self.template_kwargs = body.template_kwargs(caller.template_defaults)

    def _request(self, processor: InputProcessor, prompt: int, params: SamplingParams) -> Request:
        chat, tools, variables = self.messages, self.body.tools, self.template_kwargs
        # A model that never reasons is within any budget, though `thinking_token_budget` is refused for it.
        if params.thinking_token_budget is None and processor.reply_format.reasoning is not None:
            params = copy.copy(params)
            params.thinking_token_budget = self.body.reasoning_budget
        request = processor.from_chat(self._id, chat, params, tools, variables, self.cache_salt, clamp=True)
        self._echoed = self.body.echoed()  # only now are the messages known to be valid
        return request

    def _renderer(self, index: int, pieces: TokenPieces) -> ChoiceRenderer:
        return _ChatRenderer(index, self.body, self.params, pieces, self._echoed)

    def _prompt_fields(self) -> Json:
        output = self._outputs[0]
        return {
            "prompt_token_ids": output.prompt_token_ids if self.body.return_token_ids else None,
            "prompt_text": output.prompt if self.body.return_prompt_text else None,
            "prompt_logprobs": by_token_id(output.prompt_logprobs),
        }
