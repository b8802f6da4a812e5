"""Whole numbers that are written as floats."""

import json
from typing import Annotated, Any

import pydantic
import pytest

from hybridserve.server.errors import ApiError
from hybridserve.server.protocol import Body


class Part(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True)

    index: Annotated[int, pydantic.Field(ge=0)] | None = None
    arguments: Any = None


class Example(Body):
    count: int = 0
    parts: str | list[Part] = ""
    tools: list[Any] | None = None


def test_they_become_integers_at_any_depth_but_not_in_the_users_own_data():
    given = {"count": 2e1, "parts": [{"index": 1.0, "arguments": {"index": 1.0}}], "tools": [{"count": 1.0}]}
    assert json.dumps(Example.parse(given).model_dump(exclude_unset=True)) == (
        '{"count": 20, "parts": [{"index": 1, "arguments": {"index": 1.0}}], "tools": [{"count": 1.0}]}'
    )


@pytest.mark.parametrize("value", [1.5, 1e300, True, "1"])
def test_what_is_no_whole_number_is_still_refused(value):
    with pytest.raises(ApiError, match="count should be a valid integer"):
        Example.parse({"count": value})
