"""Runs the engine on a thread of its own, so that no caller can interrupt it in the middle of a step."""

import atexit
import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from hybridserve.engine.core import Engine
from hybridserve.engine.request import Request
from hybridserve.outputs import RequestOutput

type Listener = Callable[[RequestOutput | Exception], None]
"""Is called on the engine's thread with each output, or with the error that stopped the engine."""


class EngineThread:
    """Commands and steps share one queue, so a command runs between two steps."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="hybridserve")
        self._listeners: dict[str, Listener] = {}
        self._deferred: list[Callable[[], None]] = []
        self._stepping = False
        self._failure: Exception | None = None
        self._closed = False
        self._cut_short_by_exit: list[str] | None = None
        if engine.tiers:
            atexit.register(self._save_at_exit)

    @property
    def failure(self) -> Exception | None:
        """Why the engine has stopped for good, or None while it lives."""
        return self._failure

    def defer(self, callback: Callable[[], None]) -> None:
        """For a listener: runs once every other listener has had its share of the same step."""
        self._deferred.append(callback)

    def call[Result](self, command: Callable[[], Result]) -> Future[Result]:
        if self._closed:
            raise RuntimeError("This engine has been closed.")
        return self._executor.submit(command)

    def submit(self, requests: list[Request], listener: Listener) -> Future[None]:
        """The requests arrive together, so a batch is scheduled the same way on every run."""
        return self.call(lambda: self._add(requests, listener))

    def abort(self, request_ids: Iterable[str], listener: Listener | None = None) -> Future[None]:
        """With a listener, only requests that are still its own: a finished one's id may have been reused."""
        if self._closed:
            nothing: Future[None] = Future()
            nothing.set_result(None)
            return nothing
        return self.call(lambda: self._abort(request_ids, listener))

    def close(self) -> None:
        if not self._closed:
            closing = self.call(self._close)
            self._closed = True
            self._executor.shutdown()
            closing.result()

    def _add(self, requests: list[Request], listener: Listener) -> None:
        if self._failure:
            raise RuntimeError(f"The engine has stopped: {self._failure}") from self._failure
        if taken := [request.id for request in requests if request.id in self._listeners]:
            raise ValueError(f"The request id {taken[0]!r} is already in use.")
        if any(request.images for request in requests):
            self.engine.executor.load_tower()  # outside a step, where a failure would be everyone's
        for request in requests:
            self.engine.add(request)
            self._listeners[request.id] = listener
        if not self._stepping:
            self._step_soon()

    def _abort(self, request_ids: Iterable[str], listener: Listener | None) -> None:
        with self._delivering():
            for request_id in request_ids:
                own = self._listeners.get(request_id)
                if own and listener in (None, own) and (output := self.engine.abort(request_id)):
                    self._deliver(output)

    def _close(self) -> None:
        self._abort(list(self._listeners), None)
        while not self._failure and self.engine.has_work:
            self.engine.step()
        self._failure = self._failure or RuntimeError("it was closed")
        atexit.unregister(self._save_at_exit)
        self.engine.close()

    def _save_at_exit(self) -> None:
        """For a script that never calls `close`. By now the engine's own thread has ended."""
        if self._failure and self._cut_short_by_exit is None:
            return
        for request_id in self._cut_short_by_exit or ():
            self.engine.abort(request_id)
        while self.engine.has_work:  # a reply is delivered a step before its last snapshot is taken
            self.engine.step()
        self.engine.finish_saving()

    def _step_soon(self) -> None:
        self._stepping = self.engine.has_work and not self._failure
        if self._stepping:
            try:
                self._executor.submit(self._step)
            except RuntimeError as error:
                if not self._closed:  # Python is exiting, and would wait for ever on a caller's thread
                    self._cut_short_by_exit = list(self._listeners)
                    self._fail(error)

    def _step(self) -> None:
        with self._delivering():
            for output in [] if self._failure else self.engine.step():
                self._deliver(output)
        self._step_soon()

    @contextlib.contextmanager
    def _delivering(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the pools were donated to the failed step, so nothing can go on
            self._fail(error)
        except BaseException as error:  # a panic in a Rust library is not an Exception
            self._fail(RuntimeError(repr(error)))
        self._run_deferred()

    def _run_deferred(self) -> None:
        while self._deferred:
            self._deferred.pop()()

    def _fail(self, error: Exception) -> None:
        self._failure = error
        for listener in self._listeners.values():
            listener(error)
        self._listeners.clear()
        self._run_deferred()

    def _deliver(self, output: RequestOutput) -> None:
        listener = (
            self._listeners.pop(output.request_id) if output.finished else self._listeners[output.request_id]
        )
        listener(output)
