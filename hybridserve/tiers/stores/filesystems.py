"""Stores behind fsspec: buckets, and any other file system that it has a driver for. Nothing here evicts."""

import asyncio
import contextlib
import functools
import logging
import uuid
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import fsspec
from fsspec.asyn import sync

from hybridserve.tiers.stores.interface import Store
from hybridserve.tiers.stores.locations import redacted
from hybridserve.utils.workers import Workers

REQUESTS_AT_ONCE = 32
SHORTEST_START = 20.0
"""Seconds. The first request also finds credentials and loads the client's tables."""

_S3, _GCS = ("s3", "s3a"), ("gs", "gcs")
_LARGEST_PUT = 5 * 2**30
# Below these levels, botocore logs keys and tokens, and gcsfs a traceback for each failure.
_LOG_LEVELS = {"botocore": logging.INFO, "aiobotocore": logging.INFO, "gcsfs": logging.CRITICAL}


def open_filesystem(url: str, timeout: float) -> Store:
    scheme, _, path = url.partition("://")
    if scheme in _S3 + _GCS:
        if not path.split("/")[0] or redacted(url) != url:
            raise ValueError(f"its form is {scheme}://BUCKET/PREFIX, with credentials given to the client")
        return (_S3Bucket if scheme in _S3 else _Bucket)(url, timeout)
    if scheme not in {*fsspec.available_protocols(), *fsspec.registry}:
        raise ValueError(f"{scheme}:// is not redis://, mooncake://, s3://, gs:// or a scheme of fsspec's")
    return _Files(url)


def _path(root: str, key: str) -> str:
    return f"{root.rstrip('/')}/{key[:2]}/{key}.entry"


class _LastingExecutor(ThreadPoolExecutor):
    """An event loop looks host names up in its executor, and the usual one stops before the last writes."""

    def __init__(self) -> None:
        super().__init__()
        self._workers = Workers("store-loop", 8)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():  # the loop cancels what has timed out
                try:
                    future.set_result(function(*arguments, **options))
                except Exception as error:  # it belongs to whoever waits for the result
                    future.set_exception(error)

        self._workers.submit(run)
        return future


@functools.cache
def _keep_working_at_exit(loop: asyncio.AbstractEventLoop) -> None:
    loop.set_default_executor(_LastingExecutor())


class _Bucket:
    """An object appears whole or not at all. Methods with an underscore are fsspec's asynchronous API."""

    def __init__(self, url: str, timeout: float, **options: Any) -> None:
        self.name, self._timeout = url, timeout
        for name, level in _LOG_LEVELS.items():
            if logging.getLogger(name).level == logging.NOTSET:
                logging.getLogger(name).setLevel(level)
        # Other processes write too, so no listing may be remembered.
        self._fs, self._root = fsspec.url_to_fs(
            url, skip_instance_cache=True, use_listings_cache=False, **options
        )
        _keep_working_at_exit(self._fs.loop)
        bucket = self._root.split("/")[0]
        try:
            sync(self._fs.loop, self._fs._info, bucket, timeout=max(timeout, SHORTEST_START))
        except FileNotFoundError:
            raise ValueError(f"there is no bucket called {bucket}") from None
        except PermissionError:
            raise ValueError(f"the credentials are wrong, or give no access to {bucket}") from None

    def has(self, keys: Sequence[str]) -> list[bool]:
        return [found is not None for found in self._for_each(self._describe, keys)]

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._for_each(self._fs._cat_file, keys)

    def put(self, key: str, value: bytes) -> None:
        sync(self._fs.loop, self._upload, _path(self._root, key), value, timeout=self._timeout)

    def delete(self, key: str) -> None:
        self._for_each(self._fs._rm_file, [key])

    def close(self) -> None:
        """The client closes its connections when it is collected."""

    async def _describe(self, path: str) -> object:
        return await self._fs._info(path)

    async def _upload(self, path: str, value: bytes) -> None:
        await self._fs._pipe_file(path, value)

    def _for_each(self, request: Callable[[str], Awaitable[Any]], keys: Sequence[str]) -> list[Any]:
        """None for what is missing. The first failure, or the time-out, cancels the other requests."""
        answers: list[Any] = [None] * len(keys)
        waiting = enumerate(keys)

        async def work() -> None:
            for index, key in waiting:
                with contextlib.suppress(FileNotFoundError):
                    answers[index] = await request(_path(self._root, key))

        async def together() -> None:
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in keys[:REQUESTS_AT_ONCE]:
                        group.create_task(work())
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

        sync(self._fs.loop, together, timeout=self._timeout)
        return answers


class _S3Bucket(_Bucket):
    def __init__(self, url: str, timeout: float) -> None:
        config = {
            "connect_timeout": timeout,
            "read_timeout": timeout,
            "retries": {"total_max_attempts": 1},  # s3fs retries as well
            "max_pool_connections": 2 * REQUESTS_AT_ONCE,
        }
        # A concurrent read costs one more request, and could join the parts of two versions.
        super().__init__(url, timeout, max_concurrency=1, config_kwargs=config)

    async def _describe(self, path: str) -> object:
        """`info` would follow each miss with a listing."""
        bucket, key = path.split("/", 1)
        return await self._fs._call_s3("head_object", Bucket=bucket, Key=key)

    async def _upload(self, path: str, value: bytes) -> None:
        """In one request, since the parts of an interrupted upload stay, and are paid for."""
        await self._fs._pipe_file(path, value, chunksize=_LARGEST_PUT)


class _Files:
    """Any other file system, where a file is written under another name first."""

    def __init__(self, url: str) -> None:
        self.name = redacted(url)
        self._fs, self._root = fsspec.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)
        self._fs.makedirs(self._root, exist_ok=True)
        if not self._fs.isdir(self._root):
            raise ValueError("it is not a folder")
        self._workers = Workers("store-files", 8)

    def has(self, keys: Sequence[str]) -> list[bool]:
        return [found is not None for found in self._for_each(self._fs.info, keys)]  # `exists` hides failures

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._for_each(self._fs.cat_file, keys)

    def put(self, key: str, value: bytes) -> None:
        path = _path(self._root, key)
        temporary = f"{path}.{uuid.uuid4().hex}.part"
        self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        try:
            self._fs.pipe_file(temporary, value)
            self._fs.mv(temporary, path)
        except Exception:
            with contextlib.suppress(Exception):
                self._fs.rm_file(temporary)
            raise

    def delete(self, key: str) -> None:
        self._for_each(self._fs.rm_file, [key])

    def close(self) -> None:
        self._workers.close()

    def _for_each(self, request: Callable[[str], Any], keys: Sequence[str]) -> list[Any]:
        def ask(key: str) -> Any:
            with contextlib.suppress(FileNotFoundError):
                return request(_path(self._root, key))

        futures = [self._workers.submit(functools.partial(ask, key)) for key in keys]
        return [future.result() for future in futures]
