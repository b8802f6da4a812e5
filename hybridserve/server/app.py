"""The routes."""

import functools
import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from hybridserve.server import tokenizer_api
from hybridserve.server.chat import ChatExchange
from hybridserve.server.errors import ApiError, json_response, respond_to
from hybridserve.server.exchange import Exchange
from hybridserve.server.keys import Keys
from hybridserve.server.middleware import Gate
from hybridserve.server.openai_api import CompletionExchange
from hybridserve.server.protocol import ChatBody, CompletionBody, DetokenizeBody, Generation, TokenizeBody
from hybridserve.server.service import Service
from hybridserve.server.streaming import EventStream, whole_reply


def build_app(service: Service) -> ASGIApp:
    routes = _Routes(service)
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), respond_to),
    )
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.completions)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.post("/tokenize")(routes.tokenize)
    app.post("/detokenize")(routes.detokenize)
    app.get("/tokenizer_info")(routes.tokenizer_info)
    app.api_route("/health", methods=["GET", "HEAD"])(routes.health)
    app.get("/server_info")(routes.server_info)
    app.get("/metrics")(routes.metrics)
    app.post("/reset_prefix_cache")(routes.reset_prefix_cache)
    return Gate(app, service.options, service.metrics.note_response)


class _Routes:
    """Bodies are parsed on worker threads, and not by FastAPI, which would do it on the event loop."""

    def __init__(self, service: Service) -> None:
        self._service, self._input_processor = service, service.input_processor
        self._template_defaults = service.options.template_defaults
        self._keys = Keys(service.options.keys)
        self._created = int(time.time())

    async def chat(self, request: Request) -> Response:
        exchange = functools.partial(
            ChatExchange, pieces=self._service.pieces, template_defaults=self._template_defaults
        )
        return await self._generate(request, ChatBody, exchange)

    async def completions(self, request: Request) -> Response:
        exchange = functools.partial(CompletionExchange, pieces=self._service.pieces)
        return await self._generate(request, CompletionBody, exchange)

    async def models(self) -> Response:
        return json_response({"object": "list", "data": list(map(self._card, self._service.options.names))})

    async def model(self, name: str) -> Response:
        return json_response(self._card(self._service.model_name(name)))

    async def tokenize(self, request: Request) -> Response:
        def answer() -> Response:
            return json_response(tokenizer_api.tokenize(self._input_processor, body, self._template_defaults))

        service, data = self._service, await request.body()
        body = await service.read(data, TokenizeBody, lambda body, _: body)
        with service.queue.holding(1):
            return await service.prepare(body, len(data), answer)

    async def detokenize(self, request: Request) -> Response:
        def answer(body: DetokenizeBody, _: str) -> Response:
            return json_response(tokenizer_api.detokenize(self._input_processor, body))

        return await self._service.read(await request.body(), DetokenizeBody, answer)

    async def tokenizer_info(self) -> Response:
        if self._input_processor.tokenizer is None:
            raise ApiError(404, "This checkpoint has no tokenizer.")
        return json_response(tokenizer_api.tokenizer_info(self._input_processor))

    async def health(self) -> Response:
        if self._service.failure:  # the cause is not for callers without a key
            raise ApiError(503, "The engine has stopped.", code="engine_stopped")
        return Response()

    async def server_info(self) -> Response:
        """What SGLang's router asks of a replica. Told a `model_path` too, it would download a tokenizer."""
        return json_response({"served_model_name": self._service.options.names[0]})

    async def metrics(self) -> Response:
        return Response(self._service.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def reset_prefix_cache(self) -> Response:
        self._service.require_alive()
        await self._service.llm.reset_prefix_cache()
        return Response()

    async def _generate[Kind: Generation](
        self, request: Request, kind: type[Kind], make_exchange: Callable[[Kind, str], Exchange]
    ) -> Response:
        def salted_exchange(body: Kind, model: str) -> Exchange:
            body.cache_salt = self._keys.salt(request.headers, body.cache_salt)
            return make_exchange(body, model)

        service, data, arrived = self._service, await request.body(), time.perf_counter()
        service.require_alive()
        exchange = await service.read(data, kind, salted_exchange)
        run = service.run(exchange, len(data), arrived)
        return EventStream(exchange, run) if exchange.body.stream else await whole_reply(exchange, run)

    def _card(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "hybridserve",
            "max_model_len": self._input_processor.limits.context,
        }
