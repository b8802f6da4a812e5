"""Answers a row of OpenAI's batch format as the server would answer its body."""

import dataclasses
import uuid
from typing import Any

from hybridserve.engine.request import Request
from hybridserve.outputs import RequestOutput
from hybridserve.server.chat import ChatExchange
from hybridserve.server.completions import CompletionExchange
from hybridserve.server.errors import ApiError, bad_request
from hybridserve.server.exchange import Exchange
from hybridserve.server.pieces import Pieces
from hybridserve.server.protocol import ChatBody, CompletionBody
from hybridserve.text.input_processor import InputProcessor
from hybridserve.tools.batch.entries import CHAT_URL, Entry


class CallRow:
    _exchange: Exchange

    def __init__(self, entry: Entry, model: str, pieces: Pieces) -> None:
        self.entry, self._model, self._pieces = entry, model, pieces

    def requests(self, input_processor: InputProcessor, request_id: str, seed: int) -> list[Request]:
        """The exchange gives them ids of its own."""
        fields = self.entry.fields
        if fields["url"] == CHAT_URL:
            chat = ChatBody.parse(fields["body"])
            exchange: Exchange = ChatExchange(chat, chat.model or self._model, self._pieces, {})
        else:
            text = CompletionBody.parse(fields["body"])
            exchange = CompletionExchange(text, text.model or self._model, self._pieces)
        if exchange.body.stream:
            raise ApiError(400, "A batch's replies cannot be streamed.", param="stream")
        self._exchange, params = exchange, exchange.params
        seeds = [seed + prompt if params.seed is None else params.seed for prompt in range(exchange.prompts)]
        return exchange.requests(input_processor, [dataclasses.replace(params, seed=each) for each in seeds])

    def answered(self, outputs: list[RequestOutput]) -> dict[str, Any]:
        return self._record(200, self._exchange.whole(dict(enumerate(outputs))), None)

    def refused(self, error: Exception) -> dict[str, Any]:
        refusal = error if isinstance(error, ApiError) else bad_request(error)
        summary = {"code": refusal.code or "invalid_request_error", "message": str(refusal)}
        return self._record(refusal.status, refusal.body, summary)

    def _record(self, status: int, body: dict[str, Any], error: dict[str, Any] | None) -> dict[str, Any]:
        name = uuid.uuid4().hex
        return {
            "id": f"batch_req_{name}",
            "custom_id": self.entry.fields["custom_id"],
            "response": {"status_code": status, "request_id": f"req_{name}", "body": body},
            "error": error,
            **({"extra": self.entry.extra} if self.entry.extra else {}),
        }
