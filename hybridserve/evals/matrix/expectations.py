"""What a record of an evaluation file says that the reply must be."""

import dataclasses
import json
import math
import re
import unicodedata
from typing import Any, Self

from hybridserve import checks
from hybridserve.outputs import CompletionOutput

FIELDS = "expected", "match", "expected_tool_calls"
_IN_WORD = r"(?:(?=\w)[0-9A-Za-z\u00c0-\u052f])"
"""A digit, or a Latin, Greek or Cyrillic letter. Other scripts may put no space between words."""
_APOSTROPHES = "['\u2019]"

type Call = tuple[str, dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Expectation:
    patterns: list[re.Pattern[str]] | None
    """One of these must be found in the reply's content."""
    calls: list[Call] | None

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        expected, match, calls = map(fields.get, FIELDS)
        if expected is None and calls is None:
            raise ValueError('give "expected", "expected_tool_calls" or both.')
        if calls is not None and "messages" not in fields:
            raise ValueError('"expected_tool_calls" needs "messages".')
        checks.one_of('"match"', match := match or "contains", ("contains", "exact", "regex"))
        answers = expected if isinstance(expected, list) and expected else [expected]
        return cls(
            None if expected is None else [_pattern(_text(answer), match) for answer in answers],
            None if calls is None else _calls(calls),
        )

    def met_by(self, reply: CompletionOutput) -> bool:
        """Reasoning does not count: a model can think of the answer and then give another."""
        said = unicodedata.normalize("NFC", reply.text if reply.content is None else reply.content).strip()
        if self.patterns is not None and not any(pattern.search(said) for pattern in self.patterns):
            return False
        made = [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
        return self.calls is None or all(made.count(c) == self.calls.count(c) for c in made + self.calls)


def _text(answer: Any) -> str:
    if isinstance(answer, float) and answer.is_integer():  # a table with one empty cell exports 482 as 482.0
        answer = int(answer)
    number = type(answer) is int or (type(answer) is float and math.isfinite(answer))
    if not (number or (isinstance(answer, str) and answer.strip())):
        raise ValueError(f'"expected" must be text, a number or a list of them, not {json.dumps(answer)}.')
    return unicodedata.normalize("NFC", str(answer))


def _pattern(answer: str, match: str) -> re.Pattern[str]:
    if match == "regex":
        try:
            return re.compile(answer)
        except re.error as error:
            raise ValueError(f"{answer!r} is not a regular expression ({error}).") from None
    answer = answer.strip()
    if match == "exact":
        return re.compile(rf"\A{re.escape(answer)}\Z")
    # "48" is not in "482" or "4.48", nor "no" in "not".
    before = rf"(?<!{_IN_WORD})" * answer[0].isalnum() + r"(?<!\d[.,])" * answer[0].isdigit()
    after = rf"(?!{_IN_WORD})" * answer[-1].isalnum() + r"(?![.,]\d)" * answer[-1].isdigit()
    either_apostrophe = re.sub(_APOSTROPHES, _APOSTROPHES, re.escape(answer))
    return re.compile(before + either_apostrophe + after, re.IGNORECASE)


def _calls(calls: Any) -> list[Call]:
    if not isinstance(calls, list) or not all(
        isinstance(call, dict)
        and call.keys() == {"name", "arguments"}
        and isinstance(call["arguments"], dict)
        for call in calls
    ):
        raise ValueError('"expected_tool_calls" must be a list like [{"name": "f", "arguments": {"x": 1}}].')
    return [(call["name"], call["arguments"]) for call in calls]
