"""Brings images to a step: the tower's vectors go where the forward pass will read its input.

A rank keeps the vectors of one image. That is enough to encode each once, since at most one prefill is
left unfinished by a step, and its row comes first in the next.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hybridserve.models.config import VisionConfig
from hybridserve.models.vision import Tower
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.runner.batch import PlacedImage, ScheduledBatch

type Held = Float[Array, "image_tokens hidden"]


class ImageSpan(NamedTuple):
    """The part of an image that one row computes."""

    image: PlacedImage
    first: int
    """Among the image's tokens."""
    length: int
    at: int
    """On the step's token axis."""


def pieces_of(plan: ScheduledBatch, window: int) -> Iterator[ImageSpan]:
    at = len(plan.decodes) * window
    for row in plan.prefills:
        for image in row.images:
            start, end = max(image.start, row.start), min(image.end, row.start + len(row.tokens))
            if start < end:
                yield ImageSpan(image, start - image.start, end - start, at + start - row.start)
        at += len(row.tokens)


def upload_shape(vision: VisionConfig, tokens: int) -> tuple[int, int]:
    """A row that begins with the grid, and then one for each patch."""
    return 1 + tokens * vision.merge_size**2, vision.patch_width


def pack_images(images: Sequence[PlacedImage | None], vision: VisionConfig, tokens: int) -> np.ndarray:
    """One for each rank. A rank with none keeps what it holds."""
    packed = np.zeros((len(images), *upload_shape(vision, tokens)), np.int32)
    for own, image in zip(packed, images, strict=True):
        if image:
            patches = image.picture.patches()
            own[0, :2], own[1 : 1 + len(patches)] = image.picture.grid, patches.view(np.int32)
    return packed.reshape(-1, vision.patch_width)


def pack_pieces(pieces: Sequence[ImageSpan | None]) -> np.ndarray:
    return np.array([piece[1:] if piece else (0, 0, 0) for piece in pieces], np.int32).ravel()


def encode(tower: Tower, held: Held, packed: Int[Array, "rows width"], *, kernels: Kernels) -> tuple[Held]:
    grid = packed[0, :2]
    vectors = tower(jax.lax.bitcast_convert_type(packed[1:], jnp.float32), grid, kernels)
    return (held.at[: len(vectors)].set(jnp.where(grid[0] > 0, vectors, held[: len(vectors)])),)


def place(vectors: Float[Array, "max_tokens hidden"], held: Held, packed: Int[Array, "3"]) -> tuple[Array]:
    """`vectors` are the last step's results, which nothing reads any more."""
    first, length, at = packed
    offsets = jnp.arange(len(vectors)) - at
    inside = (offsets >= 0) & (offsets < length)
    return (jnp.where(inside[:, None], jnp.take(held, first + offsets, axis=0, mode="clip"), vectors),)
