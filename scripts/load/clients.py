"""Clients that share a list of requests: most good, and some malformed, fuzzed or abandoned."""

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
from collections.abc import Awaitable, Callable, Iterable, Iterator

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from hybridserve.tools.bench.traffic.client import events
from scripts.load.cases import ColdCase, JsonObject, LoadAnswer
from scripts.load.fuzzing import SEEDS, fuzzed
from scripts.load.malformed import Malformed, malformed_requests
from scripts.load.protocols import PROTOCOLS, RESPONSES, Protocol, Responses, has_error_shape

TIMEOUT = 180  # in seconds; a CPU compiles while requests wait
MOST_FAULTS = 50
_PATIENCE = 5  # seconds that a client which means to leave waits for an event
GOOD, CHAINED, MALFORMED, FUZZED, HUNG_UP = "good", "chained", "malformed", "fuzzed", "hung up"
MOMENTS = "in the headers", "in the body", "once sent", "while waiting", "at the first byte", "in mid-stream"
_PADDING = {f"note_{number}": "x" * 512 for number in range(16)}
"""The most metadata that OpenAI takes. It makes stored responses large enough for a leak to show."""

type _Job = tuple[str, str, Callable[[aiohttp.ClientSession], Awaitable[object]]]


class FaultError(Exception):
    """The server did something wrong."""


@dataclasses.dataclass
class RequestCounts:
    sent: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    passed: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    faults: list[str] = dataclasses.field(default_factory=list)
    stored: list[str] = dataclasses.field(default_factory=list)
    """The ids of the chains' responses."""
    continued: int = 0
    """How many turns were answered from a stored response."""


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
    cold: list[ColdCase]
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

    async def is_stored(self, response_id: str) -> bool:
        async with self._session() as session, session.get(f"{RESPONSES}/{response_id}") as response:
            return response.status == 200

    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(self.url, connector=aiohttp.TCPConnector(keepalive_timeout=2))

    def _jobs(self, count: int) -> list[_Job]:
        def cycled[Item](items: Iterable[Item], count: int = count // 10) -> Iterator[Item]:
            return itertools.islice(itertools.cycle(items), count)

        rng, jobs = self.rng, list[_Job]()
        for name, request in cycled(malformed_requests(self.model).items()):
            jobs.append((MALFORMED, name, functools.partial(be_refused, request)))
        for route, seed in cycled(SEEDS):
            body = {"model": self.model} | fuzzed(route, seed, rng, changes=rng.randint(1, 3))
            jobs.append((FUZZED, route, functools.partial(be_served_or_refused, route, body)))
        for moment in cycled(MOMENTS):
            client_rng = random.Random(rng.random())
            jobs.append((HUNG_UP, moment, functools.partial(self._hang_up, moment, client_rng)))
        for turn in cycled(turn for turn in self.cold if turn[0].previous):
            jobs.append((CHAINED, turn[0].kind, functools.partial(self._chain, turn, rng.random() < 0.5)))
        jobs += [self._good_job(turn) for turn in cycled(self.cold, count - len(jobs))]
        rng.shuffle(jobs)
        return jobs

    def _good_job(self, turn: ColdCase) -> _Job:
        (case, cold), rng = turn, self.rng
        protocol, stream = rng.choice([each for each in PROTOCOLS if each.takes(case)]), rng.random() < 0.5
        body = {"model": self.model} | protocol.body(case, stream=stream)
        if rng.random() < 0.2:  # a miss with a known answer, which keeps the cache evicting
            body["cache_salt"] = str(rng.random())
        name = f"{case.kind}, {protocol.route}" + ", streamed" * stream
        counts = protocol.count_route is not None and rng.random() < 0.2
        return GOOD, name, functools.partial(be_answered, protocol, body, cold, counts=counts)

    async def _chain(self, turn: ColdCase, stream: bool, session: aiohttp.ClientSession) -> str:
        """Asks for each turn up to this one by `previous_response_id`, and returns the last response's id."""
        (case, cold), protocol = turn, Responses()
        body = {"model": self.model, "metadata": _PADDING} | protocol.body(case, stream=stream)
        answered = None
        if case.previous:
            previous = await self._chain(case.previous, stream, session)
            newest = {"previous_response_id": previous, "input": body["input"][-1:]}
            try:
                answered = await be_answered(protocol, body | newest, cold, session)
                self.tally.continued += 1
            except FaultError as error:  # once a response is evicted, a client sends the whole history
                if "previous_response_not_found" not in str(error):
                    raise
        response = protocol.response(answered or await be_answered(protocol, body, cold, session))
        self.tally.stored.append(response["id"])
        return str(response["id"])

    async def _hang_up(self, moment: str, rng: random.Random, _: aiohttp.ClientSession) -> None:
        """Asks for an endless reply, so that the gauges return to zero only if the server drops it."""
        case = rng.choice([case for case, _ in self.cold if case.kind not in ("schema", "forced call")])
        protocol = rng.choice([each for each in PROTOCOLS if each.takes(case)])
        reads = moment in ("at the first byte", "in mid-stream")
        endless = case.params | {"max_tokens": 30_000, "ignore_eos": True, "stop": None}
        fields = protocol.body(dataclasses.replace(case, params=endless), stream=reads or rng.random() < 0.5)
        body = json.dumps({"model": self.model} | fields)
        address = self.url.removeprefix("http://")
        head = f"POST {protocol.route} HTTP/1.1\r\nHost: {address}\r\nContent-Type: application/json\r\n"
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


async def be_answered(
    protocol: Protocol,
    body: JsonObject,
    cold: LoadAnswer,
    session: aiohttp.ClientSession,
    *,
    counts: bool = False,
) -> list[JsonObject]:
    """Returns the response's events. If it `counts`, it first has the prompt's tokens counted."""
    if counts and protocol.count_route and "truncate_prompt_tokens" not in body:  # a count is of all
        async with session.post(protocol.count_route, json=body | {"stream": False}) as response:
            (counted,) = await _events_of(response)
        if counted.get("input_tokens") != cold.prompt_tokens:
            raise FaultError(f"counted {counted} for {cold.prompt_tokens} tokens\n  request: {body}")
    async with session.post(protocol.route, json=body) as response:
        parts = await _events_of(response)
    try:
        answer = protocol.answer(parts)
    except (ValueError, TypeError, LookupError) as error:
        raise FaultError(f"the response is misshapen ({error!r}); it ends {parts[-1:]}") from None
    if not answer.equals(cold, logprobs=protocol.has_logprobs):
        raise FaultError(f"differs from cold\n  request: {body}\n  served:  {answer}\n  cold:    {cold}")
    return parts


async def be_served_or_refused(route: str, body: JsonObject, session: aiohttp.ClientSession) -> int:
    """Returns the status. A stream that has started may not end in an error of the server's."""
    async with session.post(route, json=body) as response:
        if response.status != 200:
            text = await response.text()
            if response.status >= 500 or not has_error_shape(route, text):
                raise FaultError(f"HTTP {response.status}: {text[:200]}\n  request: {json.dumps(body)}")
            return response.status
        last = (await _events_of(response))[-1]
    error = last.get("response", last).get("error") or {}
    if {error.get("type"), error.get("code")} & {"server_error", "api_error"}:
        raise FaultError(f"it ended in {error}\n  request: {json.dumps(body)}")
    return response.status


async def _events_of(response: aiohttp.ClientResponse) -> list[JsonObject]:
    """A stream's events, or a whole response as the only event."""
    if response.status != 200:
        raise FaultError(f"HTTP {response.status}: {await response.text()}")
    if response.content_type == "text/event-stream":
        parts = [data async for data in events(response.content.iter_any())]
    else:
        parts = [await response.read()]
    try:
        return [json.loads(part) for part in parts or [b""]]
    except ValueError:
        raise FaultError(f"the response is not JSON; it ends {parts[-1:]}") from None


async def be_refused(request: Malformed, session: aiohttp.ClientSession) -> None:
    headers = {"Content-Type": "application/json", **request.headers}
    async with session.request(request.method, request.route, data=request.body, headers=headers) as got:
        text = await got.text()
    if not 400 <= got.status < 500 or not has_error_shape(request.route, text):
        raise FaultError(f"HTTP {got.status}: {text[:200]}")
