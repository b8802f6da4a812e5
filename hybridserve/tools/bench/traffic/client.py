"""Requests to an OpenAI-compatible server. It uses aiohttp, which costs under half of httpx per event."""

import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from hybridserve.tools.bench.traffic.stream import Reply, RequestFailedError, error_message, read_reply

_CONNECT_SECONDS = 30
_IDLE_SECONDS = 2  # under uvicorn's 5, so that no request goes out on a connection that is being closed


@dataclasses.dataclass(frozen=True)
class Client:
    """Whatever goes wrong with a request is a `RequestFailedError`. Nothing is tried twice."""

    session: aiohttp.ClientSession
    api_root: str

    async def models(self) -> list[str]:
        async with self._request("GET", "models") as response:
            try:
                return [str(model["id"]) for model in (await response.json(content_type=None))["data"]]
            except (ValueError, TypeError, KeyError):
                raise RequestFailedError("its answer is not a list of models") from None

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
