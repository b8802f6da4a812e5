"""The worker threads that prepare requests. A request waits only behind those of its own kind and size."""

import asyncio
import bisect
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from hybridserve.utils.cancellation import run_until

type Kind = Literal["text", "grammar", "images"]
"""The slowest thing in a request. A short schema or a small image can take seconds."""

_SIZES = 16 << 10, 256 << 10
"""The most bytes of a small request, and of a medium one."""
_THREADS = 4, 2, 1
"""For small, medium and large requests. Large ones take turns, which bounds the tokenizer's memory."""
_IMAGE_THREADS = 2
_SWITCH_SECONDS = 0.0002


class Lanes:
    """A thread pool for each kind and size of work. Only the event loop uses it."""

    def __init__(self) -> None:
        self._pools: dict[tuple[Kind, int], ThreadPoolExecutor] = {}

    async def run[Result](self, work: Callable[[], Result], kind: Kind, size: int) -> Result:
        """Runs `work`, which is about `size` bytes of input. If this is cancelled, so is the work."""
        # An image's size says little of its cost.
        lane = kind, 0 if kind == "images" else bisect.bisect_left(_SIZES, size)
        if lane not in self._pools:
            threads = _IMAGE_THREADS if kind == "images" else _THREADS[lane[1]]
            self._pools[lane] = ThreadPoolExecutor(threads, thread_name_prefix=f"hybridserve-{kind}")
        cancelled = threading.Event()

        def run() -> Result:
            with contextlib.nullcontext() if lane == ("text", 0) else _gil.shared_quickly():
                return run_until(cancelled, work)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._pools[lane], run)
        finally:
            cancelled.set()

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)


class _Gil:
    """Shortens Python's switch interval while slow work runs.

    A busy thread keeps the GIL for 5 ms whenever another wants it, and one step wants it many times.
    """

    def __init__(self) -> None:
        self._lock, self._busy, self._usual = threading.Lock(), 0, sys.getswitchinterval()

    @contextlib.contextmanager
    def shared_quickly(self) -> Iterator[None]:
        with self._lock:
            if not self._busy:
                self._usual = sys.getswitchinterval()
                sys.setswitchinterval(min(self._usual, _SWITCH_SECONDS))
            self._busy += 1
        try:
            yield
        finally:
            with self._lock:
                self._busy -= 1
                if not self._busy:
                    sys.setswitchinterval(self._usual)


_gil = _Gil()
