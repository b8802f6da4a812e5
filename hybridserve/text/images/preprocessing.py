"""Resizes an image to whole tokens and cuts it into patches, as transformers' Pillow back end does."""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from hybridserve.text.images.decoding import as_image
from hybridserve.utils import checks

_MAX_ASPECT_RATIO = 200
_RESCALE = 1 / 255

_PUBLISHED = {"min_pixels": 256**2, "max_pixels": 4096**2, "image_mean": 0.5, "image_std": 0.5}
"""The defaults, which every released checkpoint with this kind of tower has."""
_FIXED = {
    **dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True),
    "resample": int(Image.Resampling.BICUBIC),
    "rescale_factor": _RESCALE,
}


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """The image processor's settings. Calling it decodes and resizes an image."""

    patch_size: int
    merge_size: int
    """A token is a square of patches, with this many to a side."""
    temporal_patch_size: int
    """The tower reads this many frames at once, so a still image is repeated."""
    min_pixels: int
    max_pixels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def read(cls, folder: Path, patch_size: int, merge_size: int, frames: int) -> Self:
        """Reads the folder's settings, which must agree with the vision tower's sizes given here."""
        sizes = {"patch_size": patch_size, "merge_size": merge_size, "temporal_patch_size": frames}
        try:
            settings = _settings(Path(folder))
            for name, value in (_FIXED | sizes).items():
                checks.one_of(name, settings.get(name, value), [value])
            size = settings.get("size") or {}
            low = checks.integer("min_pixels", settings.get("min_pixels") or size.get("shortest_edge"), 1)
            high = checks.integer("max_pixels", settings.get("max_pixels") or size.get("longest_edge"), low)
            mean, std = _by_channel(settings, "image_mean", -math.inf), _by_channel(settings, "image_std", 0)
        except (OSError, ValueError, AttributeError) as error:  # the last, where an object should be
            cause = str(error).rstrip(".")
            raise ValueError(
                f"The image processor's settings in {folder} cannot be used ({cause})."
            ) from error
        return cls(patch_size, merge_size, frames, low, high, mean, std)

    def __call__(self, source: Any) -> "ResizedImage":
        image = as_image(source)
        height, width = self.size_for(image.height, image.width)
        return ResizedImage(np.asarray(image.resize((width, height), Image.Resampling.BICUBIC)), self)

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        """The nearest size in whole tokens, scaled if that has too few or too many pixels."""
        if max(height, width) > _MAX_ASPECT_RATIO * min(height, width):
            raise ValueError(
                f"The image is {width} by {height} pixels, "
                f"and one side may be at most {_MAX_ASPECT_RATIO} times the other."
            )
        unit = self.patch_size * self.merge_size
        rows, columns = (round(side / unit) for side in (height, width))
        if rows * columns * unit**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            rows, columns = (max(math.floor(side / shrink / unit), 1) for side in (height, width))
        elif rows * columns * unit**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            rows, columns = (math.ceil(side * grow / unit) for side in (height, width))
        return rows * unit, columns * unit


@dataclasses.dataclass(frozen=True, eq=False)
class ResizedImage:
    """An image at its final size. It is kept as bytes, since its patches are eight times as large."""

    pixels: np.ndarray = dataclasses.field(repr=False)
    """uint8 [height, width, 3]."""
    preprocessing: Preprocessing

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of patches."""
        height, width, _ = self.pixels.shape
        return height // self.preprocessing.patch_size, width // self.preprocessing.patch_size

    @property
    def tokens(self) -> int:
        return math.prod(self.grid) // self.preprocessing.merge_size**2

    @functools.cached_property
    def digest(self) -> bytes:
        hashed = hashlib.sha256(np.array(self.pixels.shape, "<u4").tobytes())
        hashed.update(np.ascontiguousarray(self.pixels).data)
        return hashed.digest()

    def patches(self) -> np.ndarray:
        """float32 [patches, channel * frame * row * column]. The patches of one token are consecutive."""
        settings, (rows, columns) = self.preprocessing, self.grid
        merge, side, frames = settings.merge_size, settings.patch_size, settings.temporal_patch_size
        blocks = self.pixels.reshape(rows // merge, merge, side, columns // merge, merge, side, 3)
        by_channel = blocks.transpose(6, 0, 3, 1, 4, 2, 5).reshape(3, rows * columns, 1, side * side)
        levels = (np.arange(256) * _RESCALE).astype(np.float32)
        patches: np.ndarray = np.empty((rows * columns, 3, frames, side * side), np.float32)
        for channel, (mean, std) in enumerate(zip(settings.mean, settings.std, strict=True)):
            patches[:, channel] = ((levels - np.float32(mean)) / np.float32(std))[by_channel[channel]]
        return patches.reshape(rows * columns, -1)


def _settings(folder: Path) -> Mapping[str, Any]:
    """Reads the image processor's config. As in transformers, processor_config.json comes first."""

    def read(name: str) -> Any:
        return json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}

    nested = read("processor_config.json").get("image_processor")
    return nested or read("preprocessor_config.json") or _PUBLISHED


def _by_channel(settings: Mapping[str, Any], name: str, above: float) -> tuple[float, ...]:
    given = settings.get(name)
    values = given if isinstance(given, list) and len(given) == 3 else [given] * 3
    return tuple(checks.number(name, value, above, above=True) for value in values)
