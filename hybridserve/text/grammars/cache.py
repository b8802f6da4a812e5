"""Keeps compiled grammars, so that each is compiled once for all the requests that have it."""

import threading
import weakref
from collections.abc import Callable

from hybridserve.text.grammars.matchers import CompiledGrammar

MAX_GRAMMARS = 64
MAX_SECONDS = 2.0
"""Limits the kept grammars' memory, by the CPU time that went into them. A second makes about 100 MB."""


class GrammarCache:
    """Finds the grammars that requests still hold, and keeps the most recently used of the others."""

    def __init__(self) -> None:
        self._alive: weakref.WeakValueDictionary[bytes, CompiledGrammar] = weakref.WeakValueDictionary()
        self._kept: list[CompiledGrammar] = []  # the latest first
        self._compiling: weakref.WeakValueDictionary[bytes, threading.Lock] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def get(self, key: bytes, compile_it: Callable[[], CompiledGrammar | None]) -> CompiledGrammar | None:
        """Returns the key's grammar. While one thread compiles it, those with the same key wait."""
        with self._lock:
            compiling = self._compiling.setdefault(key, threading.Lock())
        with compiling:
            grammar = self._alive.get(key)
            if grammar is None or grammar.exhausted:
                grammar = compile_it()
            if grammar is not None:
                self._keep(key, grammar)
        return grammar

    def _keep(self, key: bytes, latest: CompiledGrammar) -> None:
        with self._lock:
            self._alive[key] = latest
            kept, seconds = [], 0.0
            for grammar in dict.fromkeys([latest, *self._kept]):
                if not grammar.exhausted and seconds + grammar.seconds <= MAX_SECONDS:
                    kept.append(grammar)
                    seconds += grammar.seconds
            self._kept = kept[:MAX_GRAMMARS]
