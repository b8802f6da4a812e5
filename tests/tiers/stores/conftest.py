import logging

import pytest

from tests.tiers.stores.helpers import SECRETS


@pytest.fixture(autouse=True)
def _no_secret_is_logged(caplog, capfd):
    caplog.set_level(logging.DEBUG)
    yield
    written = "".join([*map(logging.Formatter().format, caplog.get_records("call")), *capfd.readouterr()])
    assert not any(secret in written for secret in SECRETS)
