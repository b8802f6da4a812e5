"""Times work apart from the compiling that it sets off, since a CPU compiles each program at first use."""

import time
from typing import Any, Self

import jax.monitoring


class Stopwatch:
    seconds: float
    compile_seconds: float

    def __enter__(self) -> Self:
        self._spans: list[tuple[float, float]] = []
        jax.monitoring.register_event_time_span_listener(self._note)
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        elapsed = time.perf_counter() - self._start
        jax.monitoring.unregister_event_time_span_listener(self._note)
        self.compile_seconds, counted_to = 0.0, 0.0
        for start, end in sorted(self._spans):  # they nest: tracing a program traces the functions in it
            self.compile_seconds += max(0, end - max(start, counted_to))
            counted_to = max(counted_to, end)
        self.seconds = max(0, elapsed - self.compile_seconds)

    def _note(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            self._spans.append((start_time, end_time))
