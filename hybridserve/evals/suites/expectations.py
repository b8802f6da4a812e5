"""Reads a record's expected answer and tool calls, and checks a reply against them."""

import dataclasses
import json
import math
import re
import unicodedata
from typing import Any, Self

from hybridserve.evals.suites import grading
from hybridserve.outputs import CompletionOutput
from hybridserve.utils import checks

FIELDS = "expected", "match", "expected_tool_calls"
_MATCHES = "answer", "contains", "exact", "regex"

type ExpectedCall = tuple[str, dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Expectation:
    answers: list[str] | None
    """The reply's content must match one of these."""
    match: str
    question: str
    calls: list[ExpectedCall] | None

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        expected, match, calls = map(fields.get, FIELDS)
        if expected is None and calls is None:
            raise ValueError('give "expected", "expected_tool_calls" or both.')
        if calls is not None and "messages" not in fields:
            raise ValueError('"expected_tool_calls" needs "messages".')
        checks.one_of('"match"', match := match or _MATCHES[0], _MATCHES)
        answers = expected if isinstance(expected, list) and expected else [expected]
        return cls(
            None if expected is None else [_text(answer, match) for answer in answers],
            match,
            _question(fields),
            None if calls is None else _calls(calls),
        )

    def met_by(self, reply: CompletionOutput) -> bool:
        """Checks the reply's content and calls. It ignores reasoning, which may hold a discarded answer."""
        said = unicodedata.normalize("NFC", reply.text if reply.content is None else reply.content).strip()
        if self.answers is not None and not any(self._matches(said, answer) for answer in self.answers):
            return False
        made: list[Any] = [(call.name, call.parsed_arguments) for call in reply.tool_calls]
        return self.calls is None or all(made.count(c) == self.calls.count(c) for c in made + self.calls)

    def _matches(self, said: str, answer: str) -> bool:
        match self.match:
            case "regex":
                return bool(re.search(answer, said))
            case "exact":
                return said == answer.strip()
            case "contains":
                return grading.mentions(said, answer)
        return grading.answers(said, answer, self.question)


def _text(answer: Any, match: str) -> str:
    if isinstance(answer, float) and answer.is_integer():  # a table with one empty cell exports 482 as 482.0
        answer = int(answer)
    number = isinstance(answer, int) or (type(answer) is float and math.isfinite(answer))
    if not (number or (isinstance(answer, str) and answer.strip())):
        raise ValueError(f'"expected" must be text, a number or a list of them, not {json.dumps(answer)}.')
    text = unicodedata.normalize("NFC", answer if isinstance(answer, str) else json.dumps(answer))
    if match == "regex":
        try:
            re.compile(text)
        except re.error as error:
            raise ValueError(f"{text!r} is not a regular expression ({error}).") from None
    return text


def _question(fields: dict[str, Any]) -> str:
    """Returns the prompt or the last message, or an empty string if the record is malformed."""
    match fields:
        case {"messages": [*_, {"content": str(text)}]} | {"prompt": str(text)}:
            return text
    return ""


def _calls(calls: Any) -> list[ExpectedCall]:
    if not isinstance(calls, list) or not all(
        isinstance(call, dict)
        and call.keys() == {"name", "arguments"}
        and isinstance(call["arguments"], dict)
        for call in calls
    ):
        raise ValueError('"expected_tool_calls" must be a list like [{"name": "f", "arguments": {"x": 1}}].')
    return [(call["name"], call["arguments"]) for call in calls]
