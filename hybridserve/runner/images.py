"""Runs the vision tower on a step's images, and puts its vectors where the forward pass reads them.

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
    """The index of its first token within the image."""
    length: int
    at: int
    """The index of that token within the step."""


def spans_in(batch: ScheduledBatch, verify_window: int) -> Iterator[ImageSpan]:
    at = len(batch.decodes) * verify_window
    for row in batch.prefills:
        for image in row.images:
            start, end = max(image.start, row.start), min(image.end, row.start + len(row.tokens))
            if start < end:
                yield ImageSpan(image, start - image.start, end - start, at + start - row.start)
        at += len(row.tokens)


def upload_shape(vision: VisionConfig, tokens: int) -> tuple[int, int]:
    """The shape of one image's upload: a row that begins with its grid, and then a row for each patch."""
    return 1 + tokens * vision.merge_size**2, vision.patch_width


def pack_images(images: Sequence[PlacedImage | None], vision: VisionConfig, tokens: int) -> np.ndarray:
    """The upload for `encode`, with an image for each rank. A rank with none keeps the one that it holds."""
    packed = np.zeros((len(images), *upload_shape(vision, tokens)), np.int32)
    for upload, image in zip(packed, images, strict=True):
        if image:
            patches = image.picture.patches()
            upload[0, :2], upload[1 : 1 + len(patches)] = image.picture.grid, patches.view(np.int32)
    return packed.reshape(-1, vision.patch_width)


def pack_spans(spans: Sequence[ImageSpan | None]) -> np.ndarray:
    return np.array([span[1:] if span else (0, 0, 0) for span in spans], np.int32).ravel()


def encode(tower: Tower, held: Held, packed: Int[Array, "rows width"], *, kernels: Kernels) -> tuple[Held]:
    """Runs the vision tower on one image, and keeps its vectors in `held`."""
    grid = packed[0, :2]
    vectors = tower(jax.lax.bitcast_convert_type(packed[1:], jnp.float32), grid, kernels)
    kept = jnp.where(grid[0] > 0, vectors, held[: len(vectors)])
    return (jax.lax.dynamic_update_slice_in_dim(held, kept, 0, 0),)  # as in `forward`, not `.at[:n].set`


def place(vectors: Float[Array, "max_tokens hidden"], held: Held, packed: Int[Array, "3"]) -> tuple[Array]:
    """Copies a span of the held image into `vectors`: the last step's results, which nothing reads now."""
    first, length, at = packed
    offsets = jnp.arange(len(vectors)) - at
    inside = (offsets >= 0) & (offsets < length)
    return (jnp.where(inside[:, None], jnp.take(held, first + offsets, axis=0, mode="clip"), vectors),)
