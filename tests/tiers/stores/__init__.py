import pytest

pytest.register_assert_rewrite("tests.tiers.stores.helpers")
