"""Times work apart from the compiling that it sets off, since a CPU compiles each program at first use."""

import threading
import time
from typing import Any, NamedTuple, Self

import jax.monitoring


class Times(NamedTuple):
    seconds: float
    compile_seconds: float


class Stopwatch:
    def __enter__(self) -> Self:
        self._spans: list[tuple[float, float]] = []  # disjoint, and in order
        self._compiling, self._lock = 0.0, threading.Lock()
        jax.monitoring.register_event_time_span_listener(self._note)
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_event_time_span_listener(self._note)

    def read(self) -> Times:
        with self._lock:
            return Times(max(0, time.perf_counter() - self._start - self._compiling), self._compiling)

    def _note(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if not event.startswith("/jax/core/compile/"):
            return
        with self._lock:
            # They nest: tracing a program traces the functions in it, which end first.
            while self._spans and self._spans[-1][1] > start_time:
                start, end = self._spans.pop()
                self._compiling -= end - start
                start_time, end_time = min(start, start_time), max(end, end_time)
            self._spans.append((start_time, end_time))
            self._compiling += end_time - start_time
