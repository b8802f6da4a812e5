"""The model runner for many hosts: host 0 sends each call to the others, and all run it in the same order."""

import atexit
import contextlib
import functools
import queue
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NoReturn

import jax
import numpy as np

from hybridserve.errors import EngineDeadError
from hybridserve.models.model import Model
from hybridserve.runner.background import BackgroundCompiler, awaited, closed, report_failure
from hybridserve.runner.hosts.job import HostMessage, Job
from hybridserve.runner.model_runner import ModelRunner, ProgramCall, TowerLoader
from hybridserve.runner.program_table import ProgramKey
from hybridserve.utils.buffers import cut_into_arrays
from hybridserve.utils.console import log

_INT32 = np.dtype("<i4")
_BLAME_SECONDS = 1
"""A collective also fails when another host is lost. This lets its link name the real cause first."""


def model_runner_for(
    job: Job, model: Model, background: BackgroundCompiler, load_tower: TowerLoader | None
) -> ModelRunner:
    """Makes this host's runner. A follower runs the leader's calls to the end, and raises `SystemExit(0)`."""
    if job.size == 1:
        return ModelRunner(model, background, load_tower)
    job.gather("loaded")  # even making the pools may wait for the other hosts
    runner = _LockstepRunner(job, model, background, load_tower)
    job.gather("ready")
    job.stage = "running"
    runner.share_progress()
    if not job.leads:
        runner.follow()
    atexit.register(runner.leave)  # this runs before JAX's own, which waits for the followers
    return runner


class _LockstepRunner(ModelRunner):
    def __init__(
        self, job: Job, model: Model, background: BackgroundCompiler, load_tower: TowerLoader | None
    ) -> None:
        super().__init__(model, background, load_tower)
        self._job = job
        self._unfinished: queue.Queue[Any] = queue.Queue()
        threading.Thread(target=self._watch, name="hybridserve-watch", daemon=True).start()

    def run(self, call: ProgramCall) -> Any:
        with self._failure_ends_job():
            if self._job.leads:
                self._job.send(encoded(call))
            results = super().run(call)
        self._unfinished.put(results)
        if self._job.leads and call.program == "close":
            self.leave()
        return results

    def share_progress(self) -> None:
        """Has each follower tell the leader what it has compiled. A call waits for the slowest host."""
        for rank in self._job.links:
            if self._job.leads:
                later = {program: awaited() for program in self.compiling}
                for program, future in later.items():
                    self.compiling[program].append(future)
                threading.Thread(
                    target=self._hear_progress, args=(rank, later), name="hybridserve-progress", daemon=True
                ).start()
            else:
                for program, (future,) in self.compiling.items():
                    future.add_done_callback(functools.partial(self._tell_progress, program))

    def _tell_progress(self, program: ProgramKey, future: Future[None]) -> None:
        if not isinstance(failure := future.exception(), EngineDeadError):
            self._job.send(HostMessage("compiled", [*program, failure and repr(failure)]))

    def _hear_progress(self, rank: int, futures: dict[ProgramKey, Future[None]]) -> None:
        for message in iter(self._job.links[rank].receive, None):
            name, variant, failure = message.value
            future = futures.pop(program := (name, tuple(variant)))
            if failure:
                report_failure(program, f"on host {rank}, {failure}")
                future.set_exception(RuntimeError(f"Host {rank} could not compile {name}: {failure}"))
            else:
                future.set_result(None)
        for future in futures.values():
            future.set_exception(closed())

    def follow(self) -> NoReturn:
        log.info(f"Host {self._job.rank} of {self._job.size} is following host 0.")
        with self._failure_ends_job():
            for message in iter(self._job.links[0].receive, None):
                self.run(decoded(message))
        self.leave()
        raise SystemExit(0)

    def leave(self) -> None:
        self._unfinished.join()
        self._job.end()

    def _watch(self) -> None:
        """Waits for every result. JAX reports a device's error only then, and a follower reads no results."""
        with self._failure_ends_job():
            while True:
                jax.block_until_ready(self._unfinished.get())
                self._unfinished.task_done()

    @contextlib.contextmanager
    def _failure_ends_job(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self._job.abort(f"Host {self._job.rank} was interrupted.")
        except Exception as error:
            time.sleep(_BLAME_SECONDS)
            log.error(traceback.format_exc().rstrip())
            self._job.abort(f"Host {self._job.rank} failed with {error!r}.")


def encoded(call: ProgramCall) -> HostMessage:
    uploads = call.upload, call.optional
    arrays = [upload.astype(_INT32, casting="equiv", copy=False) for upload in uploads if upload is not None]
    arrays += map(np.asarray, call.arrays)
    forms = [(array.shape, array.dtype.name) for array in arrays]
    value = [call.program, list(map(int, call.variant)), [upload is not None for upload in uploads], forms]
    return HostMessage("call", value, b"".join(array.tobytes() for array in arrays))


def decoded(message: HostMessage) -> ProgramCall:
    program, variant, given, forms = message.value
    arrays = iter(cut_into_arrays(message.payload, forms))
    upload, optional = (next(arrays) if is_given else None for is_given in given)
    return ProgramCall(program, tuple(variant), upload, tuple(arrays), optional)
