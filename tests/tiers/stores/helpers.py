import contextlib
import hashlib
import subprocess
import sys
import time
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from hybridserve.tiers.stores import StoreError, open_store
from tests.tiers import servers
from tests.tiers.servers import PASSWORD

SECRETS = PASSWORD, servers.S3_KEY, servers.S3_SECRET, servers.S3_TOKEN


def key(number):
    return hashlib.sha256(str(number).encode()).hexdigest()


def new_keys(count):
    return [key(uuid.uuid4()) for _ in range(count)]


def opened(location, size=10**9, timeout=60):
    return contextlib.closing(open_store(str(location), size=size, timeout=timeout))


def refusal(location, size=10**9, timeout=60):
    with pytest.raises(ValueError) as caught:
        open_store(str(location), size=size, timeout=timeout)
    assert "\n" not in str(caught.value) and str(caught.value).endswith(".")
    assert_no_secret(caught.value)
    return str(caught.value)


def assert_no_secret(error):
    assert error.__cause__ is None and error.__context__ is None
    assert not any(secret in "".join(traceback.format_exception_only(error)) for secret in SECRETS)


def assert_every_call_fails(store):
    calls = (store.has, [key(0)]), (store.get, [key(0)]), (store.put, key(0), b"x"), (store.delete, key(0))
    with ThreadPoolExecutor(4) as threads:
        for error in [future.exception() for future in [threads.submit(*call) for call in calls]]:
            assert isinstance(error, StoreError)
            assert_no_secret(error)


def assert_works_again(store):
    deadline, (name,) = time.monotonic() + 120, new_keys(1)
    while time.monotonic() < deadline:
        with contextlib.suppress(StoreError):
            store.put(name, b"back")
            if store.get([name]) == [b"back"]:
                return
        time.sleep(0.05)
    raise AssertionError("it never worked again")


def python(script, *arguments):
    start = "import os, sys; from hybridserve.tiers.stores import open_store\n"
    return subprocess.Popen([sys.executable, "-c", start + script, *map(str, arguments)])
