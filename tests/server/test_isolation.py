"""What one key can learn of another's prompts, and what a web page can make a local server do."""

import json

from starlette.datastructures import Headers

from hybridserve.server.middleware import Keys
from tests.engines import close_all, on_worker_of
from tests.server.talk import ASK, CHAT, COMPLETIONS, PROMPT, assert_error, cached
from tests.servers import serving

pytestmark = on_worker_of("recall")
SHORT = PROMPT | {"max_tokens": 1}
JSON = {"Content-Type": "application/json"}


def clear_devices(url, key):
    url.http.post("/reset_prefix_cache", headers={"Authorization": f"Bearer {key}"}).raise_for_status()


def test_keys_share_no_prefix_whatever_salt_they_choose():
    with serving("recall", api_key=["alice", "bob", "alice:"]) as url:
        for route in COMPLETIONS, CHAT:
            for key in "alice", "bob":
                assert cached(url, key, route) == 0 < cached(url, key, route)
        for key, salt in ("bob", "alice"), ("bob", "null"), ("alice", ":a"), ("alice:", "a"), ("bob", "a"):
            assert cached(url, key, cache_salt=salt) == 0 < cached(url, key, cache_salt=salt)
        empty = url.http.post(CHAT, json=ASK | {"cache_salt": ""}, headers={"Authorization": "Bearer bob"})
        assert_error(empty, 400, "cache_salt")


def test_keys_share_no_prefix_in_host_memory():
    with serving("recall", api_key=["alice", "bob"], hicache_size=0.1) as url:
        cached(url, "alice")
        clear_devices(url, "alice")
        assert cached(url, "bob") == 0
        clear_devices(url, "alice")
        assert cached(url, "alice") > 0


def test_a_stored_prefix_hits_for_a_lone_key_and_otherwise_only_for_the_key_that_stored_it(tmp_path):
    def first_hits(keys, *askers):
        with serving("recall", api_key=keys, hicache_size=0, hicache_storage=tmp_path) as url:
            hits = [cached(url, key) > 0 for key in askers]
        close_all()
        return hits

    assert first_hits(None, "anyone") == [False]
    assert first_hits(["alice", "alice"], "alice") == [True]
    assert first_hits(["alice", "bob"], "alice") == [False]
    assert first_hits(["carol", "bob", "alice"], "bob", "alice") == [False, True]


def test_the_salt_under_which_a_keys_prefixes_are_stored_never_changes():
    """The value is openssl's: an HMAC of the request's salt, in JSON, under the SHA-256 of the key."""
    keys = Keys(["alice", "bob"])
    salt = keys.salt(keys.require(Headers({"Authorization": "Bearer alice"})), "a")
    assert salt == "5ce8a0cd480e90a220c53ea4f2464b2f6559cdf10bd80a7d484c8f36e59df364"


def test_a_post_that_a_page_could_send_unasked_is_a_415():
    body, page = json.dumps(SHORT), {"Origin": "https://page.example"}
    with serving("recall") as url:
        post = url.http.post
        for kind in "text/plain", "application/x-www-form-urlencoded", "multipart/form-data; boundary=a":
            for route, fields in (CHAT, ASK), (COMPLETIONS, SHORT), ("/tokenize", PROMPT):
                refused = post(route, content=json.dumps(fields), headers={"Content-Type": kind})
                assert_error(refused, 415, "Content-Type: application/json", kind)
        assert_error(post(CHAT, content=body, headers={"Content-Type": "text/plain; application/json"}), 415)
        assert_error(post(COMPLETIONS, content=body, headers=page), 415)
        assert_error(post("/reset_prefix_cache", headers=page), 415)
        assert url.metrics()["prompt_tokens_total"] == 0

        for headers in {}, JSON, {"Content-Type": "Application/JSON; charset=utf-8"}, JSON | page:
            assert post(COMPLETIONS, content=body, headers=headers).status_code == 200
        assert post("/reset_prefix_cache", headers={"Content-Type": "text/plain"}).status_code == 200


def test_a_page_whose_name_resolves_to_an_open_local_server_is_a_403():
    def status(host, origin, **headers):
        headers |= {"Host": host} | ({"Origin": origin} if origin else {})
        return url.http.post(COMPLETIONS, json=SHORT, headers=headers).status_code

    with serving("recall") as url:
        for host in "page.example:8000", "localhost.page.example", "127.0.0.1.page.example:8000":
            for origin in f"http://{host}", f"https://{host}", "null":
                assert status(host, origin) == 403
        for host in "localhost:8000", "127.0.0.1:8000", "[::1]:8000", "app.localhost":
            assert status(host, f"http://{host}") == 200
        assert status("proxy.example", None) == status("proxy.example", "app://editor") == 200
    close_all()
    with serving("recall", api_key="alice") as url:
        assert status("ui.example", "https://ui.example", Authorization="Bearer alice") == 200


def test_a_key_in_anthropics_header_is_the_same_key():
    def post(**headers):
        return url.http.post(CHAT, json=ASK | {"max_tokens": 1}, headers=headers)

    def hits(**headers):
        return post(**headers).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    with serving("recall", api_key=["alice", "bob"]) as url:
        assert cached(url, "alice", CHAT) == 0 < hits(**{"x-api-key": "alice"})
        assert hits(**{"x-api-key": "bob", "Authorization": "Bearer stale"}) == 0
        assert_error(post(**{"x-api-key": "carol"}), 401, "x-api-key")
        assert_error(post(**{"x-api-key": ""}), 401)
