"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Hashable, Iterable

from hybridserve.text.grammars.closing import closed
from hybridserve.text.grammars.schema import Schema
from hybridserve.utils.cancellation import checkpoint

ANYTHING = "/(?s:.*)/"

_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
"""Whitespace is limited, since a model that does not know how to go on would write it for ever."""
_MAX_REGEX_LENGTH = 8192
_MAX_CHARACTERS = 8 << 20
"""Limits a grammar's size. Each parameter copies what it refers to, so a small schema can grow huge."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    import llguidance

    if len(pattern) > _MAX_REGEX_LENGTH:
        raise ValueError(f"A regex may have at most {_MAX_REGEX_LENGTH:,} characters.")
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it without a word
        raise ValueError("The regex ends with a lone backslash.")
    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def text_without(tag: str) -> str:
    """Returns a regex for any text in which `tag` is never followed by another tag or by the end.

    It avoids llguidance's `~`, which exhausts the lexer mid-reply when intersected with a long maxLength.
    """
    near_misses = [f"{tag[1:at]}([^<{tag[at]}][^<]*)?" for at in range(1, len(tag))]
    return regex(rf"[^<]*(<({'|'.join(near_misses)}|{tag[1:]}[ \t\r\n]*[^< \t\r\n][^<]*))*")


class LarkWriter:
    """Collects the rules of one grammar. Each method that adds a rule returns the rule's name."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._named: dict[Hashable, str] = {}
        self._defined: list[str] = []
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
        """Adds a rule that ends at its shortest match."""
        return self._add("lazy", body, "[lazy]")

    def json(self, schema: Schema) -> str:
        """Adds a JSON schema, with its objects closed. `check` it first: closing can hide a bad oneOf."""
        return self.exact_json(closed(schema))

    def exact_json(self, schema: Schema) -> str:
        styled = {**schema, "x-guidance": _JSON_STYLE}
        return self._add("json", "%json " + json.dumps(styled, allow_nan=False))

    def new_name(self) -> str:
        """Returns a name for `define`, by which rules can refer to each other."""
        return self._named.setdefault(object(), f"named{len(self._named)}")

    def define(self, name: str, options: Iterable[str]) -> None:
        body = " | ".join(options)
        self._count(body)
        self._defined.append(f"{name}: {body}")

    def recursive(self, key: Hashable, options: Callable[[], Iterable[str]]) -> str:
        """Adds one rule for each key. Its options may ask for the same rule."""
        if key not in self._named:
            name = self._named[key] = f"named{len(self._named)}"
            self.define(name, options())
        return self._named[key]

    def nested(self, lark: str) -> str:
        name = f"nested{len(self._nested)}"
        self._nested.append({"name": name, "lark_grammar": lark})
        return self._add("rule", f"@{name}")

    def allow_any_tokens(self) -> None:
        """Allows any tokenisation of forced text. By default llguidance allows only the tokenizer's."""
        self._forcing = False

    def grammar(self, start: str) -> str:
        """Returns the whole grammar. Raises ValueError if llguidance cannot compile it."""
        import llguidance

        lines = [
            f"%llguidance {json.dumps({'no_forcing': not self._forcing})}",
            f"start: {start}",
            *(f"{name}{options}: {body}" for (options, body), name in self._names.items()),
            *self._defined,
        ]
        grammar = json.dumps({"grammars": [{"lark_grammar": "\n".join(lines)}, *self._nested]})
        checkpoint()
        failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar)
        if failed:
            raise ValueError(messages[0])
        return grammar

    @classmethod
    def check(cls, schema: Schema) -> None:
        """Raises ValueError if llguidance cannot compile the schema as it was given."""
        lark = cls()
        lark.grammar(lark.exact_json(schema))

    def _add(self, kind: str, body: str, options: str = "") -> str:
        self._count(body)
        return self._names.setdefault((options, body), f"{kind}{len(self._names)}")

    def _count(self, body: str) -> None:
        self._characters += len(body)
        if self._characters > _MAX_CHARACTERS:
            raise ValueError("The grammar would be too large.")
