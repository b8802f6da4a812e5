"""Clients that share a list of requests: most good, a tenth malformed, and a tenth that hang up."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import random
import socket
import struct
from collections.abc import Awaitable, Callable

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from hybridserve.tools.bench.traffic.client import events
from scripts.load.cases import LoadAnswer, LoadCase, served_answer
from scripts.load.malformed import Malformed, has_openai_shape, malformed_requests

TIMEOUT = 180  # in seconds; a CPU compiles while requests wait
MOST_FAULTS = 50
_PATIENCE = 5  # seconds that a client which means to leave waits for an event
GOOD, MALFORMED, HUNG_UP = "good", "malformed", "hung up"
MOMENTS = "in the headers", "in the body", "once sent", "while waiting", "at the first byte", "in mid-stream"


class FaultError(Exception):
    """The server did something wrong."""


@dataclasses.dataclass
class RequestCounts:
    sent: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    passed: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    faults: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class ScrapedMetrics:
    totals: dict[str, float]
    """Each sample by its name, summed over its labels."""
    statuses: dict[int, int]
    """The server's own count, which includes the responses that nobody stayed to read."""
    tier_hits: dict[str, int]
    """The tokens that were reused from each tier."""


@dataclasses.dataclass
class Clients:
    url: str
    model: str
    cold: list[tuple[LoadCase, LoadAnswer]]
    rng: random.Random
    tally: RequestCounts = dataclasses.field(default_factory=RequestCounts)

    async def send(self, requests: int, clients: int, after_each: Callable[[], Awaitable[None]]) -> None:
        jobs = iter(self._jobs(requests))

        async def client() -> None:
            async with self._session() as session:
                for kind, name, job in jobs:
                    if len(self.tally.faults) >= MOST_FAULTS:  # a stuck server would time each one out
                        return
                    self.tally.sent[kind] += 1
                    try:
                        async with asyncio.timeout(TIMEOUT):
                            await job(session)
                        self.tally.passed[kind] += 1
                    except (FaultError, aiohttp.ClientError, OSError, EOFError) as error:
                        cause = error if isinstance(error, FaultError) else repr(error)
                        self.tally.faults.append(f"{kind}, {name}: {cause}")
                    await after_each()

        await asyncio.gather(*(client() for _ in range(clients)))

    async def metrics(self) -> ScrapedMetrics:
        async with aiohttp.ClientSession() as session:
            return await scrape(session, self.url)

    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(self.url, connector=aiohttp.TCPConnector(keepalive_timeout=2))

    def _jobs(self, count: int) -> list[tuple[str, str, Callable[[aiohttp.ClientSession], Awaitable[None]]]]:
        rng, tenth, jobs = self.rng, count // 10, []
        for name, request in itertools.islice(itertools.cycle(malformed_requests(self.model).items()), tenth):
            jobs.append((MALFORMED, name, functools.partial(be_refused, request)))
        for moment in itertools.islice(itertools.cycle(MOMENTS), tenth):
            client_rng = random.Random(rng.random())
            jobs.append((HUNG_UP, moment, functools.partial(self._hang_up, moment, client_rng)))
        for case, cold in itertools.islice(itertools.cycle(self.cold), count - 2 * tenth):
            body = case.body(self.model, stream=rng.random() < 0.5)
            if rng.random() < 0.2:  # a miss with a known answer, which keeps the cache evicting
                body["cache_salt"] = str(rng.random())
            name = case.kind + ", streamed" * ("stream" in body)
            jobs.append((GOOD, name, functools.partial(be_answered, case.route, body, cold)))
        rng.shuffle(jobs)
        return jobs

    async def _hang_up(self, moment: str, rng: random.Random, _: aiohttp.ClientSession) -> None:
        """Asks for an endless reply, so that the gauges return to zero only if the server drops it."""
        case = rng.choice([case for case, _ in self.cold if case.kind not in ("schema", "forced call")])
        reads = moment in ("at the first byte", "in mid-stream")
        endless = {"max_tokens": 30_000, "ignore_eos": True, "stop": None}
        body = json.dumps(case.body(self.model, stream=reads or rng.random() < 0.5) | endless)
        address = self.url.removeprefix("http://")
        head = f"POST {case.route} HTTP/1.1\r\nHost: {address}\r\nContent-Type: application/json\r\n"
        head += f"Content-Length: {len(body)}\r\n\r\n"
        cuts = {"in the headers": len(head) // 2, "in the body": len(head) + len(body) // 2}
        reader, writer = await asyncio.open_connection(*address.split(":"))
        try:
            writer.write((head + body)[: cuts.get(moment)].encode())
            await writer.drain()
            if moment == "while waiting":
                await asyncio.sleep(rng.uniform(0, 0.5))
            if reads:
                status = int((await reader.readuntil(b"\r\n")).split()[1])
                if status != 200:
                    raise FaultError(f"HTTP {status} for {body}")
            with contextlib.suppress(TimeoutError):  # tokens without text make no event
                for _event in range(rng.randint(2, 6) if moment == "in mid-stream" else 0):
                    await asyncio.wait_for(reader.readuntil(b"\n\n"), _PATIENCE)
            if rng.random() < 0.5:  # with a reset, as when a client is killed
                linger = struct.pack("ii", 1, 0)
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        finally:
            writer.close()


async def scrape(session: aiohttp.ClientSession, url: str) -> ScrapedMetrics:
    metrics = ScrapedMetrics({}, {}, {})
    async with session.get(f"{url}/metrics", raise_for_status=True) as response:
        for family in text_string_to_metric_families(await response.text()):
            for sample in family.samples:
                metrics.totals[sample.name] = metrics.totals.get(sample.name, 0) + sample.value
                if sample.name == "hybridserve:prefix_cache_tier_hits_total":
                    metrics.tier_hits[sample.labels["tier"]] = int(sample.value)
                if sample.name == "hybridserve:http_responses_total":
                    metrics.statuses[int(sample.labels["status"])] = int(sample.value)
    return metrics


async def be_answered(route: str, body: dict, cold: LoadAnswer, session: aiohttp.ClientSession) -> None:
    async with session.post(route, json=body) as response:
        if response.status != 200:
            raise FaultError(f"HTTP {response.status}: {await response.text()}")
        if "stream" in body:
            parts = [data async for data in events(response.content.iter_any())]
        else:
            parts = [await response.read()]
    try:
        answer = served_answer([json.loads(part) for part in parts])
    except (ValueError, TypeError, LookupError):
        raise FaultError(f"the response is not in OpenAI's form; it ends {parts[-1:]}") from None
    if not answer.equals(cold):
        raise FaultError(f"differs from cold\n  request: {body}\n  served:  {answer}\n  cold:    {cold}")


async def be_refused(request: Malformed, session: aiohttp.ClientSession) -> None:
    headers = {"Content-Type": "application/json", **request.headers}
    async with session.request(request.method, request.route, data=request.body, headers=headers) as got:
        text = await got.text()
    if not 400 <= got.status < 500 or not has_openai_shape(text):
        raise FaultError(f"HTTP {got.status}: {text[:200]}")
