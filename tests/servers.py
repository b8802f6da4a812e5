"""Real servers on the shared engines, and clients for them."""

import contextlib
import dataclasses
import math
import time

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from hybridserve import AsyncLLM
from hybridserve.server.lifecycle import running
from hybridserve.server.options import ServerOptions
from tests.engines import engine

MODEL = "model"
_SERVER_OPTIONS = {field.name for field in dataclasses.fields(ServerOptions)}


class Url(str):
    """A server's root URL, which also has `llm`, an httpx client `http` and an OpenAI `client`."""

    def metrics(self):
        """By name with no prefix, as in "pool_used{attention}", and summed over the ranks."""
        totals = {}
        for sample in self.samples():
            labels = (value for name, value in sample.labels.items() if name not in ("model_name", "engine"))
            name = sample.name.rpartition(":")[2] + "".join(f"{{{value}}}" for value in labels)
            totals[name] = totals.get(name, 0) + sample.value
        return totals

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def wait_for(self, **wanted):
        wait_until(lambda: wanted.items() <= self.metrics().items())

    def wait_until_idle(self):
        busy = "num_requests_", "pool_used", "kv_cache_usage"
        wait_until(lambda: not any(value for name, value in self.metrics().items() if name.startswith(busy)))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


@contextlib.contextmanager
def connected(root, llm=None):
    url = Url(root)
    with httpx.Client(base_url=root, timeout=300, trust_env=False, verify=False) as url.http:
        transport = openai.DefaultHttpxClient(trust_env=False, verify=False)  # loading certificates is slow
        with openai.OpenAI(
            base_url=f"{root}/v1", api_key="unused", max_retries=0, http_client=transport
        ) as url.client:
            url.llm = llm
            yield url


@contextlib.contextmanager
def serving(name, **options):
    """Takes the options of `engine` and of the server, and yields the root URL. The model is `MODEL`."""
    server_options = {key: options.pop(key) for key in _SERVER_OPTIONS & options.keys()}
    llm = engine(name, front=AsyncLLM, **options)
    with running(llm, **{"served_model_name": MODEL} | server_options) as root, connected(root, llm) as url:
        yield url


class Brake:
    """Lets the engine take only so many steps. Requests still arrive and are aborted."""

    def __init__(self, llm, steps):
        self.steps, self.error, self._step = steps, None, llm._engine.step
        llm._engine.step = self

    def __call__(self):
        if self.error:
            error, self.error = self.error, None
            raise error
        if self.steps <= 0:
            time.sleep(0.01)
            return []
        self.steps -= 1
        return self._step()


@contextlib.contextmanager
def braked(llm, steps):
    brake = Brake(llm, steps)
    try:
        yield brake
    finally:
        brake.steps = math.inf
