"""`EngineThread` runs the step loop while there are requests, and takes commands between its steps."""

import atexit
import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from hybridserve.engine.core import Engine
from hybridserve.engine.request import Request
from hybridserve.errors import EngineDeadError, engine_stopped
from hybridserve.outputs import RequestOutput

type Listener = Callable[[RequestOutput | Exception], None]
"""A callback, run on the engine's thread, that gets each output or the error that stopped the engine."""


class _Turn(NamedTuple):
    """A command that keeps its place among the submissions."""

    command: Callable[[], Any]
    future: Future[Any]
    needs_idle: bool


class EngineThread:
    """Runs an engine on its own thread, so that callers can share it and Ctrl-C cannot interrupt a step.

    Steps and commands share one queue. Each step queues the next, so a command runs between two steps.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.failure: Exception | None = None  # the error that stopped the engine for good
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="hybridserve")
        self._listeners: dict[str, Listener] = {}  # by request id
        self._deferred: list[Callable[[], None]] = []
        self._turns: deque[_Turn] = deque()  # the first is waiting for the engine to be idle
        self._stepping = False
        self._closed = False
        self._unfinished_at_exit: list[str] | None = None
        if engine.tiers:
            atexit.register(self._save_at_exit)

    def call[Result](self, command: Callable[[], Result]) -> Future[Result]:
        """Runs `command` on the engine's thread, between two steps."""
        if self._closed:
            raise EngineDeadError("This engine has been closed.")
        return self._executor.submit(command)

    def call_in_turn[Result](
        self, command: Callable[[], Result], *, when_idle: bool = False
    ) -> Future[Result]:
        """Runs `command` in its place among the submissions, unless the engine has failed.

        With `when_idle`, it waits for the earlier requests to finish, and later ones wait for it.
        """
        turn = _Turn(command, Future(), when_idle)
        self.call(lambda: self._queue_turn(turn))
        return turn.future

    def submit(self, requests: list[Request], listener: Listener) -> Future[None]:
        """Adds the requests in one command, so that a batch is scheduled the same way on every run.

        All the requests with one listener count as one caller's, and get one share of the batch.
        """
        return self.call_in_turn(lambda: self._add(requests, listener))

    def abort(self, request_ids: Iterable[str], listener: Listener | None = None) -> Future[None]:
        """Aborts requests. Given a listener, it spares another caller's request that has reused an id."""
        if self._closed:
            done: Future[None] = Future()
            done.set_result(None)
            return done
        abort = functools.partial(self._abort, list(request_ids), listener)

        def now_and_in_turn() -> None:
            abort()
            if self._turns:  # their submission may be among these
                self._queue_turn(_Turn(abort, Future(), needs_idle=False))

        return self.call(now_and_in_turn)

    def defer(self, callback: Callable[[], None]) -> None:
        """Lets a listener run `callback` once all of the current step's outputs have been delivered."""
        self._deferred.append(callback)

    def close(self) -> None:
        """Aborts every request, closes the engine and ends the thread."""
        if not self._closed:
            closing = self.call(self._close)
            self._closed = True
            self._executor.shutdown()
            closing.result()

    # The rest runs on the engine's thread, except for `_save_at_exit`.

    def _queue_turn(self, turn: _Turn) -> None:
        self._turns.append(turn)
        self._take_turns()

    def _take_turns(self) -> None:
        while self._turns and not self._must_wait(self._turns[0]):
            command, future, _ = self._turns.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    if self.failure:
                        raise engine_stopped(self.failure) from self.failure
                    future.set_result(command())
                except BaseException as error:  # it is the caller's, as with any future
                    future.set_exception(error)

    def _must_wait(self, turn: _Turn) -> bool:
        return turn.needs_idle and self.engine.has_work and not (self.failure or turn.future.cancelled())

    def _add(self, requests: list[Request], listener: Listener) -> None:
        self.engine.require_awake()
        if taken := [request.id for request in requests if request.id in self._listeners]:
            raise ValueError(f"The request id {taken[0]!r} is already in use.")
        if any(request.images for request in requests):
            self.engine.executor.load_tower()  # here, since a failure inside a step would stop the engine
        for request in requests:
            self.engine.add(request, caller=listener)
            self._listeners[request.id] = listener
        if not self._stepping:
            self._queue_next_step()

    def _queue_next_step(self) -> None:
        self._stepping = self.engine.has_work and not self.failure
        if self._stepping:
            try:
                self._executor.submit(self._step)
            except RuntimeError as error:
                if not self._closed:  # Python is exiting, and would hang on a thread that awaits an output
                    self._unfinished_at_exit = list(self._listeners)
                    self._fail(error)

    def _step(self) -> None:
        with self._delivering():
            for output in [] if self.failure else self.engine.step():
                self._deliver(output)
        self._queue_next_step()
        self._take_turns()

    def _abort(self, request_ids: Iterable[str], listener: Listener | None) -> None:
        with self._delivering():
            for request_id in request_ids:
                current = self._listeners.get(request_id)
                if current and listener in (None, current) and (output := self.engine.abort(request_id)):
                    self._deliver(output)

    def _deliver(self, output: RequestOutput) -> None:
        listener = self._listeners[output.request_id]
        if output.finished:
            del self._listeners[output.request_id]
        listener(output)

    @contextlib.contextmanager
    def _delivering(self) -> Iterator[None]:
        """Stops the engine if the body raises, and afterwards runs what the listeners deferred."""
        try:
            yield
        except Exception as error:  # the cache's arrays were donated to the failed step, and are lost
            self._fail(error)
        except BaseException as error:  # a panic in a Rust library is not an Exception
            self._fail(RuntimeError(repr(error)))
        self._run_deferred()

    def _run_deferred(self) -> None:
        while self._deferred:
            self._deferred.pop()()

    def _fail(self, error: Exception) -> None:
        self.failure = error
        for listener in self._listeners.values():
            listener(error)
        self._listeners.clear()
        self._run_deferred()

    def _close(self) -> None:
        self._abort(list(self._listeners), None)
        while not self.failure and self.engine.has_work:
            self.engine.step()
        self.failure = self.failure or RuntimeError("it was closed")
        self._take_turns()
        atexit.unregister(self._save_at_exit)
        self.engine.close()

    def _save_at_exit(self) -> None:
        """Finishes saving to the tiers, if a script never calls `close`. The engine's thread has ended."""
        if self.failure and self._unfinished_at_exit is None:
            return
        for request_id in self._unfinished_at_exit or ():
            self.engine.abort(request_id)
        while self.engine.has_work:  # a reply is delivered a step before its last snapshot is taken
            self.engine.step()
        self.engine.finish_saving()
