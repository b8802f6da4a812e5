"""A streaming OpenAI client. It uses aiohttp, which takes under half of httpx's time per event."""

import contextlib
import dataclasses
import json
import re
import time
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

import aiohttp

_CONNECT_SECONDS = 30
_IDLE_SECONDS = 2  # under uvicorn's 5, so that no request goes out on a connection that is being closed
_COMPILING = re.compile(r"^hybridserve:compilations_pending [1-9]", re.MULTILINE)


class RequestFailedError(Exception):
    """A failed request. Failures with the same cause have the same message, so they can be counted."""


@dataclasses.dataclass
class Reply:
    """A streamed reply. Times are seconds since it was sent, and a count that the server omits is None."""

    content: str = ""
    reasoning: str = ""
    first_token: float | None = None
    last_token: float = 0.0
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    gaps: list[float] = dataclasses.field(default_factory=list)
    """The seconds between consecutive events that brought text."""


async def read_reply(body: AsyncIterable[bytes], sent: float) -> Reply:
    reply, finish_reason = Reply(), None
    async for data in events(body):
        try:
            finish_reason = _add(reply, json.loads(data), time.perf_counter() - sent) or finish_reason
        except (ValueError, TypeError, AttributeError):
            raise RequestFailedError("an event of the stream is not in OpenAI's form") from None
    if finish_reason is None:
        raise RequestFailedError("the response ended without a streamed finish_reason")
    if finish_reason in ("abort", "error"):
        raise RequestFailedError(f"the reply ended with the finish_reason {finish_reason!r}")
    return reply


async def events(body: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Yields each server-sent event's data. It reads past "[DONE]", so the connection can be reused."""
    rest = b""
    async for piece in body:
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                yield data


def error_message(text: str) -> str:
    """Extracts the message from an error's body, as one short line."""
    try:
        body = json.loads(text)
        error = body.get("error", body)
        text = str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, AttributeError, KeyError):
        pass
    return " ".join(text.split())[:200].rstrip(".")


def _add(reply: Reply, event: dict[str, Any], now: float) -> str | None:
    """Adds an event to the reply, and returns its finish reason."""
    if event.get("error"):
        raise RequestFailedError(f"the stream reported an error: {error_message(json.dumps(event))}")
    if usage := event.get("usage"):
        reply.prompt_tokens = _count(usage, "prompt_tokens")
        reply.output_tokens = _count(usage, "completion_tokens")
        reply.cached_tokens = _count(usage.get("prompt_tokens_details") or {}, "cached_tokens")
    for choice in event.get("choices") or ():
        delta = choice.get("delta") or {}
        content = choice.get("text") or delta.get("content") or ""
        reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
        reply.content += content
        reply.reasoning += reasoning
        # Servers send the role before they have read the prompt, so that event is no token.
        brings_text = content or reasoning or delta.get("tool_calls")
        if brings_text and reply.first_token is not None:
            reply.gaps.append(now - reply.last_token)
        if brings_text or choice.get("finish_reason"):
            reply.first_token = now if reply.first_token is None else reply.first_token
            reply.last_token = now
        return choice.get("finish_reason")
    return None


def _count(usage: dict[str, Any], name: str) -> int | None:
    return None if usage.get(name) is None else int(usage[name])


@dataclasses.dataclass(frozen=True)
class Client:
    """Sends requests, with no retries. Every failure raises `RequestFailedError`."""

    session: aiohttp.ClientSession
    api_root: str

    async def models(self) -> list[str]:
        async with self._request("GET", "models") as response:
            try:
                return [str(model["id"]) for model in (await response.json(content_type=None))["data"]]
            except (ValueError, TypeError, KeyError):
                raise RequestFailedError("its answer is not a list of models") from None

    async def is_compiling(self) -> bool:
        """Whether the server says that it is still compiling programs, as only hybridserve does."""
        with contextlib.suppress(RequestFailedError):
            async with self._request("GET", "../metrics") as response:
                return bool(_COMPILING.search(await response.text(errors="replace")))
        return False

    async def stream(self, route: str, body: dict[str, Any]) -> Reply:
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        sent = time.perf_counter()
        async with self._request("POST", route, body) as response:
            return await read_reply(response.content.iter_any(), sent)

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, route: str, body: dict[str, Any] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = f"{self.api_root}/{route}"
        try:
            async with self.session.request(method, url, json=body, allow_redirects=False) as response:
                if response.status != 200:
                    said = error_message(await response.text(errors="replace")) or response.reason
                    raise RequestFailedError(f"HTTP {response.status}: {said}")
                yield response
        except aiohttp.ClientConnectorError as error:
            refused = isinstance(error.os_error, ConnectionRefusedError)
            cause = "nothing is listening there" if refused else f"no connection was made ({error.strerror})"
            raise RequestFailedError(cause) from None
        except aiohttp.ConnectionTimeoutError:
            raise RequestFailedError(f"no connection was made in {_CONNECT_SECONDS} s") from None
        except TimeoutError:
            raise RequestFailedError(f"the answer took over {self.session.timeout.total:g} s") from None
        except aiohttp.ClientError as error:
            raise RequestFailedError(f"the connection broke ({type(error).__name__})") from None


@contextlib.asynccontextmanager
async def connect(api_root: str, *, api_key: str | None = None, timeout: float) -> AsyncIterator[Client]:
    async with aiohttp.ClientSession(
        # The default limit of 100 connections would queue requests here, and blame the server for the wait.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=_CONNECT_SECONDS),
    ) as session:
        yield Client(session, api_root)
