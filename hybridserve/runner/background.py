"""Compiles programs on other threads, while the weights load and then while requests are served."""

import atexit
import contextlib
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, as_completed

from hybridserve.errors import EngineDeadError
from hybridserve.runner.compiler import Compiler
from hybridserve.runner.program_table import ProgramKey
from hybridserve.utils import console
from hybridserve.utils.console import log

_THREADS = min(8, os.cpu_count() or 1)

_SWITCH_SECONDS = 5e-5
"""How long another thread waits for the GIL during a trace. A step asks for it several times, and Python's
own 5 ms is longer than a whole decode."""

_INTERRUPTED = 130

_tracing = threading.Lock()
_started: "weakref.WeakSet[BackgroundCompiler]" = weakref.WeakSet()


class BackgroundCompiler:
    """Compiles an engine's programs in order, from `start` on. `futures` has one for each program."""

    def __init__(self, compiler: Compiler, *, transfers: bool = False) -> None:
        self.compiler, self.started = compiler, False
        self.futures = {program: awaited() for program in compiler.everything(transfers=transfers)}
        self.before_serving = compiler.before_serving(transfers=transfers)
        self._queue, self._stopped = deque(self.futures), False
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        if self.started:
            return
        self.started = True
        _started.add(self)
        # They are daemons, since Python would wait for any others before `_at_exit` could stop them.
        for _ in range(_THREADS):
            self._threads.append(threading.Thread(target=self._work, name="hybridserve-compile", daemon=True))
            self._threads[-1].start()

    @contextlib.contextmanager
    def meanwhile(self) -> Iterator[None]:
        """Starts, so that the block can load the weights. Leaving it waits until requests can be served."""
        self.start()
        try:
            yield
            wait_for([self.futures[program] for program in self.before_serving])
        except BaseException:  # such as Ctrl-C
            self.stop()
            raise

    def stop(self) -> None:
        """Drops the programs that XLA has not begun. It does not wait for the others."""
        self._stopped = True
        while program := self._take():
            self.futures[program].set_exception(closed())

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _take(self) -> ProgramKey | None:
        try:
            return self._queue.popleft()
        except IndexError:
            return None

    def _work(self) -> None:
        while self._compile_next():
            pass

    def _compile_next(self) -> bool:
        try:
            with _turn_to_trace():
                if (program := self._take()) is None:
                    return False
                finish = self.compiler.traced(program[0], *program[1])
            if self._stopped:
                raise closed()
            finish()
        except Exception as error:  # compilers raise many kinds
            assert program
            if not (self._stopped or program in self.before_serving):  # start-up raises those
                report_failure(program, repr(error))
            self.futures[program].set_exception(error)
        else:
            self.futures[program].set_result(None)
        return True


@atexit.register
def _at_exit() -> None:
    """Stops compiling, and waits. XLA cannot be interrupted, and would crash if Python ended under it."""
    try:
        for background in list(_started):
            background.stop()
            if not all(future.done() for future in background.futures.values()):
                log.info("Waiting for the compiler to finish what it has begun. Ctrl-C exits at once.")
            background.join()
    except KeyboardInterrupt:
        sys.stdout.flush()
        os._exit(_INTERRUPTED)


@contextlib.contextmanager
def _turn_to_trace() -> Iterator[None]:
    """Tracing holds the GIL, so two at once would be no quicker, and would take it from the engine more."""
    with _tracing:
        usual = sys.getswitchinterval()
        sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
        try:
            yield
        finally:
            sys.setswitchinterval(usual)


def awaited() -> Future[None]:
    """A future that several callers may wait for, so that none of them can cancel it."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future


def closed() -> EngineDeadError:
    return EngineDeadError("The engine was closed before its programs had compiled.")


def report_failure(program: ProgramKey, reason: str) -> None:
    name, variant = program
    log.error(f"{name}{list(variant)} FAILED to compile, so a larger, slower program serves: {reason}")


def wait_for(futures: Iterable[Future[None]]) -> None:
    """Waits for programs to compile, with a progress bar. It raises the first failure."""
    if unfinished := [future for future in futures if not future.done() or future.exception()]:
        with console.progress("Compiling", len(unfinished)) as bar:
            for future in as_completed(unfinished):
                future.result()
                bar.update()
