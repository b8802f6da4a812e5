"""Images are fetched only from listed hosts, within limits. Every URL here is of a site of the test's own."""

import asyncio
import socket

import pytest

from hybridserve.server.errors import ApiError
from hybridserve.server.fetching import fetch
from hybridserve.server.options import ServerOptions
from tests.pictures import PNG, site


@pytest.fixture
def listed():
    with site() as server:
        yield server


@pytest.fixture
def unlisted():
    with site() as server:
        yield server
        assert server.asked == []


def fetched(urls, *domains, optional=(), **options):
    options = ServerOptions(allowed_media_domains=list(domains), **options)
    files = asyncio.run(fetch(urls, optional, options))
    return [files.get(url) for url in (*urls, *optional)]


def assert_refused(cause, urls, *domains, **options):
    with pytest.raises(ApiError, match=cause) as refusal:
        fetched(urls, *domains, **options)
    assert refusal.value.status == 400 and "secret" not in str(refusal.value)


def test_files_come_in_order_through_redirects_and_each_url_once(listed):
    pages = "/echo?a", "/to?/photo", "/echo?b", "/echo?a", f"/to?{listed.url}/echo?c"
    assert fetched([listed.url + page for page in pages], listed.domain) == [b"a", PNG, b"b", b"a", b"c"]
    assert listed.asked.count("/echo?a") == 1


def test_nothing_is_fetched_by_default_or_from_another_port_or_name(listed, unlisted):
    cause = "--allowed-media-domains does not list"
    assert_refused(f"at {unlisted.domain}, which {cause}", [unlisted.url])
    for domain in listed.domain, "127.0.0.1", f"localhost:{unlisted.server_port}", unlisted.domain[1:]:
        assert_refused(cause, [unlisted.url], domain)
    assert_refused(cause, [listed.url, f"http://{listed.domain}@{unlisted.domain}/"], listed.domain)
    assert listed.asked == []


def test_each_hop_of_a_redirect_is_checked(listed, unlisted):
    for target in unlisted.url, f"//{unlisted.domain}/?secret", f"/to?{unlisted.url}":
        assert_refused("redirects is at .* does not list", [f"{listed.url}/to?{target}"], listed.domain)
    assert_refused("more than 5 redirects", [f"{listed.url}/loop"], listed.domain)


def test_no_local_file_is_read(listed, tmp_path):
    (path := tmp_path / "photo.png").write_bytes(PNG)
    for url in str(path), path.as_uri(), f"file://{listed.domain}{path}", f"{listed.url}/to?{path.as_uri()}":
        assert_refused("reads no local file", [url], listed.domain)


def test_size_and_time_have_limits_for_a_whole_request(listed):
    two, domain = [f"{listed.url}/a", f"{listed.url}/b"], listed.domain
    assert fetched(two, domain, max_fetched_bytes=2 * len(PNG)) == [PNG, PNG]
    assert_refused("--max-fetched-bytes", two, domain, max_fetched_bytes=2 * len(PNG) - 1)
    assert_refused("--max-fetched-bytes", [f"{listed.url}/endless?50000"], domain, max_fetched_bytes=100_000)
    assert_refused("--fetch-timeout", [f"{listed.url}/endless?1"], domain, fetch_timeout=0.1)


def test_a_failed_fetch_is_the_requests_fault(listed):
    assert_refused("missing answered with the status 404", [f"{listed.url}/missing?secret"], listed.domain)
    assert_refused("could not be fetched", [f"http://a:secret@{listed.domain}/cut"], listed.domain)
    assert_refused("could not be fetched", [f"https://{listed.domain}/"], listed.domain)
    assert_refused("malformed", [f"{listed.url}x/"], listed.domain)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        domain = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert_refused("could not be fetched", [f"http://{domain}/"], domain)


def test_an_optional_file_that_fails_takes_no_other_with_it(listed):
    photo, echo = f"{listed.url}/photo", f"{listed.url}/echo?a"
    for page, limit in ("missing", {}), ("endless?1", {"fetch_timeout": 1}):
        optional = [f"{listed.url}/{page}", echo]
        assert fetched([photo], listed.domain, optional=optional, **limit) == [PNG, None, b"a"]
    assert fetched([photo], listed.domain, optional=[echo], max_fetched_bytes=len(PNG)) == [PNG, None]
