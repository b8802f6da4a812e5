"""A compiled grammar, which requests share, and the matcher that follows one reply through it.

The copies of an llguidance matcher share one lexer, which grows as they use it. They must take turns with it,
and once it has hit a limit they all fail. `Matcher` keeps that from changing any request's reply.
"""

import contextvars
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from hybridserve.text.grammars.vocabulary import Vocabulary

_STACK_BYTES = 1 << 30
"""The compiling thread's stack, as llguidance recurses along references. Untouched pages cost nothing."""
_SLOW_SECONDS = 0.001
"""After a slower mask, a token is slow to take too, and other threads must not wait for that."""
_setting_stack = threading.Lock()


class CompiledGrammar:
    """A grammar and its lexer. Make it inside `run_with_large_stack`."""

    def __init__(self, vocabulary: "Vocabulary", source: str) -> None:
        began = time.thread_time()
        self.vocabulary, self._source = vocabulary, source
        self.start = vocabulary.compile(source)
        """The matcher at the start of a reply, which is only ever copied."""
        self.lock = threading.Lock()
        """Held while the lexer is in use. llguidance has a lock too, but waits for it with the GIL."""
        self.seconds = time.thread_time() - began
        """The CPU time of compiling and of all masks. Its memory, which cannot be read, grows with this."""
        self.exhausted = False
        """Whether the lexer has hit a limit."""

    def recompiled(self) -> "CompiledGrammar":
        return run_with_large_stack(lambda: CompiledGrammar(self.vocabulary, self._source))


class Matcher:
    """One reply's place in a grammar, with the methods of llguidance's `LLMatcher`.

    Only `compute_bitmask` does work or waits. If the shared lexer is exhausted, perhaps by another request,
    it goes on with a new one that only this matcher and its copies use.
    """

    def __init__(self, shared: CompiledGrammar, own: Callable[[], CompiledGrammar] | None = None) -> None:
        self._shared = self.compiled = shared
        """The grammar whose lexer it uses. Matchers that have the same one take turns."""
        self._own = own or functools.cache(shared.recompiled)
        self._tokens: list[int] = []
        self._inner: LLMatcher | None = None
        self._consumed = 0
        """How many tokens `_inner` has taken."""
        self._kept = 0
        """How many of those have not been rolled back."""
        self._error, self._slow = "", False

    def deep_copy(self) -> "Matcher":
        copied = Matcher(self._shared, self._own)
        copied._tokens = list(self._tokens)
        return copied

    def consume_token(self, token: int) -> None:
        self._tokens.append(token)

    def rollback(self, count: int) -> None:
        del self._tokens[len(self._tokens) - count :]
        self._kept = min(self._kept, len(self._tokens))

    def is_error(self) -> bool:
        return bool(self._error)

    def get_error(self) -> str:
        return self._error

    def compute_bitmask(self) -> bytes:
        mask, error = self._catch_up()
        if error and self.compiled is self._shared and self._shared.exhausted:
            self.compiled, self._inner, self._consumed, self._kept = self._own(), None, 0, 0
            mask, error = self._catch_up()
        self._error = error
        return mask

    def _catch_up(self) -> tuple[bytes, str]:
        """Gives llguidance the tokens since the last mask. Returns the next mask, and any error."""
        grammar = self.compiled
        with grammar.lock:
            began = time.thread_time()
            inner = self._inner = self._inner or grammar.start.deep_copy()
            if self._consumed > self._kept:
                inner.rollback(self._consumed - self._kept)
            if self._slow:
                grammar.vocabulary.consume_without_gil(inner, self._tokens[self._kept :])
            else:
                for token in self._tokens[self._kept :]:
                    inner.consume_token(token)
            self._consumed = self._kept = len(self._tokens)
            mask = inner.compute_bitmask()
            if (error := inner.get_error()) and not grammar.exhausted:
                fresh = grammar.start.deep_copy()
                fresh.compute_bitmask()
                grammar.exhausted = fresh.is_error()
            seconds = time.thread_time() - began
            grammar.seconds += seconds
            self._slow = seconds > _SLOW_SECONDS
        return mask, error


def run_with_large_stack[Result](work: Callable[[], Result]) -> Result:
    result: Future[Result] = Future()
    context = contextvars.copy_context()  # so that the work can be cancelled

    def run() -> None:
        try:
            result.set_result(context.run(work))
        except BaseException as error:  # a Rust panic is no Exception
            result.set_exception(error)

    with _setting_stack:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, name="hybridserve-grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return result.result()
