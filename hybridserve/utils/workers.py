"""A thread pool for the tiers' copies and storage calls."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class Workers:
    """Like `ThreadPoolExecutor`, but it still takes jobs in an `atexit` handler, and never delays exit."""

    def __init__(self, name: str, count: int = 1) -> None:
        self._jobs: queue.Queue[tuple[Future[Any], Callable[[], Any]] | None] = queue.Queue()
        self._count = count
        for _ in range(count):
            threading.Thread(target=self._work, name=f"hybridserve-{name}", daemon=True).start()

    @property
    def unfinished(self) -> int:
        return self._jobs.unfinished_tasks

    def submit[Result](self, job: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self._jobs.put((future, job))
        return future

    def wait(self) -> None:
        self._jobs.join()

    def close(self) -> None:
        """Ends the threads after the jobs that are already queued, without waiting."""
        for _ in range(self._count):
            self._jobs.put(None)
        self._count = 0

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """Runs one job, or returns False after `close`. Returning frees the job's data at once."""
        try:
            if (entry := self._jobs.get()) is None:
                return False
            future, job = entry
            try:
                future.set_result(job())
            except Exception as error:  # it belongs to whoever waits for the result
                future.set_exception(error)
            return True
        finally:
            self._jobs.task_done()
