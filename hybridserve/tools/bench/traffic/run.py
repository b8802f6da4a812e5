"""Runs a load test: generates conversations, sends them at the chosen rate, and collects the replies."""

import asyncio
import collections
import dataclasses
import random
import secrets
import time
from collections.abc import Callable
from typing import Any

from hybridserve.tools.bench.traffic.client import Client, Reply, RequestFailedError, connect
from hybridserve.tools.bench.traffic.figures import TrafficFigures
from hybridserve.tools.bench.traffic.options import TrafficOptions
from hybridserve.utils.console import log, progress

_WORDS = """air area art back bank bed bird blue boat body book box boy bread bridge car case cat chair child
city class cloud cold color corn cup dark day desk dog door earth east edge egg end eye face fact farm field
fire fish floor food foot forest friend fruit game garden girl glass gold grass green ground group hair hand
head heart heat hill home horse hour house ice idea iron island job key king lake land law leaf letter life
light line list map market milk mind money month moon morning music name night north note number oil order
page paper park part path place plan plant point power rain red ring river road rock room rule salt sand
school sea seed ship shop side sign sky snow song sound south space spring star state step stone story
street summer sun table team time town train tree voice wall water wave week west wheel wind window winter
wood word work world year""".split()  # noqa: SIM905
NOT_SENT = "not sent, since an earlier turn failed"
_POLL_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class Conversation:
    """A planned conversation. Each turn is sent with the history, once the previous one is answered."""

    system: str | None
    turns: list[str]
    start: float
    """When it begins, in seconds from the start of the run."""


def conversations(options: TrafficOptions, requests: int, rng: random.Random) -> list[Conversation]:
    system = None if options.traffic == "random" else _words(options.prefix_len, rng)
    length = options.turns if options.traffic == "agent" else 1
    turns = [_words(options.input_len, rng) for _ in range(requests)]
    made, start = [], 0.0
    for first in range(0, requests, length):
        made.append(Conversation(system, turns[first : first + length], start))
        if options.request_rate:
            start += rng.expovariate(options.request_rate / length)
    return made


def _words(count: int, rng: random.Random) -> str:
    return " ".join(rng.choices(_WORDS, k=count))


async def measure(options: TrafficOptions, model: str | None) -> TrafficFigures:
    seed = secrets.randbelow(2**32) if options.seed is None else options.seed
    timed = conversations(options, options.num_requests, random.Random(seed))
    # These share nothing with the timed prompts, so that they warm no cache.
    untimed = conversations(options, options.warm_ups, random.Random(f"warm-up {seed}"))
    async with connect(options.api_root, api_key=options.api_key, timeout=options.timeout) as client:
        model = model or await _first_model(client)
        await _until_compiled(client)
        warm_up = _Sender(client, model, options)
        await warm_up.send(untimed, "Warming up")
        for cause in warm_up.failures:
            raise ValueError(f"A warm-up request to {client.api_root} failed: {cause}.")
        log.info(f"Sending {options.num_requests:,} requests for {model} to {client.api_root}.")
        run, start, cpu_start = _Sender(client, model, options), time.perf_counter(), time.thread_time()
        await run.send(timed, "Requests")
        seconds, cpu_seconds = time.perf_counter() - start, time.thread_time() - cpu_start
    options = dataclasses.replace(options, seed=seed)
    return TrafficFigures.of(model, options, run.replies, run.failures, seconds, cpu_seconds)


async def _until_compiled(client: Client) -> None:
    if await client.is_compiling():
        log.info("Waiting for the server to finish compiling.")
        while await client.is_compiling():
            await asyncio.sleep(_POLL_SECONDS)


async def _first_model(client: Client) -> str:
    try:
        names = await client.models()
    except RequestFailedError as error:
        raise ValueError(f"Cannot list the models at {client.api_root}: {error}.") from None
    if not names:
        raise ValueError(f"The server at {client.api_root} lists no model; name one as the first argument.")
    return names[0]


class _Sender:
    def __init__(self, client: Client, model: str, options: TrafficOptions) -> None:
        self._client, self._model, self._options = client, model, options
        self.replies: list[Reply] = []
        self.failures: collections.Counter[str] = collections.Counter()

    async def send(self, planned: list[Conversation], description: str) -> None:
        places, start = asyncio.Semaphore(self._options.concurrency or len(planned)), time.perf_counter()
        with progress(description, sum(len(conversation.turns) for conversation in planned)) as bar:
            async with asyncio.TaskGroup() as tasks:
                for conversation in planned:
                    await asyncio.sleep(start + conversation.start - time.perf_counter())
                    await places.acquire()
                    task = tasks.create_task(self._converse(conversation, bar.update))
                    task.add_done_callback(lambda _: places.release())

    async def _converse(self, conversation: Conversation, advance: Callable[[int], object]) -> None:
        messages = [{"role": "system", "content": conversation.system}] if conversation.system else []
        for index, turn in enumerate(conversation.turns):
            messages.append({"role": "user", "content": turn})
            try:
                reply = await self._ask(messages)
            except RequestFailedError as error:
                lost = [str(error), *[NOT_SENT] * len(conversation.turns[index + 1 :])]
                self.failures.update(lost)
                advance(len(lost))
                return
            self.replies.append(reply)
            advance(1)
            reasoning = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
            messages.append({"role": "assistant", "content": reply.content, **reasoning})

    async def _ask(self, messages: list[dict[str, str]]) -> Reply:
        options = self._options
        body: dict[str, Any] = {"model": self._model, "max_tokens": options.output_len, "temperature": 0}
        if options.ignore_eos:  # not OpenAI's, so a strict server refuses it even when false
            body["ignore_eos"] = True
        if options.endpoint == "chat":
            return await self._client.stream("chat/completions", body | {"messages": messages})
        # A reply goes back exactly as it came, straight after its prompt.
        text = "".join(m["content"] if m["role"] == "assistant" else f"\n{m['content']}" for m in messages)
        return await self._client.stream("completions", body | {"prompt": text.removeprefix("\n")})
