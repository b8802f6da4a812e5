"""Two replicas behind SGLang's router, which is started as docs/guides/scaling.md says."""

import contextlib
import os
import re
import shlex
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.chats import CHATS, MAX_TOKENS, TURNS, Reply, hold_chats
from tests.server.talk import ASK, CHAT, answer, assert_completes_a_tool_loop, cached
from tests.servers import MODEL, connected, serving, wait_until

RECIPE = Path(__file__).parents[2] / "docs" / "guides" / "scaling.md"


def documented_flags():
    (line,) = re.findall(r"^sglang-router launch (.*)", RECIPE.read_text().replace("\\\n", ""), re.MULTILINE)
    pairs = (flag.split(maxsplit=1) for flag in f" {line}".split(" --")[1:])
    return {name: shlex.split(values) for name, values in pairs}


@contextlib.contextmanager
def routed(replicas, **changes):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        port, metrics_port = (str(free.getsockname()[1]) for free in (one, other))
    flags = documented_flags() | {"port": [port], "prometheus-port": [metrics_port], "worker-urls": replicas}
    assert flags["host"] == flags["prometheus-host"] == ["127.0.0.1"]
    command = [Path(sys.executable).with_name("sglang-router"), "launch"]
    command += [word for name, values in (flags | changes).items() for word in (f"--{name}", *values)]
    # The router would reach even a loopback replica through a proxy that the environment names.
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment["HF_ENDPOINT"] = replicas[0]  # should it ever want a tokenizer, it asks no hub

    def has_every_replica():
        assert process.poll() is None, "the router has ended"
        with contextlib.suppress(httpx.ConnectError):
            return router.http.get("/readiness").json().get("healthy_workers") == len(replicas)

    with subprocess.Popen(command, env=environment) as process:
        try:
            with connected(f"http://127.0.0.1:{port}") as router:
                wait_until(has_every_replica)
                yield router
        finally:
            process.kill()


def chats_through(url, *, stream=False):
    def reply(messages):
        request = {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": MAX_TOKENS}
        completions = url.client.chat.completions
        if stream:
            with completions.stream(**request, stream_options={"include_usage": True}) as chunks:
                completion = chunks.get_final_completion()
        else:
            completion = completions.create(**request)
        (choice,), usage = completion.choices, completion.usage
        return Reply(choice.message.content, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens)

    with ThreadPoolExecutor(CHATS) as clients:
        return hold_chats(lambda chats: clients.map(reply, chats))


def empty_caches(replicas):
    for replica in replicas:
        replica.http.post("/reset_prefix_cache").raise_for_status()


def replies_so_far(replica):
    replica.wait_until_idle()
    return int(replica.metrics().get("request_success_total{stop}", 0))


@contextlib.contextmanager
def two_replicas():
    with serving("recall") as first, serving("recall") as second:
        yield [first, second]


@pytest.mark.slow
def test_chats_behind_the_router_hit_as_on_one_engine():
    """The control is in the same test, since a second replica is slow to start."""
    with two_replicas() as replicas:
        alone = chats_through(replicas[0])
        assert alone.hit_rate > 0.4

        for stream in False, True:
            empty_caches(replicas)
            before = list(map(replies_so_far, replicas))
            with routed(replicas) as router:
                together = chats_through(router, stream=stream)
            served = [replies_so_far(replica) - old for replica, old in zip(replicas, before, strict=True)]
            print(f"Hit rate {together.hit_rate:.3f}, and {alone.hit_rate:.3f} alone. Replies: {served}.")
            assert together.answers == alone.answers
            assert together.hit_rate >= 0.9 * alone.hit_rate
            assert min(served) > 0 and sum(served) == CHATS * TURNS

        empty_caches(replicas)
        with routed(replicas, policy=["round_robin"]) as router:
            scattered = chats_through(router)
        print(f"Hit rate {scattered.hit_rate:.3f} with round robin.")
        assert scattered.answers == alone.answers
        assert scattered.hit_rate < 0.9 * alone.hit_rate


@pytest.mark.slow
def test_the_router_learns_the_models_name_and_carries_tool_loops():
    with serving("recall") as replica, routed([replica]) as router:
        assert [model.id for model in router.client.models.list()] == [MODEL]
        for stream in False, True:
            empty_caches([replica])
            assert_completes_a_tool_loop(router.client, MODEL, stream=stream)


@pytest.mark.slow
def test_the_router_drops_a_salt_as_the_recipe_warns():
    with serving("recall") as replica, routed([replica]) as router:
        _, second = (answer(router, CHAT, ASK | {"model": MODEL, "cache_salt": salt}) for salt in "ab")
        assert second["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


@pytest.mark.slow
def test_keys_keep_their_users_apart_behind_the_router():
    guarded = {"control-plane-api-keys": ["ops:ops:admin:secret"]}
    with serving("recall", api_key=["alice", "bob"]) as replica, routed([replica], **guarded) as router:
        for key in "alice", "bob":
            assert cached(router, key, CHAT, model=MODEL) == 0 < cached(router, key, CHAT, model=MODEL)
        assert router.http.post(CHAT, json=ASK | {"model": MODEL}).status_code == 401
        assert router.http.get("/workers").status_code == 401
