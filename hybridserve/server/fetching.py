"""A chat's images: chooses those to show, and downloads URLs from the hosts in --allowed-media-domains."""

import asyncio
import math
from collections.abc import Sequence
from typing import Any

import aiohttp
from yarl import URL

from hybridserve.server.errors import ApiError
from hybridserve.server.options import ServerOptions
from hybridserve.server.protocol import Json, ShownImage
from hybridserve.text.content import image_parts, left_out, source_of
from hybridserve.text.images.decoding import is_data_url
from hybridserve.text.input_processor import InputProcessor

_MAX_REDIRECTS = 5
_REDIRECTS = 301, 302, 303, 307, 308
_MAX_CONNECTIONS = 4
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": "hybridserve"}


def images_to_show(
    messages: Sequence[Any], processor: InputProcessor, options: ServerOptions
) -> list[ShownImage]:
    """Returns the parts of a chat that hold an image. Those that cannot be taken are replaced, in place.

    Only those that a user has sent since the model's last reply are required. A client sends the others
    again with every turn, so a refusal would end its conversation.
    """
    earlier = enumerate(messages[:-1], 1)  # an assistant's message at the end may be the reply's start
    replies = (count for count, each in earlier if isinstance(each, dict) and each.get("role") == "assistant")
    start_of_turn = max(replies, default=0)
    found = [ShownImage(part, False) for _, part in image_parts(messages[:start_of_turn])]
    found += [ShownImage(part, role == "user") for role, part in image_parts(messages[start_of_turn:])]
    others, most = [part for part, required in found if not required], options.max_images
    if (new := len(found) - len(others)) > most:
        limit = f"the limit is {most:,} (--max-images)"
        raise ApiError(400, f"The user's turn has {new:,} images, and {limit}.", param="messages")
    if new:
        processor.require_images()
    sees = not isinstance(processor.images, str)
    usable = [part for part in others if sees and _is_within_reach(part, options)]
    kept = set(map(id, _newest(usable, most - new, max(most // 2, 1))))
    for part in others:
        if id(part) not in kept:
            _leave_out(part)
    return [image for image in found if image.part["type"] != "text"]


def _newest(images: list[Json], room: int, batch: int) -> list[Json]:
    """Returns the last images that fit. Old ones go a batch at a time, since each loss is a cache miss."""
    batch = min(batch, max(room, 1))
    batches = math.ceil(max(len(images) - room, 0) / batch)
    return images[batches * batch :]


def _leave_out(part: Json) -> None:
    part.clear()
    part.update(type="text", text=left_out("An image"))


def _remote_url(part: Json) -> str | None:
    return url if isinstance(url := source_of(part), str) and not is_data_url(url) else None


def _is_within_reach(part: Json, options: ServerOptions) -> bool:
    """Whether the part holds its image, or gives a URL that may be fetched."""
    if (url := _remote_url(part)) is not None:
        try:
            _checked_url(url, options)
        except ApiError:
            return False
    return True


async def fetch_into(images: Sequence[ShownImage], options: ServerOptions) -> None:
    """Replaces each remote URL in these message parts by the downloaded file."""
    remote = [(image, url) for image in images if (url := _remote_url(image.part)) is not None]
    if not remote:
        return
    required = [url for image, url in remote if image.required]
    newest_first = [url for image, url in reversed(remote) if not image.required]
    files = await fetch(required, newest_first, options)
    for image, url in remote:
        if url in files:
            image.part.update(type="image", image=files[url])
        else:
            _leave_out(image.part)


async def fetch(required: Sequence[str], optional: Sequence[str], options: ServerOptions) -> dict[str, bytes]:
    """Returns the files by their URLs, without the optional ones that failed.

    The limits on time and size are for all of them together, so the required ones go first.
    """
    urls = {text: _checked_url(text, options) for text in (*required, *optional)}  # before any is asked for
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=_MAX_CONNECTIONS),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,  # a few bytes could inflate to any number
        headers=_HEADERS,
    )
    downloads, files = _Downloads(session, options), dict[str, bytes]()

    async def download(text: str) -> None:
        try:
            files[text] = await downloads.get(urls[text])
        except ApiError:
            if text in required:
                raise

    try:
        async with session, asyncio.timeout(options.fetch_timeout):
            for texts in required, optional:
                async with asyncio.TaskGroup() as group:
                    for text in dict.fromkeys(texts):
                        if text not in files:
                            group.create_task(download(text))
    except TimeoutError:
        if not files.keys() >= set(required):
            limit = f"{options.fetch_timeout:g} seconds (--fetch-timeout)"
            raise _refusal(f"The images were not fetched within {limit}.") from None
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return files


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
