"""Fetches a request's images. The client chooses the URLs, so the operator chooses the hosts."""

import asyncio
from collections.abc import Sequence
from typing import Any

import aiohttp
from yarl import URL

from hybridserve.server.errors import ApiError
from hybridserve.server.options import ServerOptions
from hybridserve.text.chat import source_of
from hybridserve.text.images.decoding import is_data_url

_MOST_REDIRECTS = 5
_REDIRECTS = 301, 302, 303, 307, 308
_AT_ONCE = 4
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": "hybridserve"}


async def fetch_into(parts: Sequence[dict[str, Any]], options: ServerOptions) -> None:
    """Where an image's part holds a URL that is not a data: URL, puts the file there."""
    remote = [
        (part, url) for part in parts if isinstance(url := source_of(part), str) and not is_data_url(url)
    ]
    if remote:
        for (part, _), file in zip(remote, await fetch([url for _, url in remote], options), strict=True):
            part.update(type="image", image=file)


async def fetch(urls: Sequence[str], options: ServerOptions) -> list[bytes]:
    """The limits on time and size are for all of them together."""
    allowed = {text: _allowed(text, options) for text in urls}  # all, before any is asked for
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=_AT_ONCE),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,  # a few bytes could inflate to any number
        headers=_HEADERS,
    )
    downloads = _Downloads(session, options)
    try:
        async with session, asyncio.timeout(options.fetch_timeout), asyncio.TaskGroup() as group:
            tasks = {text: group.create_task(downloads.get(url)) for text, url in allowed.items()}
    except TimeoutError:
        limit = f"{options.fetch_timeout:g} seconds (--fetch-timeout)"
        raise _refusal(f"The images were not fetched within {limit}.") from None
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [tasks[text].result() for text in urls]


class _Downloads:
    def __init__(self, session: aiohttp.ClientSession, options: ServerOptions) -> None:
        self._session, self._options = session, options
        self._received = 0

    async def get(self, url: URL) -> bytes:
        try:
            for _ in range(1 + _MOST_REDIRECTS):
                async with self._session.get(url, allow_redirects=False) as response:
                    if response.status == 200:
                        return await self._read(response)
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        raise _refusal(f"{_shown(url)} answered with the status {response.status}.")
                    url = _allowed(response.headers["Location"], self._options, redirected_from=url)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise _refusal(f"{_shown(url)} could not be fetched ({type(error).__name__}).") from None
        raise _refusal(f"{_shown(url)} comes after more than {_MOST_REDIRECTS} redirects.")

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        """Counted as it comes, since a server need not declare a length."""
        pieces, most = [], self._options.max_fetched_bytes
        async for piece in response.content.iter_any():
            self._received += len(piece)
            if self._received > most:
                raise _refusal(f"The fetched images are larger than {most:,} bytes (--max-fetched-bytes).")
            pieces.append(piece)
        return b"".join(pieces)


def _allowed(text: str, options: ServerOptions, redirected_from: URL | None = None) -> URL:
    """The object that is checked is the one that is fetched, so no two parsers can disagree on its host."""
    subject = f"The URL to which {_shown(redirected_from)} redirects" if redirected_from else "An image's URL"
    try:
        url = redirected_from.join(URL(text)) if redirected_from else URL(text)
        host, port = url.raw_host, url.port
    except ValueError:
        raise _refusal(f"{subject} is malformed.") from None
    if url.scheme not in ("http", "https") or not host:
        wanted = "http: or https:" if redirected_from else "data:, http: or https:"
        raise _refusal(f"{subject} must start with {wanted}; the server reads no local file.")
    domains = options.media_domains
    if (host, port) not in domains and not (url.is_default_port() and (host, None) in domains):
        raise _refusal(
            f"{subject} is at {url.host_port_subcomponent}, which --allowed-media-domains does not list; "
            "send the image as a data: URL."
        )
    return url


def _shown(url: URL) -> str:
    """A query or a password may be a secret of the host that redirected to it."""
    return f"{url.origin()}{url.raw_path}"


def _refusal(message: str) -> ApiError:
    return ApiError(400, message, param="messages", code="invalid_image_url")
