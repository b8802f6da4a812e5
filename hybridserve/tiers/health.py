"""Back-off for a store: one that fails is left alone for a while, and then tried again."""

import time

from hybridserve.utils.console import log

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 16.0


class Health:
    def __init__(self, activity: str, cost: str) -> None:
        """As in "Reading from X" and "prompts are computed"."""
        self._activity, self._cost = activity, cost
        self.failures = 0
        self._pause = self._resumes = 0.0

    @property
    def paused(self) -> bool:
        return time.monotonic() < self._resumes

    def failed(self, cause: object) -> None:
        self.failures += 1
        if not self._pause:
            log.warning(f"{self._activity} failed, so {self._cost} until it works again: {cause}")
        if not self.paused:  # calls that were under way together count once
            self._pause = min(2 * self._pause or FIRST_PAUSE, LONGEST_PAUSE)
            self._resumes = time.monotonic() + self._pause

    def worked(self) -> None:
        if self._pause and not self.paused:
            log.info(f"{self._activity} works again.")
            self._pause = 0.0
