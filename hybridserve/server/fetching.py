"""A chat's images: chooses those to show, and downloads URLs from the hosts in --allowed-media-domains."""

import asyncio
import math
from collections.abc import Sequence
from typing import Any

import aiohttp
from yarl import URL

from hybridserve.server.errors import ApiError
from hybridserve.server.options import ServerOptions
from hybridserve.server.protocol import Json
from hybridserve.text.content import image_parts, left_out, source_of
from hybridserve.text.images.decoding import is_data_url
from hybridserve.text.input_processor import InputProcessor

_MAX_REDIRECTS = 5
_REDIRECTS = 301, 302, 303, 307, 308
_MAX_CONNECTIONS = 4
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": "hybridserve"}


def images_to_show(messages: Sequence[Any], processor: InputProcessor, options: ServerOptions) -> list[Json]:
    """Returns the parts of a chat that hold an image.

    A user's image that cannot be taken is an error. Any other is replaced by words, in place.
    """
    found, most = list(image_parts(messages)), options.max_images
    if (from_user := sum(role == "user" for role, _ in found)) > most:
        limit = f"the limit is {most:,} (--max-images)"
        raise ApiError(400, f"The chat has {from_user:,} images, and {limit}.", param="messages")
    if from_user:
        processor.require_images()
    sees = not isinstance(processor.images, str)
    others = [part for role, part in found if role != "user"]
    usable = [part for part in others if sees and _is_within_reach(part, options)]
    kept = set(map(id, _newest(usable, most - from_user, max(most // 2, 1))))
    for part in others:
        if id(part) not in kept:
            part.clear()
            part.update(type="text", text=left_out("An image"))
    return [part for _, part in found if part["type"] != "text"]


def _newest(images: list[Json], room: int, batch: int) -> list[Json]:
    """Returns the last images that fit. Old ones go a batch at a time, since each loss is a cache miss."""
    batch = min(batch, max(room, 1))
    batches = math.ceil(max(len(images) - room, 0) / batch)
    return images[batches * batch :]


async def fetch_into(parts: Sequence[Json], options: ServerOptions) -> None:
    """Replaces each remote URL in these message parts by the downloaded file."""
    remote = [
        (part, url) for part in parts if isinstance(url := source_of(part), str) and not is_data_url(url)
    ]
    if remote:
        for (part, _), file in zip(remote, await fetch([url for _, url in remote], options), strict=True):
            part.update(type="image", image=file)


def _is_within_reach(part: Json, options: ServerOptions) -> bool:
    """Whether the part holds its image, or gives a URL that may be fetched."""
    if isinstance(url := source_of(part), str) and not is_data_url(url):
        try:
            _checked_url(url, options)
        except ApiError:
            return False
    return True


async def fetch(urls: Sequence[str], options: ServerOptions) -> list[bytes]:
    """Downloads the files. The limits on time and size are for all of them together."""
    allowed = {text: _checked_url(text, options) for text in urls}  # all, before any is asked for
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=_MAX_CONNECTIONS),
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
            for _ in range(1 + _MAX_REDIRECTS):
                async with self._session.get(url, allow_redirects=False) as response:
                    if response.status == 200:
                        return await self._read(response)
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        raise _refusal(f"{_redacted(url)} answered with the status {response.status}.")
                    url = _checked_url(response.headers["Location"], self._options, referrer=url)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise _refusal(f"{_redacted(url)} could not be fetched ({type(error).__name__}).") from None
        raise _refusal(f"{_redacted(url)} comes after more than {_MAX_REDIRECTS} redirects.")

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        """Reads a body, counting its bytes as they come, since a server need not declare a length."""
        pieces, max_bytes = [], self._options.max_fetched_bytes
        async for piece in response.content.iter_any():
            self._received += len(piece)
            if self._received > max_bytes:
                raise _refusal(
                    f"The fetched images are larger than {max_bytes:,} bytes (--max-fetched-bytes)."
                )
            pieces.append(piece)
        return b"".join(pieces)


def _checked_url(text: str, options: ServerOptions, referrer: URL | None = None) -> URL:
    """Parses and checks a URL. The same object is then fetched, so no second parser can see another host."""
    subject = f"The URL to which {_redacted(referrer)} redirects" if referrer else "An image's URL"
    try:
        url = referrer.join(URL(text)) if referrer else URL(text)
        host, port = url.raw_host, url.port
    except ValueError:
        raise _refusal(f"{subject} is malformed.") from None
    if url.scheme not in ("http", "https") or not host:
        wanted = "http: or https:" if referrer else "data:, http: or https:"
        raise _refusal(f"{subject} must start with {wanted}; the server reads no local file.")
    domains = options.media_domains
    if (host, port) not in domains and not (url.is_default_port() and (host, None) in domains):
        raise _refusal(
            f"{subject} is at {url.host_port_subcomponent}, which --allowed-media-domains does not list; "
            "send the image as a data: URL."
        )
    return url


def _redacted(url: URL) -> str:
    """Returns the URL without its query and password, which may be a redirecting host's secret."""
    return f"{url.origin()}{url.raw_path}"


def _refusal(message: str) -> ApiError:
    return ApiError(400, message, param="messages", code="invalid_image_url")
