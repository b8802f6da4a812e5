"""Compiles grammars where a deep one cannot overflow the stack."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from hybridserve.sampling_params import SamplingParams
from hybridserve.text.parsers import ReplyShape, grammar_for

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
