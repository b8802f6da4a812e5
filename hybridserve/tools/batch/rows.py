"""Turns an input row into engine requests, and their outputs into the row's output record."""

import dataclasses
import uuid
from typing import Any

from hybridserve.engine.request import Request
from hybridserve.outputs import RequestOutput
from hybridserve.sampling_params import SamplingParams
from hybridserve.server.errors import ApiError, refusal
from hybridserve.server.openai_api.chat import ChatExchange
from hybridserve.server.openai_api.completions import CompletionExchange
from hybridserve.server.openai_api.exchange import OpenAIExchange
from hybridserve.server.protocol import Caller, Exchange
from hybridserve.text.images.placeholders import images_in
from hybridserve.text.input_processor import InputProcessor
from hybridserve.tools.batch.entries import CHAT_URL, PROMPT_FIELDS, InputRow


@dataclasses.dataclass
class PromptRow:
    """A row that holds a prompt or a chat."""

    entry: InputRow
    defaults: SamplingParams
    as_chat: bool

    def requests(self, input_processor: InputProcessor, request_id: str, seed: int) -> list[Request]:
        params = dataclasses.replace(self.defaults, **{"seed": seed, **self.entry.sampling})
        request = request_for(input_processor, request_id, self.entry, params, as_chat=self.as_chat)
        self._reader = input_processor.reader(request)
        return [request]

    def answered(self, outputs: list[RequestOutput]) -> dict[str, Any]:
        record = dataclasses.asdict(self._reader.read(outputs[0]))
        for name in "request_id", "finished", "time_to_first_token":
            del record[name]
        return record | {"extra": self.entry.extra}

    def refused(self, error: Exception) -> dict[str, Any]:
        return {"error": {"message": str(error)}, "extra": self.entry.extra}


def request_for(
    input_processor: InputProcessor, request_id: str, entry: InputRow, params: SamplingParams, as_chat: bool
) -> Request:
    fields = entry.fields
    messages = _as_chat(fields) if as_chat and fields.get("prompt") else fields.get("messages")
    if messages is None:
        prompt = {name: value for name, value in fields.items() if name in PROMPT_FIELDS}
        request = input_processor.from_prompt(request_id, prompt, params)
    else:
        extras = (fields.get(name) for name in ("tools", "chat_template_kwargs", "cache_salt"))
        request = input_processor.from_chat(request_id, messages, params, *extras)
    return input_processor.with_priority(request, fields.get("priority", 0))


def _as_chat(fields: dict[str, Any]) -> list[dict[str, Any]]:
    if "prompt_token_ids" in fields:
        raise ValueError('--chat would send "prompt" and drop "prompt_token_ids"; give one of them.')
    content = fields["prompt"]
    if images := images_in(fields.get("multi_modal_data")):
        parts = [{"type": "image", "image": image} for image in images]
        content = [*parts, {"type": "text", "text": content}]
    return [{"role": "user", "content": content}]


class CallRow:
    """A row in OpenAI's batch format, which the server's code parses and answers."""

    _exchange: Exchange

    def __init__(self, entry: InputRow, model: str) -> None:
        self.entry, self._model = entry, model

    def requests(self, input_processor: InputProcessor, request_id: str, seed: int) -> list[Request]:
        """Ignores `request_id`, since the exchange names its requests."""
        fields = self.entry.fields
        kind: type[Exchange] = ChatExchange if fields["url"] == CHAT_URL else CompletionExchange
        body = kind.body_type.parse(fields["body"])
        exchange = kind(body, Caller(body.model or self._model))
        if exchange.streams:
            raise ApiError(400, "A batch's replies cannot be streamed.", param="stream")
        self._exchange, params = exchange, exchange.params
        seeds = [seed + i if params.seed is None else params.seed for i in range(exchange.num_prompts)]
        return exchange.requests(input_processor, [dataclasses.replace(params, seed=each) for each in seeds])

    def answered(self, outputs: list[RequestOutput]) -> dict[str, Any]:
        return self._record(200, self._exchange.whole(dict(enumerate(outputs))), None)

    def refused(self, error: Exception) -> dict[str, Any]:
        answer = refusal(error)
        summary = {"code": answer.code or "invalid_request_error", "message": str(answer)}
        return self._record(answer.status, OpenAIExchange.error_body(answer), summary)

    def _record(self, status: int, body: dict[str, Any], error: dict[str, Any] | None) -> dict[str, Any]:
        name = uuid.uuid4().hex
        return {
            "id": f"batch_req_{name}",
            "custom_id": self.entry.fields["custom_id"],
            "response": {"status_code": status, "request_id": f"req_{name}", "body": body},
            "error": error,
            **({"extra": self.entry.extra} if self.entry.extra else {}),
        }
