"""Reads a program's launches and register spills from what the GPU compilers dump."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from jax.stages import Compiled, Lowered

from hybridserve.runner.compiler import Compiler

_THUNK = re.compile(r"^( *)\d+: (k\w+)", re.MULTILINE)
_PART = re.compile(r"^(?=\.version |ptxas info *: Compiling entry)", re.MULTILINE)
_ENTRY = re.compile(r"entry (?:function ')?(\w+)_mosaic_gpu_kernel")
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
    with tempfile.TemporaryDirectory() as name, _compiled_kernels() as kernels:
        compiler.xla_options = options | {"xla_dump_to": name}
        try:
            program = make()
        finally:
            compiler.xla_options = options
        (sequence,) = Path(name).glob("*.thunk_sequence_after_thunk_passes.txt")
        thunks = _THUNK.findall(sequence.read_text())
    outermost = [kind for indent, kind in thunks if not indent]
    return Dump(program, kernels, outermost, sum(kind in _LAUNCHES for _, kind in thunks))


def kernels_of(lowered: Lowered) -> list[Kernel]:
    """Compiles an op by itself."""
    with tempfile.TemporaryDirectory() as name, _compiled_kernels() as kernels:
        lowered.compile({"xla_dump_to": name})  # a new option, so that no cache has the program
    return kernels


@contextlib.contextmanager
def _compiled_kernels() -> Iterator[list[Kernel]]:
    """The list is filled when the block ends, from what Mosaic prints.

    `MOSAIC_GPU_DUMP_TO` would give files, but it also logs every pass, which takes a third more time.
    """
    kernels: list[Kernel] = []
    wanted = {"MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_PTXAS": "1"}
    sys.stdout.flush()
    with tempfile.TemporaryFile("w+") as file, mock.patch.dict(os.environ, wanted):
        stdout = os.dup(1)
        os.dup2(file.fileno(), 1)
        try:
            yield kernels
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
        file.seek(0)
        kernels += kernels_in(file.read())


def kernels_in(printed: str) -> list[Kernel]:
    """Each kernel has its PTX and a report from ptxas. Threads may print others' between the two."""
    parts = sorted(_PART.split(printed)[1:], key=lambda part: _ENTRY.findall(part)[0])
    codes, reports = ([part for part in parts if part.startswith(start)] for start in (".version", "ptxas"))
    return [_kernel(ptx, report) for ptx, report in zip(codes, reports, strict=True)]


def _kernel(ptx: str, report: str) -> Kernel:
    name, spills = _ENTRY.findall(ptx)[0], re.findall(r"(\d+) bytes spill (?:stores|loads)", report)
    if not spills:
        raise ValueError(f"ptxas said nothing of spills in {name}.")
    return Kernel(name, sum(map(int, spills)), ptx)
