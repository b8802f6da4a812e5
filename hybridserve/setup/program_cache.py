"""Turns on JAX's cache of compiled programs, and keeps its folder within a size."""

import contextlib
import os
import re
from pathlib import Path

import jax

MOST_BYTES = 4 * 10**9
_PROGRAM = re.compile(r".+-[0-9a-f]{64}-(?:cache|atime)")
_TUNINGS = "xla_gpu_per_fusion_autotune_cache_dir"


def use_program_cache(folder: Path) -> None:
    """Keeps compiled programs in `folder`. A folder or a limit that the user gave JAX is left to JAX."""
    if jax.config.jax_compilation_cache_dir is not None:
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # JAX's own limit reads the whole folder for each new program, under a lock that every process shares.
    if jax.config.jax_compilation_cache_max_size == -1:
        trim(folder, MOST_BYTES)


def trim(folder: Path, most_bytes: int) -> None:
    """Deletes the files that were least recently read or written, until `most_bytes` hold the rest.

    It counts only what JAX writes, since the folder may be a link to one that holds other things too.
    It needs no lock: a process that misses a program compiles it again.
    """
    files = []
    programs = (path for path in folder.glob("*") if _PROGRAM.fullmatch(path.name))
    for path in *programs, *(folder / _TUNINGS).glob("*.textproto"):
        with contextlib.suppress(OSError):  # another process has deleted it
            stat = path.lstat()
            files.append((max(stat.st_atime, stat.st_mtime), stat.st_size, path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        if (total := total + size) > most_bytes:
            with contextlib.suppress(OSError):  # or the folder is read-only
                os.unlink(path)
