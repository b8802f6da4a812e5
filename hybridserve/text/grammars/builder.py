"""Builds the grammar for a request's response_format, structured_outputs and tool_choice."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import re
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from hybridserve.sampling_params import SamplingParams
from hybridserve.text.grammars.cache import GrammarCache
from hybridserve.text.grammars.lark import ANYTHING, LarkWriter, literal, regex
from hybridserve.text.grammars.masks import Constraints, ThinkingBudget
from hybridserve.text.grammars.matchers import CompiledGrammar, Matcher, run_with_large_stack
from hybridserve.text.grammars.schema import Schema, loosened
from hybridserve.text.parsers.loose_json import strict_json
from hybridserve.text.parsers.shape import ReplyShape, is_strict
from hybridserve.text.parsers.tool_calls import CallSyntax
from hybridserve.utils import checks
from hybridserve.utils.console import log

if TYPE_CHECKING:
    from hybridserve.text.grammars.vocabulary import Vocabulary

_MAX_CHARACTERS = 1 << 20
_ANY_OBJECT = {"type": "object"}
_MAX_CAUSE_LENGTH = 300
_SCHEMA_ERRORS = ValueError, TypeError, AttributeError, RecursionError


class ConstraintBuilder:
    """Builds each request's grammar and thinking budget for one tokenizer."""

    def __init__(self, tokenizer: Any | None, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_tokens = tokenizer, vocab_size, end_tokens
        self._building = threading.Lock()
        self._built: Vocabulary | None = None
        self._grammars = GrammarCache()

    def build(self, shape: ReplyShape | None, params: SamplingParams) -> Constraints | None:
        """Returns None if there is nothing to enforce. `shape` is None for a raw prompt."""
        grammar, budget = self._compile(shape, params), self._budget(shape, params.thinking_token_budget)
        if grammar is None and budget is None:
            return None
        return Constraints(self._vocabulary(), _matcher_after(grammar, shape) if grammar else None, budget)

    def _compile(self, shape: ReplyShape | None, params: SamplingParams) -> CompiledGrammar | None:
        """Returns a request's grammar, if it has one. It is compiled unless the cache has it."""
        formats = params.response_format, params.structured_outputs
        if formats == (None, None) and not (shape and shape.valid_calls):
            return None

        def build() -> CompiledGrammar | None:
            source = grammar_for(shape, *formats)
            return None if source is None else CompiledGrammar(self._vocabulary(), source)

        return self._grammars.get(_key(shape, formats), lambda: run_with_large_stack(build))

    def _budget(self, shape: ReplyShape | None, tokens: int | None) -> ThinkingBudget | None:
        if tokens is None or shape is None or shape.reasoning_markers is None:
            return None
        vocabulary, syntax = self._vocabulary(), None if shape.has_grammar else shape.call_syntax
        opener, closer = (marker.encode() for marker in shape.reasoning_markers)
        closing = tuple(vocabulary.encode(shape.reasoning_markers[1]))
        calls = (syntax.opening.encode(), syntax.closing.encode()) if syntax else None
        return ThinkingBudget(vocabulary, tokens, shape.starts_in_reasoning, opener, closer, closing, calls)

    def _vocabulary(self) -> "Vocabulary":
        """Builds llguidance's tokenizer at first use, since that takes seconds on a large vocabulary."""
        if self._tokenizer is None:
            raise ValueError("This checkpoint has no tokenizer, so its replies cannot be constrained.")
        from hybridserve.text.grammars.vocabulary import Vocabulary

        with self._building:
            if self._built is None:
                backend = self._tokenizer.backend_tokenizer
                self._built = Vocabulary(backend, self._vocab_size, self._end_tokens)
            return self._built


def _matcher_after(grammar: CompiledGrammar, shape: ReplyShape | None) -> Matcher:
    """Returns a matcher that has read the prompt's part of the reply, or starts after it if that is prose."""
    if shape is None or not (prefill := shape.prefill):
        return Matcher(grammar)
    syntax = shape.call_syntax
    last_call = prefill[prefill.rindex(syntax.opening) :] if syntax and syntax.opening in prefill else ""
    for text in filter(None, (prefill, last_call)):
        matcher = Matcher(grammar)
        for token in grammar.vocabulary.encode(text):
            matcher.consume_token(token)
        matcher.compute_bitmask()
        if not matcher.is_error():
            return matcher
    if syntax and last_call and syntax.closing not in last_call:
        raise ValueError("The message to continue ends in a call that does not fit its tool's schema.")
    if shape.constrained and not shape.must_call and (prefill[0] in "{[" or prefill.rstrip()[-1] in "{["):
        raise ValueError("The message to continue does not fit the reply's format. JSON must be on one line.")
    return Matcher(grammar)


def may_constrain(params: SamplingParams, tools: Any) -> bool:
    """Whether a request that has not been checked yet may need a grammar or a thinking budget."""
    forces_call = params.tool_choice not in ("none", "auto")
    if params.constrained or forces_call or params.thinking_token_budget is not None:
        return True
    return any(map(is_strict, tools or ()))


def _key(shape: ReplyShape | None, formats: Any) -> bytes:
    """Returns a digest of all that a grammar is made from. The order of keys is part of that."""

    def as_dict(value: Any) -> dict[Any, Any]:
        if not isinstance(value, Mapping):
            raise TypeError(f"a {type(value).__name__} is not JSON")
        return dict(value)

    with _errors_about("The reply's schema or grammar"):
        text = json.dumps([formats, shape and shape.functions], ensure_ascii=False, default=as_dict)
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"A reply's schemas and grammar may have {_MAX_CHARACTERS:,} characters in all.")
    rest = repr(shape and dataclasses.replace(shape, functions={}, prefill="", budgeted=False))
    return hashlib.sha256((text + rest).encode(errors="surrogatepass")).digest()


def grammar_for(shape: ReplyShape | None, response_format: Any, structured_outputs: Any) -> str | None:
    """Returns the source of llguidance's grammar, or None if the reply is free. A raw prompt has no shape."""
    kind, value = _requested_format(response_format, structured_outputs)
    must_call = shape is not None and shape.must_call
    if kind is None and not (shape and shape.valid_calls):
        return None
    lark, bodies = LarkWriter(), []
    free_text = kind is None and not must_call
    if shape is not None and shape.call_syntax is not None:
        space = f"{literal(shape.before_call)}? " if shape.before_call and not free_text else ""
        bodies.append(space + _calls(lark, shape, shape.call_syntax, after_text=free_text))
    with _errors_about("The tools" if must_call or free_text else "The format of the reply"):
        if not must_call:
            bodies.append(_content(lark, kind, value))
        return lark.grammar(f"{_reasoning(lark, shape)} {lark.either(bodies)}")


def _reasoning(lark: LarkWriter, shape: ReplyShape | None) -> str:
    if shape is None or shape.reasoning_markers is None:
        return ""
    opening, closing = map(literal, shape.reasoning_markers)
    rest = f"{lark.lazy(f'{ANYTHING} {closing}')} {literal(shape.after_reasoning)}"
    return rest if shape.starts_in_reasoning else f"({lark.lazy(opening)} {rest})?"


def _calls(lark: LarkWriter, shape: ReplyShape, syntax: CallSyntax, *, after_text: bool) -> str:
    functions = []
    for name, parameters in shape.functions.items():
        with _errors_about(f"The parameters of tool {name!r}"):
            enforced = _enforceable(syntax, name, parameters, strict=name in shape.strict)
            functions.append(syntax.grammar(lark, name, enforced))
    opening, bare, function = (
        literal(syntax.opening),
        literal(syntax.bare_opening or ""),
        lark.either(functions),
    )
    start = f"{literal(syntax.padding[0])} {bare}"
    end = "" if syntax.closes_itself else literal(syntax.padding[1] + syntax.closing)
    starts = [f"{lark.lazy(f'{ANYTHING} {opening}' if after_text else opening)} {start}"]
    if after_text and syntax.bare_opening:
        starts.append(lark.lazy(f"({ANYTHING} {literal('\n')})? {bare}"))
    first = f"{lark.either(starts)} {function}"
    another = f"{bare} {function}" if syntax.grouped else f"{lark.lazy(opening)} {start} {function} {end}"
    more = f"({literal(syntax.separator)} {another})*" if shape.parallel_calls else ""
    calls = f"{first} {more} {end}" if syntax.grouped else f"{first} {end} {more}"
    # Some models end every call with a newline, which must not commit them to another.
    return f"{calls} {literal('\n')}?"


def _enforceable(syntax: CallSyntax, name: str, parameters: Schema, *, strict: bool) -> Schema:
    """Returns a function's schema, or as much of it as a grammar can enforce, unless it is strict."""

    def fault(schema: Schema) -> Exception | None:
        try:
            LarkWriter.check(schema)
            (lark := LarkWriter()).grammar(syntax.grammar(lark, name, schema))
        except _SCHEMA_ERRORS as error:
            return error
        return None

    if strict:
        LarkWriter.check(parameters)
    elif error := fault(parameters):
        _warn_of_loose_tool(name[:80], _cause(error))
        return next((schema for schema in loosened(parameters) if not fault(schema)), parameters)
    return parameters


@functools.lru_cache(maxsize=1024)
def _warn_of_loose_tool(name: str, cause: str) -> None:
    log.warning(
        f"Calls of the tool {name!r}, which is not strict, are held to only part of its schema ({cause})."
    )


def _content(lark: LarkWriter, kind: str | None, value: Any) -> str:
    match kind:
        case None:  # the lexer leaves this for a call as soon as the marker, which is lazy, matches
            return ANYTHING
        case "json":
            LarkWriter.check(value)
            return lark.json(value)
        case "regex":
            return regex(value)
        case "choice":
            return lark.terminal(" | ".join(map(literal, value)))
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        text = any_to_lark(value)
    except Exception as error:  # it raises plain Exceptions
        raise ValueError(f"it has no Lark rule named start, and as GBNF: {error}") from error
    return lark.nested(text)


def _requested_format(response_format: Any, structured_outputs: Any) -> tuple[str | None, Any]:
    """Returns the content's kind (json, regex, choice, grammar or None), and its schema or other value."""
    schema = None if response_format is None else _schema_of(response_format)
    if structured_outputs is None:
        return (None, None) if schema is None else ("json", schema)
    if schema is not None:
        raise ValueError("Give response_format or structured_outputs, not both.")
    return _structured(structured_outputs)


def _schema_of(response_format: Mapping[str, Any]) -> Mapping[str, Any] | None:
    kind = response_format.get("type")
    checks.one_of("The type of response_format", kind, ("text", "json_object", "json_schema"))
    if kind != "json_schema" and (stray := [k for k in ("schema", "json_schema") if response_format.get(k)]):
        raise ValueError(f"A response_format of type {kind} takes no {stray[0]}; use the type json_schema.")
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return _ANY_OBJECT
        case {"json_schema": {"schema": Mapping() as schema}}:
            return schema
    raise ValueError('A response_format of type json_schema needs "json_schema": {"schema": {...}}.')


def _structured(fields: Mapping[str, Any]) -> tuple[str, Any]:
    needs = {
        "json": "a JSON schema, as a dict or as text",
        "json_object": "True",
        "regex": "a string",
        "choice": "a non-empty list of strings",
        "grammar": "a string, in Lark or GBNF",
    }
    given = {key: value for key, value in fields.items() if value is not None and value is not False}
    checks.known_names("kind of structured_outputs", given, needs)
    if len(given) != 1:
        raise ValueError(f"structured_outputs must have exactly one of {', '.join(needs)}.")
    ((kind, value),) = given.items()
    if kind == "json" and isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = strict_json(value)
    match kind, value:
        case "json_object", True:
            return "json", _ANY_OBJECT
        case ("json", Mapping()) | ("regex" | "grammar", str()):
            return kind, value
        case "choice", [_, *_] if all(isinstance(choice, str) for choice in value):
            return kind, value
    raise ValueError(f"The {kind} of structured_outputs must be {needs[kind]}.")


@contextlib.contextmanager
def _errors_about(subject: str) -> Iterator[None]:
    """Rewrites an error from building a grammar as one line about `subject`."""
    try:
        yield
    except _SCHEMA_ERRORS as error:
        raise ValueError(f"{subject} cannot be enforced ({_cause(error)}).") from error


def _cause(error: Exception) -> str:
    # llguidance adds a position in, and an excerpt of, a grammar that the user never saw.
    cause = re.sub(r"^at \d+\(\d+\): |\n *\d+ \|(?s:.*)", "", str(error))
    cause = re.sub(r"Enable 'coerce_one_of'.*", "Use anyOf", cause)  # an option that users cannot reach
    return " ".join(cause.split())[:_MAX_CAUSE_LENGTH].rstrip(".")
