"""Messages and progress bars, all on standard error so that results can be piped."""

import logging
import sys
from collections.abc import Collection, Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger("hybridserve")


class _UnlessConfigured(logging.Handler):
    """Prints messages until the application sets up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            warning = "WARNING: " if record.levelno >= logging.WARNING else ""
            tqdm.write(f"hybridserve: {warning}{record.getMessage()}", file=sys.stderr)


log.addHandler(_UnlessConfigured())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def progress(description: str, total: int, *, show: bool = True, **style: Any) -> tqdm:
    """A bar that appears only if the work takes a while."""
    logged = not sys.stderr.isatty()  # a log keeps every redraw, and cannot erase the last
    pace = 5 if logged else 0.1
    return tqdm(
        desc=description, total=total, disable=not show, leave=logged, delay=0.5, mininterval=pace, **style
    )


def track[Item](description: str, items: Collection[Item]) -> Iterable[Item]:
    """Iterates over `items` with a progress bar."""
    return progress(description, len(items), iterable=items)


def size(nbytes: int) -> str:
    """Formats a number of bytes, as in "1.5 GiB"."""
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.1f} MiB"
