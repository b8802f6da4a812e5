"""The routes that generate or count a prompt's tokens, in every protocol."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from fastapi import FastAPI, Request, Response

from hybridserve.server.anthropic_api.exchange import CountExchange, MessagesExchange
from hybridserve.server.errors import ApiError
from hybridserve.server.limits import check_schema_size
from hybridserve.server.openai_api.chat import ChatExchange
from hybridserve.server.openai_api.completions import CompletionExchange
from hybridserve.server.protocol import Body, Caller, ConversationExchange, Exchange, Outputs, to_json
from hybridserve.server.responses_api.conversation import Conversation
from hybridserve.server.responses_api.exchange import ResponsesExchange
from hybridserve.server.responses_api.fields import ResponsesBody
from hybridserve.server.service import RunningRequests, Service
from hybridserve.server.streaming import EventStream

EXCHANGES: tuple[type[Exchange], ...] = ChatExchange, CompletionExchange, MessagesExchange
"""One for each route that generates, apart from `/v1/responses`, which also needs the store."""


def add_generation_routes(app: FastAPI, service: Service) -> None:
    for kind in EXCHANGES:
        read = functools.partial(_read_exchange, service, kind)
        app.post(kind.body_type.route)(_generation_route(service, read))
    _add_responses_routes(app, service)

    @app.post(CountExchange.body_type.route)
    async def count_tokens(request: Request) -> Response:
        exchange = await _read_exchange(service, CountExchange, request)
        return json_response({"input_tokens": await _count_tokens(service, exchange, request)})


def _add_responses_routes(app: FastAPI, service: Service) -> None:
    route, store = ResponsesBody.route, service.responses
    app.post(route)(_generation_route(service, functools.partial(_read_response, service)))

    @app.post(route + "/input_tokens")
    async def input_tokens(request: Request) -> Response:
        tokens = await _count_tokens(service, await _read_response(service, request), request)
        return json_response({"object": "response.input_tokens", "input_tokens": tokens})

    @app.post(route + "/compact")  # or it would be taken for a response's id
    async def compact() -> Response:
        raise ApiError(404, "This server does not compact a conversation; ask the model for a summary.")

    @app.get(route + "/{response_id}")
    async def retrieve(request: Request, response_id: str) -> Response:
        if request.query_params.get("stream") == "true":
            message = "A stored response cannot be streamed here."
            raise ApiError(400, message, param="stream", code="unsupported_parameter")
        return Response(store.response(request.scope["key"], response_id), media_type="application/json")

    @app.delete(route + "/{response_id}")
    async def delete(request: Request, response_id: str) -> Response:
        store.delete(request.scope["key"], response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})


async def _read_response(service: Service, request: Request) -> ResponsesExchange:
    def find(body: ResponsesBody, model: str) -> tuple[ResponsesBody, str, Conversation]:
        previous = body.previous_response_id
        return body, model, Conversation(service.responses, key, previous, body.input, body.store)

    def start() -> ResponsesExchange:
        caller = Caller(model, service.options.template_defaults, key)
        return _admitted(service, ResponsesExchange(body, caller, conversation, service.options), caller)

    upload, key = request.scope["upload"], request.scope["key"]
    body, model, conversation = await service.read(upload, ResponsesBody, find)
    return await service.recall(upload, conversation.recalled_bytes, start)


async def _read_exchange[Kind: Exchange](service: Service, kind: type[Kind], request: Request) -> Kind:
    def start(body: Body, model: str) -> Kind:
        caller = Caller(model, service.options.template_defaults, request.scope["key"])
        return _admitted(service, kind(body, caller), caller)

    return await service.read(request.scope["upload"], kind.body_type, start)


def _admitted[Kind: Exchange](service: Service, exchange: Kind, caller: Caller) -> Kind:
    """Keeps the exchange to its key's cached prefixes, and checks its images and its messages' tools."""
    if isinstance(exchange, ConversationExchange) and exchange.callable_tools is not exchange.tools:
        check_schema_size("tools", exchange.callable_tools, service.options)
    exchange.model, exchange.cache_salt = caller.model, service.keys.salt(caller.key, exchange.cache_salt)
    exchange.images = service.images_in(exchange.messages)
    return exchange


async def _count_tokens(service: Service, exchange: ConversationExchange, request: Request) -> int:
    count = functools.partial(exchange.count_tokens, service.input_processor)
    with service.queue.holding(1):
        return await service.prepare(exchange.images, request.scope["upload"], count)


def _generation_route(
    service: Service, read: Callable[[Request], Awaitable[Exchange]]
) -> Callable[[Request], Awaitable[Response]]:
    async def generate(request: Request) -> Response:
        upload, arrived = request.scope["upload"], time.perf_counter()
        service.require_alive()
        exchange = await read(request)
        run = service.run(exchange, upload, arrived)
        return EventStream(exchange, run) if exchange.streams else await _whole_reply(exchange, run)

    return generate


async def _whole_reply(exchange: Exchange, run: RunningRequests) -> Response:
    finished: Outputs = {}
    async with run as arrivals:
        async for outputs in arrivals:
            finished |= outputs
    if exchange.params.logprobs is None and exchange.params.prompt_logprobs is None:
        return json_response(exchange.whole(finished))
    return await asyncio.to_thread(lambda: json_response(exchange.whole(finished)))  # it can take seconds


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, media_type="application/json")
