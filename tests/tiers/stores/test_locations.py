import dataclasses
import sys
from pathlib import Path

import pytest

from hybridserve.cli.serve.foreign_flags import storage_location
from hybridserve.options import NO_TIERS, EngineOptions
from hybridserve.tiers.stores import redacted
from tests.tiers.servers import HOST, PASSWORD
from tests.tiers.stores.helpers import assert_no_secret, opened, refusal


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("/a/folder@home", "/a/folder@home"),
        ("./a:folder@home:1", "./a:folder@home:1"),
        (f":a@b/{PASSWORD}@host:1/0", "host:1/0"),
        (f"host:1?password=a@{PASSWORD}", "..."),
        ("s3://bucket/prefix", "s3://bucket/prefix"),
        (f"redis://user:{PASSWORD}@host:1/2", "redis://host:1/2"),
        (f"redis://:a/b@c#{PASSWORD}@host", "redis://host"),
        (f"redis://:{PASSWORD}?a=b@host", "redis://..."),
        (f"rediss://[::1]:1?password=a@{PASSWORD}", "rediss://[::1]:1"),
        (f"unix:///run/a@b.sock?password={PASSWORD}", "unix:///run/a@b.sock"),
        (f"mooncake://host:1?metadata_server=redis://:{PASSWORD}@other", "mooncake://host:1"),
    ],
)
def test_redacted_hides_every_password(location, shown):
    assert redacted(location) == shown


@pytest.mark.parametrize(
    ("location", "words"),
    [
        ("", "is empty"),
        (Path(f"redis://:{PASSWORD}@{HOST}"), "two slashes"),
        (f"nonsense://:{PASSWORD}@{HOST}", "nonsense:// is not"),
        (f"redis://:{PASSWORD}/x@{HOST}", "percent-encoded"),
        (f"redis://:{PASSWORD}?x=y@{HOST}", "percent-encoded"),
    ],
)
def test_a_bad_location_is_refused(location, words):
    assert words in refusal(location)


@pytest.mark.parametrize(
    "location",
    ["host:6379", "[::1]:1", f":{PASSWORD}@{HOST}:1/0", f"me:{PASSWORD}@host", f"host:1?password={PASSWORD}"],
)
def test_an_address_with_no_scheme_does_not_become_a_folder(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "redis://" in refusal(location)
    for backend in "redis", "file":
        with pytest.raises(ValueError, match="redis://") as caught:
            storage_location(backend, location, None)
        assert_no_secret(caught.value)
    assert not list(tmp_path.iterdir())
    with opened("./host:6379"):
        assert (tmp_path / "host:6379").is_dir()


@pytest.mark.parametrize(
    ("scheme", "module", "extra"),
    [("redis", "redis", "redis"), ("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs"), ("mooncake",) * 3],
)
def test_a_missing_client_names_its_extra(monkeypatch, scheme, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"`pip install '.[{extra}]'`" in refusal(f"{scheme}://{HOST}")


def test_printed_options_show_no_password():
    assert PASSWORD not in repr(EngineOptions(hicache_storage=f"redis://:{PASSWORD}@{HOST}"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"hicache_storage": f"redis://:{PASSWORD}@{HOST}", "hicache_storage_size": 5}, "only a folder"),
        ({"hicache_storage": "s3://bucket/prefix", "hicache_storage_size": 5}, "only a folder"),
        ({"hicache_size": 1, "hicache_storage_size": 5}, "hicache_storage_size .* needs hicache_storage"),
        ({"hicache_size": 1, "hicache_timeout": 5}, "hicache_timeout .* needs hicache_storage"),
    ],
)
def test_a_setting_that_no_store_would_heed_is_refused(options, words):
    with pytest.raises(ValueError, match=words) as caught:
        EngineOptions(**options)
    assert_no_secret(caught.value)


@pytest.mark.parametrize("folder", ["prefixes", Path("/a/b"), "./host:/a", "file:///a", "LOCAL://a"])
def test_a_folder_takes_a_size_and_loses_it_with_the_tiers(folder):
    options = EngineOptions(hicache_storage=folder, hicache_storage_size=5, hicache_timeout=5)
    assert dataclasses.replace(options, **NO_TIERS) == EngineOptions()
