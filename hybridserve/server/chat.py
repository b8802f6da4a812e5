"""`/v1/chat/completions`."""

from typing import Any

from hybridserve.engine.request import Request
from hybridserve.outputs import CompletionOutput, Logprob, RequestOutput, ToolCall
from hybridserve.sampling_params import SamplingParams
from hybridserve.server.exchange import Choice, Exchange, Json
from hybridserve.server.pieces import Pieces, by_token_id, finite, likeliest_first
from hybridserve.server.protocol import ChatBody
from hybridserve.text.input_processor import InputProcessor


class ChatExchange(Exchange):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def __init__(self, body: ChatBody, model: str, pieces: Pieces, template_defaults: dict[str, Any]) -> None:
        if body.top_logprobs and not body.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true.")
        params = body.sampling(
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        super().__init__(body, model, params, prompts=1)
        self._pieces, self._template_kwargs = pieces, body.template_kwargs(template_defaults)

    def requests(self, input_processor: InputProcessor, params: list[SamplingParams]) -> list[Request]:
        body, kwargs = self.body, self._template_kwargs
        return [
            input_processor.from_chat(self.id, body.messages, params[0], body.tools, kwargs, body.cache_salt)
        ]

    def choice(self, index: int) -> Choice:
        return _ChatChoice(index, self.body, self._pieces)

    def about_prompt(self) -> Json:
        output = self._outputs[0]
        fields: Json = {"prompt_token_ids": output.prompt_token_ids} if self.body.return_token_ids else {}
        if output.prompt_logprobs is not None:
            fields["prompt_logprobs"] = by_token_id(output.prompt_logprobs)
        return fields


class _ChatChoice(Choice):
    def __init__(self, index: int, body: ChatBody, pieces: Pieces) -> None:
        super().__init__(index)
        self._body, self._pieces = body, pieces
        self._sent_content = self._sent_reasoning = self._sent_calls = 0

    def news(self, output: RequestOutput, reply: CompletionOutput) -> Json | None:
        body, delta = self._body, self._delta(reply)
        tokens = reply.token_ids[self.sent_tokens :]
        if not (delta or reply.finish_reason or (tokens and (body.logprobs or body.return_token_ids))):
            return None
        logprobs = None
        if reply.logprobs is not None:
            logprobs = {"content": list(map(self._scored, tokens, reply.logprobs[self.sent_tokens :]))}
        if body.stream:
            return {"delta": delta, "logprobs": logprobs}
        absent = dict.fromkeys(("content", "reasoning_content", "reasoning"))
        return {"message": absent | delta, "logprobs": logprobs}

    def _delta(self, reply: CompletionOutput) -> Json:
        delta: Json = {} if self.started else {"role": "assistant"}
        content, reasoning = reply.content or "", reply.reasoning or ""
        if len(reasoning) > self._sent_reasoning and self._body.include_reasoning:
            delta["reasoning_content"] = delta["reasoning"] = reasoning[self._sent_reasoning :]
        # Content is null beside reasoning or calls, and otherwise a string even if it is empty.
        has_nothing = reply.finish_reason and not (content or reasoning or reply.tool_calls)
        if len(content) > self._sent_content or has_nothing:
            delta["content"] = content[self._sent_content :]
        if calls := reply.tool_calls[self._sent_calls :]:
            delta["tool_calls"] = [self._call(*each) for each in enumerate(calls, self._sent_calls)]
        self._sent_content, self._sent_reasoning = len(content), len(reasoning)
        self._sent_calls = len(reply.tool_calls)
        return delta

    def _call(self, index: int, call: ToolCall) -> Json:
        fields = {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        return {"index": index, **fields} if self._body.stream else fields

    def _scored(self, token: int, entry: dict[int, Logprob]) -> Json:
        top = [self._token(*each) for each in likeliest_first(entry)[: self._body.top_logprobs]]
        return self._token(token, finite(entry[token].logprob)) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Json:
        name = self._pieces.name(token, as_id=self._body.return_tokens_as_token_ids)
        return {"token": name, "logprob": logprob, "bytes": list(self._pieces.piece(token).data)}
