"""The app: its middleware, the shape of its errors, and the routes that do not generate."""

import importlib.metadata
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Scope

from hybridserve.errors import EngineDeadError
from hybridserve.server.anthropic_api.exchange import MessagesExchange, model_card
from hybridserve.server.errors import ApiError, as_api_error, refusal
from hybridserve.server.generation import EXCHANGES, add_generation_routes, json_response
from hybridserve.server.http_metrics import HttpMetrics
from hybridserve.server.middleware import Middleware, with_cors, with_root_path
from hybridserve.server.openai_api.exchange import OpenAIExchange
from hybridserve.server.protocol import Json
from hybridserve.server.service import Service
from hybridserve.server.tokenizer_api import DetokenizeBody, TokenizeBody
from hybridserve.tiers.stores.locations import redacted, scheme_of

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
    add_generation_routes(app, service)
    source, version = service.llm._model, importlib.metadata.version("hybridserve")
    root = redacted(source) if scheme_of(source) else source  # a URL may hold a password

    def card(name: str, request: Request) -> Json:
        if _is_anthropic_client(request.scope):
            return model_card(name, created, input_processor.limits.longest)
        fields = {"id": name, "object": "model", "created": created, "owned_by": "hybridserve"}
        fields |= {"root": root, "parent": None, "permission": [_PERMISSION | {"created": created}]}
        if adapter := options.adapters.get(name):
            fields |= {"root": adapter.lora_path, "parent": options.names[0]}
        return fields | {"max_model_len": input_processor.limits.longest}

    @app.get("/v1/models")
    @app.get("/v1/models/")  # or that would be the model with an empty name
    async def models(request: Request) -> Response:
        names = service.names
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        fields = page if _is_anthropic_client(request.scope) else {"object": "list"}
        return json_response({**fields, "data": [card(name, request) for name in names]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Response:
        return json_response(card(service.model_name(name), request))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        def answer() -> Response:
            return json_response(body.answer(input_processor, options.template_defaults))

        upload = request.scope["upload"]
        body, images = await service.read(
            upload, TokenizeBody, lambda body, _: (body, service.images_in(body.messages or ()))
        )
        with service.queue.holding(1):
            return await service.prepare(images, upload, answer)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        def answer(body: DetokenizeBody, _: str) -> Response:
            return json_response(body.answer(input_processor))

        return await service.read(request.scope["upload"], DetokenizeBody, answer)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        """Answers lm-eval, when it uses a remote tokenizer."""
        if (tokenizer := input_processor.tokenizer) is None:
            raise ApiError(404, "This checkpoint has no tokenizer.")
        names = "bos_token", "eos_token", "pad_token", "chat_template"
        fields = {name: getattr(tokenizer, name) for name in names}
        return json_response(fields | {"tokenizer_class": type(tokenizer).__name__})

    @app.api_route("/ping", methods=["GET", "POST"])  # SageMaker's name for it
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if service.failure:  # the cause is not for callers without a key
            raise refusal(EngineDeadError("The engine has stopped."))
        return Response()

    @app.get("/version")
    async def get_version() -> Response:
        return json_response({"version": version})

    @app.get("/load")
    async def load() -> Response:
        return json_response({"server_load": service.queue.calls})

    @app.get("/server_info")
    async def server_info() -> Response:
        """Answers SGLang's router. It omits `model_path`, or the router would download a tokenizer."""
        return json_response({"served_model_name": options.names[0]})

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
    return json_response(kind.error_body(error), error.status, error.headers)
