"""Runs processes side by side, and gives each the whole machine whenever it has something to time.

Most of their time goes into compiling, which they can do at once. For one's turn, the others are stopped.
One that hangs or crashes is started again, and goes on from its next job.
"""

import contextlib
import math
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

_VARIABLE = "HYBRIDSERVE_DEVICE_TURNS"
"""Holds the descriptor on which a process asks for its turns."""
_JOBS_VARIABLE = "HYBRIDSERVE_DEVICE_JOBS"
"""Names the file that has a line for each job that it has begun."""
_ASK, _GRANT, _END = b"?", b"!", b"."
_DRAIN_SECONDS = 0.05
"""For the kernels that a stopped process had queued."""


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Waits until the other processes are stopped. They go on when the block ends."""
    if _VARIABLE not in os.environ:
        yield
        return
    channel = int(os.environ[_VARIABLE])
    os.write(channel, _ASK)
    if os.read(channel, 1) != _GRANT:
        raise SystemExit("The process that gives out the turns has ended.")
    try:
        yield
    finally:
        os.write(channel, _END)


def remaining[Job](jobs: Sequence[Job], label: Callable[[Job], str]) -> Iterator[Job]:
    """The jobs that no earlier start of this process has begun."""
    begun = Path(os.environ.get(_JOBS_VARIABLE, os.devnull))
    for job in jobs[len(begun.read_text().splitlines()) :]:
        with begun.open("a") as file:
            print(label(job), file=file)
        yield job


class Process:
    """A command whose output goes to files, from which it can be read at any time.

    It exits with 0, or with 1 if a job failed. Any other end is a crash.
    """

    def __init__(
        self, command: Sequence[str], variables: dict[str, str], files: Path, job_seconds: float = math.inf
    ) -> None:
        """A job that runs for over `job_seconds` is taken to have hung."""
        self.out, self.errors, self._begun = (files.with_suffix(end) for end in (".out", ".errors", ".jobs"))
        self._command, self._variables = command, variables | {_JOBS_VARIABLE: str(self._begun)}
        self._job_seconds, self._interrupted = job_seconds, False
        self._begun.touch()
        self._start()
        self.verdict: str | None = None
        """None while it runs."""

    def tend(self, ran: float) -> bool:
        """Notes that it has run for `ran` more seconds. Returns whether it has ended or started again."""
        jobs, code = self._jobs(), self._process.poll()
        self._in_job = (self._in_job + ran) * (len(jobs) == self._jobs_seen)
        self._jobs_seen = len(jobs)
        if code in (0, 1):
            self._end("FAILED" if code or self._interrupted else "passed")
        elif code is not None:
            self.interrupt(f"its process ended with status {code}")
        elif self._in_job > self._job_seconds and len(jobs) > self._jobs_at_start:
            self.interrupt(f"it hung, or took over {self._job_seconds:.0f} s")
        else:
            return False
        return True

    def interrupt(self, cause: str) -> None:
        """Fails its present job, and goes on from the next."""
        self._end("FAILED")
        self._say("FAILED", cause)
        if len(self._jobs()) > self._jobs_at_start:
            self.verdict, self._interrupted = None, True
            self._start()

    def kill(self) -> None:
        if not self.verdict:
            self._end("RAN OUT OF TIME")
            self._say("UNFINISHED", "time ran out; raise --minutes")

    def signal(self, number: int) -> None:
        """Reaches the compilers that it has started, too."""
        if self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def _start(self) -> None:
        self._jobs_at_start = self._jobs_seen = len(self._jobs())
        self._in_job = 0.0
        self.channel, theirs = socket.socketpair()
        with theirs, self.out.open("a") as out, self.errors.open("a") as errors:
            self._process = subprocess.Popen(
                self._command,
                stdout=out,
                stderr=errors,
                process_group=0,
                pass_fds=[theirs.fileno()],
                env=os.environ | self._variables | {_VARIABLE: str(theirs.fileno())},
            )

    def _end(self, verdict: str) -> None:
        self.signal(signal.SIGKILL)
        self._process.wait()
        self.channel.close()
        self.verdict = verdict

    def _jobs(self) -> list[str]:
        return self._begun.read_text().splitlines()

    def _say(self, verdict: str, cause: str) -> None:
        with self.out.open("a") as out:
            print(f"\n- {verdict}: {['before the first job', *self._jobs()][-1]} ({cause})\n", file=out)


def supervise(
    processes: Sequence[Process], seconds: float, turn_seconds: float, meanwhile: Callable[[], None]
) -> None:
    """Gives out turns, to the earliest in `processes` that asks, until all have ended or the time is up.

    A job fails if it keeps the others stopped for over `turn_seconds`.
    """
    now = turn_began = time.monotonic()
    deadline, holder, waiting = now + seconds, None, set()
    try:
        while (live := [process for process in processes if not process.verdict]) and now < deadline:
            readable = select.select([process.channel for process in live], [], [], 0.1)[0]
            before, now, released = now, time.monotonic(), False
            for process in live:
                word = _word_from(process) if process.channel in readable else None
                if word == _ASK:
                    waiting.add(process)
                if process.tend(now - before if holder in (None, process) else 0):
                    waiting.discard(process)
                    released |= process is holder
                released |= word == _END
            if holder and not released and len(live) > 1 and now - turn_began > turn_seconds:
                holder.interrupt("it hung while it was timed")
                released = True
            if holder is None or released:
                holder, turn_began = next((process for process in live if process in waiting), None), now
                waiting.discard(holder)
                _hand_over(holder, live)
            meanwhile()
    finally:
        for process in processes:
            process.kill()


def _word_from(process: Process) -> bytes:
    """It is empty if the process is ending."""
    with contextlib.suppress(ConnectionError):
        if word := process.channel.recv(1):
            return word
    time.sleep(0.01)  # its channel stays readable, and would keep the loop spinning
    return b""


def _hand_over(holder: Process | None, live: Sequence[Process]) -> None:
    for process in live:
        process.signal(signal.SIGCONT if holder in (None, process) else signal.SIGSTOP)
    if holder:
        time.sleep(_DRAIN_SECONDS * (len(live) > 1))
        with contextlib.suppress(ConnectionError):
            holder.channel.send(_GRANT)
