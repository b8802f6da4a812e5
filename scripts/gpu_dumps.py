"""Reads a program's launches and register spills from the files that the GPU compilers dump."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from jax.stages import Compiled, Lowered

from hybridserve.runner.compiler import Compiler

_THUNK = re.compile(r"^( *)\d+: (k\w+)", re.MULTILINE)
_LAUNCHES = "kCustomKernel", "kKernel", "kCustomCall", "kGemm", "kCublasLtMatmul", "kCopy", "kMemzero"


class Kernel(NamedTuple):
    """One of our Pallas kernels, as compiled."""

    name: str
    spilled_bytes: int
    ptx: str


class Dump(NamedTuple):
    program: Compiled
    kernels: list[Kernel]
    outermost: list[str]
    """The kinds of thunk that the host runs in turn."""
    launches: int
    """Kernels and copies. Those in a loop count once."""


def dumped(compiler: Compiler, make: Callable[[], Compiled]) -> Dump:
    """`make` compiles a program that `compiler` lacks. Mosaic dumps a kernel only once in a process."""
    options = compiler.xla_options
    with tempfile.TemporaryDirectory() as name, _mosaic_dumping_to(name):
        compiler.xla_options = options | {"xla_dump_to": name}
        try:
            program = make()
        finally:
            compiler.xla_options = options
        (sequence,) = Path(name).glob("*.thunk_sequence_after_thunk_passes.txt")
        thunks = _THUNK.findall(sequence.read_text())
        kernels = list(map(_kernel, sorted(Path(name).glob("*.ptxas"))))
    outermost = [kind for indent, kind in thunks if not indent]
    return Dump(program, kernels, outermost, sum(kind in _LAUNCHES for _, kind in thunks))


def kernels_of(lowered: Lowered) -> list[Kernel]:
    """Compiles an op by itself."""
    with tempfile.TemporaryDirectory() as name, _mosaic_dumping_to(name):
        lowered.compile({"xla_dump_to": name})
        return list(map(_kernel, sorted(Path(name).glob("*.ptxas"))))


def _kernel(log: Path) -> Kernel:
    spills = re.findall(r"(\d+) bytes spill (?:stores|loads)", log.read_text())
    if not spills:
        raise ValueError(f"ptxas said nothing of spills in {log.name}.")
    return Kernel(log.stem.rpartition("_")[0], sum(map(int, spills)), log.with_suffix(".ptx").read_text())


@contextlib.contextmanager
def _mosaic_dumping_to(folder: str) -> Iterator[None]:
    os.environ["MOSAIC_GPU_DUMP_TO"] = folder
    try:
        yield
    finally:
        del os.environ["MOSAIC_GPU_DUMP_TO"]
