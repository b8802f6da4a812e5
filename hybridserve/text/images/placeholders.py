"""Puts a prompt's images in the places that its placeholder tokens keep for them."""

import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from hybridserve.cache.allocation import SnapshotHints
from hybridserve.cache.tree import stand_in
from hybridserve.errors import ContextLengthError
from hybridserve.runner.batch import PlacedImage
from hybridserve.text.images.decoding import as_image
from hybridserve.text.images.preprocessing import Picture, Preprocessing
from hybridserve.utils import checks

if TYPE_CHECKING:
    from hybridserve.models.config import VisionConfig


class Expanded(NamedTuple):
    tokens: list[int]
    images: tuple[PlacedImage, ...]
    hints: SnapshotHints


@dataclasses.dataclass(frozen=True)
class ImageInputs:
    preprocessing: Preprocessing
    placeholder: int
    most_tokens: int
    """In one image."""

    @classmethod
    def read(cls, folder: Path, vision: "VisionConfig", most_tokens: int) -> Self:
        own = Preprocessing.read(folder, vision.patch_size, vision.merge_size, vision.frames)
        most = min(own.max_pixels, most_tokens * (vision.patch_size * vision.merge_size) ** 2)
        limited = dataclasses.replace(own, min_pixels=min(own.min_pixels, most), max_pixels=most)
        return cls(limited, vision.placeholder, most_tokens)

    def expand(self, tokens: list[int], sources: list[Any], hints: SnapshotHints, context: int) -> Expanded:
        """Each image has one placeholder, or each has all of its own, as in an output's prompt."""
        places = [at for at, token in enumerate(tokens) if token == self.placeholder]
        if len(places) < len(sources):
            raise self._mismatch(len(places), len(sources))
        pictures = self._pictures(sources, context)
        one_each = len(places) == len(pictures)
        if not one_each and len(places) != sum(picture.tokens for picture in pictures):
            raise self._mismatch(len(places), len(sources))

        expanded: list[int] = []
        images, gains, read, used = [], {}, 0, 0
        for picture in pictures:
            first, given = places[used], 1 if one_each else picture.tokens
            if places[used + given - 1] != first + given - 1:
                raise self._mismatch(len(places), len(sources))
            expanded += tokens[read:first]
            images.append(self._placed(picture, len(expanded)))
            expanded += [self.placeholder] * picture.tokens
            gains[first], read, used = picture.tokens - given, first + given, used + given
        moved = (
            at and at + sum(gain for place, gain in gains.items() if place < at)
            for at in dataclasses.astuple(hints)
        )
        return Expanded(expanded + tokens[read:], tuple(images), SnapshotHints(*moved))

    def _pictures(self, sources: list[Any], context: int) -> list[Picture]:
        """It stops at the first that is too much, so that a request cannot fill memory with the rest."""
        pictures, total = [], 0
        for number, source in enumerate(sources, 1):
            try:
                picture = self.preprocessing(as_image(source))
            except ValueError as error:
                if len(sources) == 1:
                    raise
                raise ValueError(f"In image {number} of {len(sources)}: {error}") from error
            if (total := total + picture.tokens) >= context:
                raise ContextLengthError(
                    f"The prompt's images take at least {total:,} tokens, which leaves no room for a reply "
                    f"in a context of {context:,}; send fewer or smaller ones, or lower max_image_tokens."
                )
            if picture.tokens > self.most_tokens:
                raise ValueError(
                    f"An image of this shape takes {picture.tokens:,} tokens, "
                    f"and max_image_tokens is {self.most_tokens:,}."
                )
            pictures.append(picture)
        return pictures

    def _placed(self, picture: Picture, start: int) -> PlacedImage:
        how = self.preprocessing
        rows, columns = (patches // how.merge_size for patches in picture.grid)
        # No other part of a stored key covers how the pixels are normalised.
        digest = hashlib.sha256(picture.digest + repr((how.mean, how.std)).encode()).digest()
        return PlacedImage(start, rows, columns, self.placeholder, stand_in(digest), picture)

    def _mismatch(self, placeholders: int, images: int) -> ValueError:
        return ValueError(
            f"The prompt has {placeholders:,} image placeholder{'s' * (placeholders != 1)} (token id "
            f"{self.placeholder}) for {images:,} image{'s' * (images != 1)}, and each image needs one."
        )


def images_in(multi_modal_data: Any) -> list[Any]:
    if multi_modal_data is None:
        return []
    if not isinstance(multi_modal_data, Mapping):
        raise ValueError('multi_modal_data must be a dict, such as {"image": image}.')
    for kind in "video", "audio":
        if kind in multi_modal_data:
            raise ValueError(f"multi_modal_data has {kind}, which is not supported; only images are.")
    checks.known_names("multi_modal_data field", multi_modal_data, ("image",))
    given = multi_modal_data.get("image", [])
    return list(given) if isinstance(given, list | tuple) else [given]
