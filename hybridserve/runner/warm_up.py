"""Compiles every program ahead of its first use, several at a time."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed

from hybridserve.runner.compiler import Compiler
from hybridserve.utils import console

_THREADS = 8


@contextlib.contextmanager
def compiling_meanwhile(compiler: Compiler, *, transfers: bool) -> Iterator[None]:
    """Compiling needs no weights, so the block can load them. Leaving it waits for the programs."""
    pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="hybridserve-compile")
    try:
        programs = list(map(pool.submit, compiler.everything() + compiler.transfers() * transfers))
        yield
        with console.progress("Compiling", len(programs)) as bar:
            for compiled in as_completed(programs):
                compiled.result()
                bar.update()
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C or an error, the rest are not wanted
