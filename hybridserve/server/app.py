"""The routes."""

import asyncio
import functools
import importlib.metadata
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Scope

from hybridserve.errors import EngineDeadError
from hybridserve.server.anthropic_api.exchange import CountExchange, MessagesExchange, model_card
from hybridserve.server.errors import ApiError, as_api_error, refusal
from hybridserve.server.http_metrics import HttpMetrics
from hybridserve.server.limits import check_schema_size
from hybridserve.server.middleware import Middleware, with_cors, with_root_path
from hybridserve.server.openai_api.chat import ChatExchange
from hybridserve.server.openai_api.completions import CompletionExchange
from hybridserve.server.openai_api.exchange import OpenAIExchange
from hybridserve.server.protocol import Body, Caller, ConversationExchange, Exchange, Json, Outputs, to_json
from hybridserve.server.responses.api import ResponsesBody, ResponsesExchange
from hybridserve.server.responses.conversation import Conversation
from hybridserve.server.service import RunningRequests, Service
from hybridserve.server.streaming import EventStream
from hybridserve.server.tokenizer_api import DetokenizeBody, TokenizeBody
from hybridserve.tiers.stores.locations import redacted, scheme_of

EXCHANGES: tuple[type[Exchange], ...] = ChatExchange, CompletionExchange, MessagesExchange
"""One for each route that generates, apart from `/v1/responses`, which also needs the store."""

_PERMISSION = {
    "id": "modelperm-hybridserve",
    "object": "model_permission",
    **dict.fromkeys(("allow_sampling", "allow_logprobs", "allow_view"), True),
    **dict.fromkeys(
        ("allow_create_engine", "allow_search_indices", "allow_fine_tuning", "is_blocking"), False
    ),
    "organization": "*",
    "group": None,
}
"""OpenAI once described a model so, and clients that were written against vLLM may still require it."""


def build_app(service: Service) -> ASGIApp:
    """Returns the ASGI app: the routes, behind the middleware.

    The routes parse their bodies on worker threads, since FastAPI's parsing would block the event loop.
    """
    options, input_processor, created = service.options, service.input_processor, int(time.time())
    handlers: dict[Any, Any] = dict.fromkeys((ApiError, HTTPException, Exception), _handle_error)
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers=handlers)
    for kind in EXCHANGES:
        read = functools.partial(_read_exchange, service, kind)
        app.post(kind.body_type.route)(_generation_route(service, read))
    _add_responses_routes(app, service)

    @app.post(CountExchange.body_type.route)
    async def count_tokens(request: Request) -> Response:
        exchange = await _read_exchange(service, CountExchange, request)
        return _json_response({"input_tokens": await _count_tokens(service, exchange, request)})

    source, version = service.llm._model, importlib.metadata.version("hybridserve")
    root = redacted(source) if scheme_of(source) else source  # a URL may hold a password

    def card(name: str, request: Request) -> Json:
        if _is_anthropic_client(request.scope):
            return model_card(name, created, input_processor.limits.longest)
        fields = {"id": name, "object": "model", "created": created, "owned_by": "hybridserve"}
        fields |= {"root": root, "parent": None, "permission": [_PERMISSION | {"created": created}]}
        return fields | {"max_model_len": input_processor.limits.longest}

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        names = options.names
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        fields = page if _is_anthropic_client(request.scope) else {"object": "list"}
        return _json_response({**fields, "data": [card(name, request) for name in names]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Response:
        return _json_response(card(service.model_name(name), request))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        def answer() -> Response:
            return _json_response(body.answer(input_processor, options.template_defaults))

        upload = request.scope["upload"]
        body, images = await service.read(
            upload, TokenizeBody, lambda body, _: (body, service.images_in(body.messages or ()))
        )
        with service.queue.holding(1):
            return await service.prepare(images, upload, answer)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        def answer(body: DetokenizeBody, _: str) -> Response:
            return _json_response(body.answer(input_processor))

        return await service.read(request.scope["upload"], DetokenizeBody, answer)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        """Answers lm-eval, when it uses a remote tokenizer."""
        if input_processor.tokenizer is None:
            raise ApiError(404, "This checkpoint has no tokenizer.")
        names = "bos_token", "eos_token", "pad_token", "chat_template"
        return _json_response({name: getattr(input_processor.tokenizer, name) for name in names})

    @app.api_route("/ping", methods=["GET", "POST"])  # SageMaker's name for it
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if service.failure:  # the cause is not for callers without a key
            raise refusal(EngineDeadError("The engine has stopped."))
        return Response()

    @app.get("/version")
    async def get_version() -> Response:
        return _json_response({"version": version})

    @app.get("/load")
    async def load() -> Response:
        return _json_response({"server_load": service.queue.calls})

    @app.get("/server_info")
    async def server_info() -> Response:
        """Answers SGLang's router. It omits `model_path`, or the router would download a tokenizer."""
        return _json_response({"served_model_name": options.names[0]})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        service.require_alive()
        await service.llm.reset_prefix_cache()
        return Response()

    checked = Middleware(app, options, service.uploads, _error_response)
    counted = HttpMetrics(with_cors(checked, options), app.routes, service.metrics.registry)
    return with_root_path(counted, options)


def _add_responses_routes(app: FastAPI, service: Service) -> None:
    route, store = ResponsesBody.route, service.responses
    app.post(route)(_generation_route(service, functools.partial(_read_response, service)))

    @app.post(route + "/input_tokens")
    async def input_tokens(request: Request) -> Response:
        tokens = await _count_tokens(service, await _read_response(service, request), request)
        return _json_response({"object": "response.input_tokens", "input_tokens": tokens})

    @app.get(route + "/{response_id}")
    async def retrieve(request: Request, response_id: str) -> Response:
        if request.query_params.get("stream") == "true":
            message = "A stored response cannot be streamed here."
            raise ApiError(400, message, param="stream", code="unsupported_parameter")
        return Response(store.response(request.scope["key"], response_id), media_type="application/json")

    @app.delete(route + "/{response_id}")
    async def delete(request: Request, response_id: str) -> Response:
        store.delete(request.scope["key"], response_id)
        return _json_response({"id": response_id, "object": "response.deleted", "deleted": True})


async def _read_response(service: Service, request: Request) -> ResponsesExchange:
    def find(body: ResponsesBody, model: str) -> tuple[ResponsesBody, str, Conversation]:
        previous = body.previous_response_id
        return body, model, Conversation(service.responses, key, previous, body.input, body.store)

    def start() -> ResponsesExchange:
        caller = Caller(model, service.options.template_defaults, key)
        return _admitted(service, ResponsesExchange(body, caller, conversation, service.options), key)

    upload, key = request.scope["upload"], request.scope["key"]
    body, model, conversation = await service.read(upload, ResponsesBody, find)
    return await service.recall(upload, conversation.recalled_bytes, start)


async def _read_exchange[Kind: Exchange](service: Service, kind: type[Kind], request: Request) -> Kind:
    def start(body: Body, model: str) -> Kind:
        key = request.scope["key"]
        return _admitted(service, kind(body, Caller(model, service.options.template_defaults, key)), key)

    return await service.read(request.scope["upload"], kind.body_type, start)


def _admitted[Kind: Exchange](service: Service, exchange: Kind, key: bytes) -> Kind:
    """Keeps the exchange to its key's cached prefixes, and checks its images and its messages' tools."""
    if isinstance(exchange, ConversationExchange) and exchange.callable_tools is not exchange.tools:
        check_schema_size("tools", exchange.callable_tools, service.options)
    exchange.cache_salt = service.keys.salt(key, exchange.cache_salt)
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
        return _json_response(exchange.whole(finished))
    return await asyncio.to_thread(lambda: _json_response(exchange.whole(finished)))  # it can take seconds


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # from the router
        message = f"There is no route {request.method} {request.scope['path']}."
        if allowed := (error.headers or {}).get("Allow"):
            message += f" It takes {allowed}."
        error = ApiError(error.status_code, message, headers=error.headers)
    return _error_response(request.scope, as_api_error(error))


def _is_anthropic_client(scope: Scope) -> bool:
    """Tells the protocol on a route that both have, such as `/v1/models`."""
    return "anthropic-version" in Headers(scope=scope)


def _error_response(scope: Scope, error: ApiError) -> Response:
    """Renders an error in the shape of the protocol at that path, and elsewhere in the client's."""
    otherwise = MessagesExchange if _is_anthropic_client(scope) else OpenAIExchange
    kind = next((kind for kind in EXCHANGES if scope["path"].startswith(kind.body_type.route)), otherwise)
    return _json_response(kind.error_body(error), error.status, error.headers)


def _json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, media_type="application/json")
