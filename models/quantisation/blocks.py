"""Block FP8 as checkpoints store it, and FP8 and int8 in blocks as weights are quantised while loading."""

import dataclasses
import fnmatch
import functools
import itertools
from collections.abc import Iterable, Sequence

import ml_dtypes
import numpy as np

from hybridserve.models.checkpoint.tensors import Computed, Derived, Region, Tensors, published
from hybridserve.models.quantisation.rules import finite_scales
from hybridserve.models.quantisation.scheme import FLOATS, FP8, INT8, Quantisation, Scheme, in_cells
from hybridserve.models.quantisation.section import Section
from hybridserve.models.quantisation.widening import widened

DTYPES = {"fp8": FP8, "int8": INT8}
_HEAD = "lm_head.weight"
LARGEST = {FP8: float(ml_dtypes.finfo(FP8).max), INT8: 127.0}

_KEPT_WHILE_LOADING = frozenset(
    {
        *("in_proj_a", "in_proj_b", "in_proj_ba", "b_proj", "f_a_proj", "f_b_proj", "g_a_proj", "g_b_proj"),
        *("indexer", "kv_b_proj", "input_mix_weight_down", "input_mix_weight_up", "block_inject_weight"),
        *("mtp.fc", "mtp.fc_embedding", "mtp.fc_hidden", "eh_proj"),
    }
)
"""They are small and sensitive. Embeddings, heads, norms and routers are never quantised."""


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Every projection has one scheme, unless it is skipped. The tensors are in the common layout."""

    dtype: str
    stored: bool
    """Whether the checkpoint is in this form already."""
    block: tuple[int, int] = 128, 128
    skipped: frozenset[str] = _KEPT_WHILE_LOADING
    """Modules that stay as they are, each by any dotted part of its name."""
    activations: bool = False
    """Whether the checkpoint was made to have its activations quantised too, by token and block."""

    @property
    def name(self) -> str:
        return self.dtype

    def scheme(self, names: Sequence[str]) -> Scheme | None:
        if any(map(self._skips, names)):
            return None
        return Scheme(self.dtype, self.block, activations=self.activations, stored=self.stored)

    def settled(self, tensors: Tensors, bodies: Sequence[str]) -> tuple[Quantisation, Tensors]:
        """Only its scales tell whether the head is quantised."""
        tensors = _with_checked_scales(tensors)
        in_blocks = _HEAD in tensors.shapes and scale_name(_HEAD) in tensors.shapes
        return self, widened(tensors, {_HEAD: Scheme(self.dtype, self.block)} if in_blocks else {})

    def _skips(self, module: str) -> bool:
        words = module.split(".")
        parts = [
            ".".join(words[start:end]) for start, end in itertools.combinations(range(len(words) + 1), 2)
        ]
        patterns = (entry for entry in self.skipped if "*" in entry)
        return not self.skipped.isdisjoint(parts) or any(fnmatch.filter(parts, p) for p in patterns)


def read(config: Section) -> Blocks:
    for key, supported in ("activation_scheme", "dynamic"), ("fmt", "e4m3"):
        if (given := config.values.get(key, supported)) != supported:
            raise ValueError(f"An fp8 checkpoint's {key} must be {supported!r}, not {given!r}.")
    skipped = config.names("modules_to_not_convert") or config.names("ignored_layers")
    modules = frozenset(published(name).removesuffix(".weight") for name in skipped)
    return Blocks(FP8, True, config.block("weight_block_size"), modules, activations=True)


def scale_name(weight: str) -> str:
    return f"{weight}_scale_inv"


def _with_checked_scales(tensors: Tensors) -> Tensors:
    def read_scales(name: str, index: Region) -> np.ndarray:
        return finite_scales(name.rpartition(".")[0], tensors.read(name, index))

    checked = {
        name: Computed(tensors.shapes[name], dtype, functools.partial(read_scales, name))
        for name, dtype in tensors.dtypes.items()
        if name.endswith(scale_name("")) and dtype in FLOATS
    }
    return Derived(tensors, checked) if checked else tensors


class Quantising:
    """Shows some floating-point tensors as if they had been stored quantised.

    Blocks lie on the whole tensor's grid, so the result does not depend on the slices that are read.
    """

    def __init__(self, tensors: Tensors, names: Iterable[str], dtype: str, block: tuple[int, int]) -> None:
        self._tensors, self._dtype, self._block = tensors, dtype, block
        self._weight_of = {scale_name(name): name for name in names}
        scales = {scale: in_cells(tensors.shapes[name], block) for scale, name in self._weight_of.items()}
        self.shapes = tensors.shapes | scales
        self.dtypes = tensors.dtypes | dict.fromkeys(scales, "float32")
        self.dtypes |= dict.fromkeys(self._weight_of.values(), dtype)

    def read(self, name: str, index: Region) -> np.ndarray:
        if name not in self._weight_of and scale_name(name) not in self._weight_of:
            return self._tensors.read(name, index)
        out = np.empty([len(span) for span in index], self.dtypes[name])
        *outer, rows, columns = index
        for at in np.ndindex(out.shape[:-2]):  # one expert at a time, since float32 is four times the size
            matrix = [span[i : i + 1] for span, i in zip(outer, at, strict=True)]
            if name in self._weight_of:
                out[at] = self._scales(self._blocks(self._weight_of[name], matrix, rows, columns))[:, 0, :, 0]
            else:
                out[at] = self._quantised(name, matrix, rows, columns)
        return out

    def _quantised(self, name: str, matrix: list[range], rows: range, columns: range) -> np.ndarray:
        (height, width), largest = self._block, LARGEST[self._dtype]
        cover = (range(s.start // n, -(-s.stop // n)) for s, n in ((rows, height), (columns, width)))
        blocks = self._blocks(name, matrix, *cover)
        blocks /= self._scales(blocks)
        values = blocks.reshape(len(blocks) * height, -1)[rows.start % height :, columns.start % width :]
        values = values[: len(rows), : len(columns)].clip(-largest, largest)
        return np.rint(values) if self._dtype == INT8 else values

    def _blocks(self, name: str, matrix: list[range], rows: range, columns: range) -> np.ndarray:
        """[rows, height, columns, width], for rows and columns of blocks. Those at an edge are padded."""
        (height, width), shape = self._block, self._tensors.shapes[name]
        spans = [
            range(blocks.start * n, min(blocks.stop * n, end))
            for blocks, n, end in zip((rows, columns), self._block, shape[-2:], strict=True)
        ]
        values = np.zeros((len(rows) * height, len(columns) * width), np.float32)
        values[: len(spans[0]), : len(spans[1])] = self._tensors.read(name, (*matrix, *spans))
        return values.reshape(len(rows), height, len(columns), width)

    def _scales(self, blocks: np.ndarray) -> np.ndarray:
        peak = np.abs(blocks).max(axis=(1, 3), keepdims=True)
        return np.where(peak > 0, peak / LARGEST[self._dtype], 1)
