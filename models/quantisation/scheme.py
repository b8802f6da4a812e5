"""The forms that a quantised weight takes in memory, whichever format it was stored in.

In the *common layout*, a weight of N outputs and K inputs is the tensor `NAME` and some of three others:

    NAME                 [N, K] in FP8 or int8, or uint8 [N, K/2] with even inputs in the low nibbles
    NAME_scale_inv       [N/height, K/width], for blocks of eight-bit weights
    NAME_group_scales    [N, K/group], for four-bit weights
    NAME_zeros           uint8, shaped as the group scales. Without it, an integer's zero point is 8.
    NAME_row_scales      float32 [N, 1]

Sizes are rounded up, and experts add a first dimension. Every scale multiplies.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from hybridserve.models.checkpoint.tensors import Tensors

FP8, INT8, UINT4, E2M1 = "float8_e4m3fn", "int8", "uint4", "float4_e2m1fn"
FLOATS = "float64", "float32", "float16", "bfloat16"
WHOLE_ROW = 1 << 30
"""A number of inputs that no weight exceeds."""

type Role = Literal["weights", "scales", "zeros", "row_scales"]


class Part(NamedTuple):
    """One of the tensors that make a quantised weight."""

    suffix: str
    dtype: str
    cell: tuple[int, int]
    """The outputs and inputs that each of its elements covers."""

    def shape(self, weight: Sequence[int]) -> tuple[int, ...]:
        return in_cells(weight, self.cell)


@dataclasses.dataclass(frozen=True)
class Scheme:
    """How one weight is quantised."""

    dtype: str
    block: tuple[int, int] | None = None
    """The outputs and inputs that share a scale. For a group, that is (1, its size)."""
    scale_dtype: str = "float32"
    zeros: bool = False
    row_scales: bool = False
    activations: bool = False
    """Whether activations are to be quantised too, by token and block."""
    stored: bool = True
    """False if it is to be quantised as it loads."""

    @property
    def is_four_bit(self) -> bool:
        return self.dtype in (UINT4, E2M1)

    @property
    def has_matmul(self) -> bool:
        """No kernel takes int8 in groups, so such a weight is widened as it loads."""
        return not (self.dtype == INT8 and self.block and self.block[0] == 1)

    @property
    def parts(self) -> dict[Role, Part]:
        parts: dict[Role, Part] = {
            "weights": Part("", "uint8", (1, 2)) if self.is_four_bit else Part("", self.dtype, (1, 1))
        }
        if self.block:
            suffix = "_group_scales" if self.is_four_bit else "_scale_inv"
            parts["scales"] = Part(suffix, self.scale_dtype, self.block)
            if self.zeros:
                parts["zeros"] = Part("_zeros", "uint8", self.block)
        if self.row_scales:
            parts["row_scales"] = Part("_row_scales", "float32", (1, WHOLE_ROW))
        return parts


class Quantisation(Protocol):
    """Says which of a checkpoint's modules are quantised, and how."""

    @property
    def name(self) -> str:
        """For messages, and for the tiers' key."""

    def scheme(self, names: Sequence[str]) -> Scheme | None:
        """Of the module that may go by any of these names. None if it is plain."""

    def settled(self, tensors: Tensors, bodies: Sequence[str]) -> tuple["Quantisation", Tensors]:
        """Returns the schemes that the tensors really have, and the tensors in the common layout.

        `bodies` are the prefixes by which checkpoints of this family name their layers.
        """


@dataclasses.dataclass(frozen=True)
class StoredSchemes:
    """The schemes of tensors that are in the common layout."""

    name: str
    schemes: dict[str, Scheme] = dataclasses.field(hash=False)
    """By module. The first expert stands for all."""

    def scheme(self, names: Sequence[str]) -> Scheme | None:
        return next((self.schemes[name] for name in names if name in self.schemes), None)

    def settled(self, tensors: Tensors, bodies: Sequence[str]) -> tuple[Quantisation, Tensors]:
        return self, tensors


def module_of(weight: str) -> str:
    """The name by which a weight's scheme is looked up."""
    return weight.removesuffix(".weight").replace("*", "0")


def in_cells(shape: Sequence[int], cell: tuple[int, int]) -> tuple[int, ...]:
    return *shape[:-2], -(-shape[-2] // cell[0]), -(-shape[-1] // cell[1])


def cells_over(span: range, size: int) -> range:
    """The cells of that size which a span touches."""
    return range(span.start // size, span[-1] // size + 1 if span else span.start // size)
