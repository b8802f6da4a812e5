"""The hosts of one engine, which start together and end together."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, Literal, NoReturn

import jax

from hybridserve.runner.hosts.link import HostMessage, Link
from hybridserve.utils.console import log


class Job:
    """The leader has a link to each follower, and a follower has one to the leader. A lone host has none."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.links: dict[int, Link] = {}
        self.stage: Literal["starting", "running", "ended"] = "starting"
        self._aborting = threading.Lock()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def send(self, message: HostMessage) -> None:
        for link in self.links.values():
            link.send(message)

    def gather(self, value: Any) -> list[Any]:
        """Every host's value, by rank. If a host has failed to get this far, all of them raise."""
        reports = self._exchange({"value": value})
        if failures := [report["failure"] for report in reports if "failure" in report]:
            self.refuse(failures[0])
        return [report["value"] for report in reports]

    def refuse(self, reason: str) -> NoReturn:
        """For what every host has found out at the same point."""
        self.end()
        raise ValueError(reason)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """An error inside reaches the other hosts, which would otherwise wait for this one."""
        try:
            yield
        except BaseException as error:
            reason = f"Host {self.rank} could not start: {str(error) or type(error).__name__}"
            if self.size == 1 or self.stage == "ended":
                raise
            if self.stage == "running" or not isinstance(error, Exception):
                self.abort(reason)
            self._exchange({"failure": reason})
            self.end()
            raise

    def end(self) -> None:
        """Every host calls this. JAX would end the leader too, if its followers left long before it."""
        if self.size > 1 and self.stage != "ended":
            self.stage = "ended"
            for link in self.links.values():
                link.say_goodbye()
            for link in self.links.values():
                link.close()
            jax.distributed.shutdown()

    def abort(self, reason: str) -> NoReturn:
        """Ends every host's process, since nothing else can stop a thread that waits in a collective."""
        with self._aborting:
            try:
                log.error(f"{reason} The job cannot go on, so host {self.rank} is exiting.")
                for link in list(self.links.values()):
                    link.report_failure(reason)
                sys.stdout.flush()
            finally:
                os._exit(1)

    def _exchange(self, own: dict[str, Any]) -> list[dict[str, Any]]:
        if not self.leads:
            self.send(HostMessage("report", own))
            return self._report_from(0)
        reports = [own, *map(self._report_from, range(1, self.size))]
        self.send(HostMessage("report", reports))
        return reports

    def _report_from(self, rank: int) -> Any:
        if (message := self.links[rank].receive()) is None:
            self.abort(f"Host {rank} exited before the engine had started.")
        return message.value
