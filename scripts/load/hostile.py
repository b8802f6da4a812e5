"""Requests that could harm the others, each with a harmless twin that puts as many rows in the batch."""

import asyncio
import contextlib
import dataclasses
import fcntl
import json
import random
import uuid
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, NamedTuple

from hybridserve.tools.bench.traffic.client import Client
from scripts.load.clients import scrape

MODEL, MAX_ROWS, CONTEXT = "demo", 8, 32_768
PROMPT = "Notes: otter 482. heron 907. lynx 311. yak 236. What is the code for heron?"
STORE_TIMEOUT = 0.5

_ENDLESS = {"prompt": PROMPT, "max_tokens": 4000, "ignore_eos": True, "temperature": 1}
_SLOW_GRAMMAR = 'start: s "\\u0001"\ns: s s | /[a-z ]/'
_FIELDS = {f"field_{number}": {"type": "string"} for number in range(200)}
_SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS)}
_UPLOADS, _UPLOAD_BYTES = 60, 8_000_000
_WRITE_FAILURES = 4
"""Enough time-outs for the writes that wait for the lock to take every thread that they can."""


@dataclasses.dataclass(frozen=True)
class Target:
    """The server under test."""

    url: str
    client: Client
    store: Path | None

    async def metric(self, name: str) -> float:
        return (await scrape(self.client.session, self.url)).totals[name]

    async def wait_for(self, name: str, reached: Callable[[float], bool]) -> None:
        while not reached(await self.metric(name)):
            await asyncio.sleep(0.05)

    @contextlib.asynccontextmanager
    async def posting(self, body: bytes, missing: int = 0) -> AsyncIterator[asyncio.StreamWriter]:
        """Starts a completion whose body lacks its last `missing` bytes, and hangs up on exit."""
        host, port = self.url.removeprefix("http://").split(":")
        _, writer = await asyncio.open_connection(host, port)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: {host}\r\nContent-Type: application/json\r\n"
        try:
            writer.write(f"{head}Content-Length: {len(body) + missing}\r\n\r\n".encode())
            writer.write(memoryview(body))
            yield writer
        finally:
            writer.transport.abort()

    @contextlib.asynccontextmanager
    async def asking(self, *bodies: dict[str, Any]) -> AsyncIterator[None]:
        """Asks for these completions, and hangs up on exit."""
        async with contextlib.AsyncExitStack() as stack:
            for body in bodies:
                await stack.enter_async_context(self.posting(json.dumps(body).encode()))
            yield

    @contextlib.asynccontextmanager
    async def repeating(self, make_body: Callable[[], dict[str, Any]]) -> AsyncIterator[None]:
        """Asks for one completion after another."""

        async def repeat() -> None:
            while True:
                route = f"{self.url}/v1/completions"
                async with self.client.session.post(route, json=make_body(), raise_for_status=True) as reply:
                    await reply.read()

        async with asyncio.TaskGroup() as group:
            task = group.create_task(repeat())
            yield
            task.cancel()


@contextlib.asynccontextmanager
async def many_samples(target: Target, hostile: bool) -> AsyncIterator[None]:
    """The twin is a request for each row of the batch, but for the plain request's."""
    bodies = [_ENDLESS | {"n": 2000}] if hostile else [_ENDLESS] * (MAX_ROWS - 1)
    async with target.asking(*bodies):
        await target.wait_for("vllm:num_requests_running", lambda running: running >= MAX_ROWS - 1)
        await asyncio.sleep(0.3)
        yield


@contextlib.asynccontextmanager
async def abandoned_schemas(target: Target, hostile: bool) -> AsyncIterator[None]:
    """The twin is the same four completions with no schema. Each round's schema is new to the server."""
    schema = _SCHEMA | {"properties": _FIELDS | {uuid.uuid4().hex: {"type": "null"}}}
    body = {"prompt": [f"Note {number}:" for number in range(500)], "max_tokens": 4000}
    async with target.asking(*[body | ({"structured_outputs": {"json": schema}} if hostile else {})] * 4):
        await asyncio.sleep(0.1)
    yield


@contextlib.asynccontextmanager
async def slow_grammar(target: Target, hostile: bool) -> AsyncIterator[None]:
    """The twin is the same four samples with no grammar."""
    body = {"prompt": PROMPT, "max_tokens": 4000, "temperature": 1, "n": 4}
    body |= {"structured_outputs": {"grammar": _SLOW_GRAMMAR}} if hostile else {"ignore_eos": True}
    async with target.repeating(lambda: body):
        await target.wait_for("vllm:num_requests_running", lambda running: running >= 4)
        await asyncio.sleep(1)  # its masks get slower as the reply grows
        yield


@contextlib.asynccontextmanager
async def huge_text(target: Target, hostile: bool) -> AsyncIterator[None]:
    """The twin is one ordinary request. The plain request follows as soon as either has been sent."""
    body = {"prompt": PROMPT * (_UPLOAD_BYTES // len(PROMPT))} if hostile else _ENDLESS
    async with target.posting(json.dumps(body).encode()) as writer:
        await writer.drain()
        yield


@contextlib.asynccontextmanager
async def unfinished_uploads(target: Target, hostile: bool) -> AsyncIterator[None]:
    """The twin is as many connections that have sent no byte of a short body."""
    body = bytes(_UPLOAD_BYTES if hostile else 0)
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(_UPLOADS):
            await stack.enter_async_context(target.posting(body, missing=100))
        await asyncio.sleep(1)
        yield


@contextlib.asynccontextmanager
async def locked_store(target: Target, hostile: bool) -> AsyncIterator[None]:
    """Another client's prompts are being stored. The twin is that client, with the folder not locked."""
    assert target.store is not None

    def new_prompt() -> dict[str, Any]:
        return _ENDLESS | {"prompt": random.choices(range(20, 600), k=1100), "max_tokens": 200}

    failures = await target.metric("hybridserve:storage_failures_total")
    with open(target.store / "hybridserve-usage", "rb") as usage:
        if hostile:
            fcntl.flock(usage, fcntl.LOCK_EX)
        async with target.repeating(new_prompt):
            if hostile:
                await target.wait_for(
                    "hybridserve:storage_failures_total", lambda now: now >= failures + _WRITE_FAILURES
                )
            else:
                await asyncio.sleep(1)
        async with target.asking(_ENDLESS):
            await target.wait_for("vllm:num_requests_running", lambda running: running == 1)
            yield


class Case(NamedTuple):
    description: str
    load: Callable[[Target, bool], contextlib.AbstractAsyncContextManager[None]]
    """Puts the hostile load, or its twin, on the server for as long as its context is open."""
    has_store: bool = False
    """Whether the server has a store, which then holds the plain request's prompt."""


CASES = {
    "samples": Case("`n=2000`, with long replies", many_samples),
    "schemas": Case("4 completions of 500 prompts with a 200-field schema, abandoned", abandoned_schemas),
    "grammar": Case("An ambiguous grammar with slow masks, `n=4`", slow_grammar),
    "text": Case(f"8 MB of text, for a context of {CONTEXT:,}", huge_text),
    "uploads": Case(f"{_UPLOADS} uploads of 8 MB that never finish", unfinished_uploads),
    "store": Case("A store's folder locked from outside", locked_store, has_store=True),
}
