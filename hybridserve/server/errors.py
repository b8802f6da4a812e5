"""Gives each type of error its HTTP status and code. Each protocol then gives it a shape."""

from collections.abc import Mapping

from hybridserve.errors import ContextLengthError, EngineAsleepError, EngineDeadError

_MAX_MESSAGE_LENGTH = 1000  # a message can quote the value that it refuses
_STATUS_AND_CODE: dict[type[Exception], tuple[int, str | None]] = {
    EngineDeadError: (503, "engine_stopped"),
    EngineAsleepError: (503, "engine_asleep"),
    ValueError: (400, None),
}
"""The first type that fits an error applies."""


class ApiError(Exception):
    """An error that the client is told of. `param` names the field at fault."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        ellipsis = "..." if len(message) > _MAX_MESSAGE_LENGTH else ""
        super().__init__(message[:_MAX_MESSAGE_LENGTH] + ellipsis)
        self.status, self.param, self.code, self.headers = status, param, code, headers


class PromptTooLong(ApiError):
    """A `ContextLengthError` for a client. Agents look for its code or its opening, and shorten the chat.

    The code is in the message too, since LangChain reads only that.
    """

    def __init__(self, error: ContextLengthError) -> None:
        code = "context_length_exceeded"
        message = f"This model's maximum context length is {error.limit} tokens ({code}). {error}"
        super().__init__(400, message, code=code)
        self.length, self.limit = error.length, error.limit


def refusal(error: Exception) -> ApiError:
    """Returns the answer to a request that `error` kept from running."""
    if isinstance(error, ContextLengthError):
        return PromptTooLong(error)
    for kind, (status, code) in _STATUS_AND_CODE.items():
        if isinstance(error, kind):
            return ApiError(status, str(error), code=code)
    return as_api_error(error)


def as_api_error(error: Exception) -> ApiError:
    """Returns an `ApiError` as it is. Any other is the server's fault, and its message is not for clients."""
    if isinstance(error, ApiError):
        return error
    return ApiError(500, f"The server failed ({type(error).__name__}); its log has the details.")
