"""What a request asks of its reply's form, as rules to enforce."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from hybridserve.sampling_params import SamplingParams
from hybridserve.text.grammars.masks import Budget, Constraints
from hybridserve.text.parsers import ReplyFormat, ReplyShape, grammar_for
from hybridserve.text.tokenizer import keep_in_text
from hybridserve.utils.console import log

if TYPE_CHECKING:
    from hybridserve.text.grammars.vocabulary import Vocabulary


class ConstraintBuilder:
    def __init__(
        self, form: ReplyFormat, tokenizer: Any | None, vocab_size: int, end_tokens: frozenset[int]
    ) -> None:
        self.format = form
        if tokenizer is not None:
            keep_in_text(tokenizer, form.markers)
        self._tokenizer, self._vocab_size, self._end_tokens = tokenizer, vocab_size, end_tokens
        self._building = threading.Lock()
        self._built: Vocabulary | None = None
        self._warned_of_tools = False

    def shape(self, prompt: str, tools: Any, params: SamplingParams) -> ReplyShape:
        if params.thinking_token_budget is not None and self.format.reasoning is None:
            raise ValueError("thinking_token_budget needs a reasoning_parser, and none is in use.")
        if tools and self.format.tool_calls is None and not self._warned_of_tools:
            self._warned_of_tools = True
            log.warning("A chat has tools, but no tool_call_parser is in use, so calls stay in the content.")
        choice = params.tool_choice, params.parallel_tool_calls
        return ReplyShape.of(self.format, prompt, tools, *choice, constrained=params.constrained)

    def rules(self, shape: ReplyShape | None, params: SamplingParams) -> Constraints | None:
        """`shape` is None for a raw prompt."""
        budget = params.thinking_token_budget
        if shape is None and (budget is not None or params.tool_choice not in ("auto", "none")):
            raise ValueError("thinking_token_budget and forced tool calls are for chats, not raw prompts.")
        grammar = compile_grammar(shape, params, self._vocabulary)
        markers = shape.reasoning_markers if shape and budget is not None else None
        if grammar is None and markers is None:
            return None
        vocabulary, limit = self._vocabulary(), None
        if shape and markers and budget is not None:
            opener, closer = (marker.encode() for marker in markers)
            closing, syntax = tuple(vocabulary.encode(markers[1])), None if grammar else shape.call_syntax
            calls = (syntax.opening.encode(), syntax.closing.encode()) if syntax else None
            limit = Budget(vocabulary, budget, shape.starts_in_reasoning, opener, closer, closing, calls)
        return Constraints(vocabulary, grammar, limit)

    def _vocabulary(self) -> "Vocabulary":
        """Made at first use, since it takes seconds on a large vocabulary."""
        if self._tokenizer is None:
            raise ValueError("This checkpoint has no tokenizer, so its replies cannot be constrained.")
        from hybridserve.text.grammars.vocabulary import Vocabulary

        with self._building:
            if self._built is None:
                self._built = Vocabulary(
                    self._tokenizer.backend_tokenizer, self._vocab_size, self._end_tokens
                )
            return self._built


if TYPE_CHECKING:
    from llguidance import LLMatcher

    from hybridserve.text.grammars.vocabulary import Vocabulary

_MOST_CHARACTERS = 1 << 20
_STACK_BYTES = 1 << 30
"""llguidance recurses along a chain of rules or references. Only the pages that it touches are taken."""
_setting_stack = threading.Lock()


def compile_grammar(
    shape: ReplyShape | None, params: SamplingParams, vocabulary: Callable[[], "Vocabulary"]
) -> "LLMatcher | None":
    """Each request gets its own: a matcher's copies share a lexer, and so would share its failure."""
    formats = params.response_format, params.structured_outputs
    if formats == (None, None) and not (shape and shape.valid_calls):
        return None
    if len(repr((shape, formats))) > _MOST_CHARACTERS:
        raise ValueError(f"A reply's schemas and grammar may have {_MOST_CHARACTERS:,} characters in all.")

    def build() -> "LLMatcher | None":
        grammar = grammar_for(shape, *formats)
        return None if grammar is None else vocabulary().compile(grammar)

    return _on_a_deep_stack(build)


def _on_a_deep_stack[Result](work: Callable[[], Result]) -> Result:
    result: Future[Result] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:  # a Rust panic is no Exception
            result.set_exception(error)

    with _setting_stack:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, name="hybridserve-grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return result.result()
