"""Errors, in OpenAI's shape."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from starlette.exceptions import HTTPException

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_LONGEST_MESSAGE = 1000  # a message can quote the value that it refuses

encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
"""To ASCII, so that no character of a reply can break a line of a stream or fail to encode."""


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, media_type="application/json")


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message if len(message) <= _LONGEST_MESSAGE else message[:_LONGEST_MESSAGE] + "...")
        self.status, self.param, self.code, self.headers = status, param, code, headers

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, self.headers)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    return ApiError(500, f"The server failed ({type(error).__name__}); its log has the details.")


async def respond_to(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # from the router
        message = f"There is no route {request.method} {request.scope['path']}."
        if allowed := (error.headers or {}).get("Allow"):
            message += f" It takes {allowed}."
        error = ApiError(error.status_code, message, headers=error.headers)
    return as_api_error(error).response()


def bad_request(error: Exception) -> ApiError:
    too_long = "no room for a reply" in str(error)  # agents look for this code, and shorten the chat
    return ApiError(400, str(error), code="context_length_exceeded" if too_long else None)
