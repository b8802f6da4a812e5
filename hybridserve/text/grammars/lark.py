"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable

from hybridserve.text.grammars.closing import closed
from hybridserve.text.grammars.schema import Schema

ANYTHING = "/(?s:.*)/"

_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
"""Given free whitespace, a model that does not know how to go on writes it for ever."""
_LONGEST_REGEX = 8192
_MOST_CHARACTERS = 8 << 20
"""Each parameter of a call has its own copy of what it refers to, so a small schema can ask for much."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    import llguidance

    if len(pattern) > _LONGEST_REGEX:
        raise ValueError(f"A regex may have at most {_LONGEST_REGEX:,} characters.")
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it without a word
        raise ValueError("The regex ends with a lone backslash.")
    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def text_without(tag: str) -> str:
    """Spelt out, since llguidance's `~`, intersected with a long maxLength, exhausts its lexer mid-reply."""
    near_misses = (f"{tag[1:at]}([^<{tag[at]}][^<]*)?" for at in range(1, len(tag)))
    return regex(f"[^<]*(<({'|'.join(near_misses)}))*")


class Rules:
    """A grammar being written. Each method that adds a rule returns its name."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._nested: list[dict[str, str]] = []
        self._characters = 0
        self._forcing = True

    def either(self, options: Iterable[str]) -> str:
        body = " | ".join(options)
        if not body:
            raise ValueError("A schema allows no value that can be written.")
        return self._add("rule", body)

    def terminal(self, body: str) -> str:
        return self._add("TERMINAL", body)

    def lazy(self, body: str) -> str:
        """Text that ends as soon as it matches, whatever else could have matched more."""
        return self._add("lazy", body, "[lazy]")

    def json(self, schema: Schema) -> str:
        """Its objects are closed. `check` it first: closing can hide that a oneOf's options overlap."""
        return self._json(closed(schema))

    def nested(self, lark: str) -> str:
        name = f"nested{len(self._nested)}"
        self._nested.append({"name": name, "lark_grammar": lark})
        return self._add("rule", f"@{name}")

    def allow_any_tokens(self) -> None:
        """Otherwise, where only one text can follow, llguidance allows only the tokenizer's split of it."""
        self._forcing = False

    def grammar(self, start: str) -> str:
        """Raises ValueError if llguidance cannot compile it."""
        import llguidance

        lines = [
            f"%llguidance {json.dumps({'no_forcing': not self._forcing})}",
            f"start: {start}",
            *(f"{name}{options}: {body}" for (options, body), name in self._names.items()),
        ]
        grammar = json.dumps({"grammars": [{"lark_grammar": "\n".join(lines)}, *self._nested]})
        failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar)
        if failed:
            raise ValueError(messages[0])
        return grammar

    @classmethod
    def check(cls, schema: Schema) -> None:
        rules = cls()
        rules.grammar(rules._json(schema))

    def _json(self, schema: Schema) -> str:
        return self._add(
            "json", "%json " + json.dumps({**schema, "x-guidance": _JSON_STYLE}, allow_nan=False)
        )

    def _add(self, kind: str, body: str, options: str = "") -> str:
        self._characters += len(body)
        if self._characters > _MOST_CHARACTERS:
            raise ValueError("The grammar would be too large.")
        return self._names.setdefault((options, body), f"{kind}{len(self._names)}")
