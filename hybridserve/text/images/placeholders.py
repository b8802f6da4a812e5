"""Matches a prompt's images to its placeholder tokens, and gives each image its run of tokens."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from hybridserve.cache.allocation import SnapshotHints
from hybridserve.cache.tree import stand_in
from hybridserve.errors import ContextLengthError
from hybridserve.runner.batch import PlacedImage
from hybridserve.text.images.preprocessing import Preprocessing, ResizedImage
from hybridserve.utils import checks
from hybridserve.utils.cancellation import checkpoint

if TYPE_CHECKING:
    from hybridserve.models.config import VisionConfig


class ExpandedPrompt(NamedTuple):
    tokens: list[int]
    images: tuple[PlacedImage, ...]
    hints: SnapshotHints


@dataclasses.dataclass(frozen=True)
class ImageInputs:
    """A checkpoint's settings for images in prompts."""

    preprocessing: Preprocessing
    placeholder: int
    max_tokens: int
    """The most tokens in one image."""

    @classmethod
    def read(cls, folder: Path, vision: "VisionConfig", max_tokens: int) -> Self:
        published = Preprocessing.read(folder, vision.patch_size, vision.merge_size, vision.frames)
        max_pixels = min(published.max_pixels, max_tokens * (vision.patch_size * vision.merge_size) ** 2)
        min_pixels = min(published.min_pixels, max_pixels)
        limited = dataclasses.replace(published, min_pixels=min_pixels, max_pixels=max_pixels)
        return cls(limited, vision.placeholder, max_tokens)

    def expand(
        self, tokens: list[int], sources: list[Any], hints: SnapshotHints, context: int
    ) -> ExpandedPrompt:
        """Gives each image all its placeholders. The prompt may have one for each, or all of them already."""
        places = [at for at, token in enumerate(tokens) if token == self.placeholder]
        if len(places) < len(sources):
            raise self._mismatch(len(places), len(sources))
        resized = self._resize_all(sources, context)
        one_each = len(places) == len(resized)
        if not one_each and len(places) != sum(image.tokens for image in resized):
            raise self._mismatch(len(places), len(sources))

        expanded: list[int] = []
        images, gains, read, used = [], {}, 0, 0
        for image in resized:
            first, given = places[used], 1 if one_each else image.tokens
            if places[used + given - 1] != first + given - 1:
                raise self._mismatch(len(places), len(sources))
            expanded += tokens[read:first]
            images.append(self._placed(image, len(expanded)))
            expanded += [self.placeholder] * image.tokens
            gains[first], read, used = image.tokens - given, first + given, used + given
        hints = hints.moved(lambda at: at + sum(gain for place, gain in gains.items() if place < at))
        return ExpandedPrompt(expanded + tokens[read:], tuple(images), hints)

    def reader(self, context: int) -> Callable[[Any], Any | None]:
        """Returns a function that resizes one chat's images for `expand`, and gives None for a bad one."""
        total = 0

        def read(source: Any) -> Any | None:
            nonlocal total
            if total >= context:  # `expand` will refuse the chat, so memory need not grow
                return source
            checkpoint()
            try:
                image = self.preprocessing(source)
            except ValueError:
                return None
            if image.tokens > self.max_tokens:
                return None
            total += image.tokens
            return image

        return read

    def _resize_all(self, sources: list[Any], context: int) -> list[ResizedImage]:
        """Decodes and resizes the images, stopping once they overflow the context, so memory is bounded."""
        resized, total = [], 0
        for number, source in enumerate(sources, 1):
            checkpoint()
            try:
                image = source if isinstance(source, ResizedImage) else self.preprocessing(source)
            except ValueError as error:
                if len(sources) == 1:
                    raise
                raise ValueError(f"In image {number} of {len(sources)}: {error}") from error
            if (total := total + image.tokens) >= context:
                raise ContextLengthError(
                    f"The prompt's images take at least {total:,} tokens, which leaves no room for a reply "
                    f"in a context of {context:,}; send fewer or smaller ones, or lower max_image_tokens.",
                    total,
                    context,
                )
            if image.tokens > self.max_tokens:
                raise ValueError(
                    f"An image of this shape takes {image.tokens:,} tokens, "
                    f"and max_image_tokens is {self.max_tokens:,}."
                )
            resized.append(image)
        return resized

    def _placed(self, image: ResizedImage, start: int) -> PlacedImage:
        settings = self.preprocessing
        rows, columns = (patches // settings.merge_size for patches in image.grid)
        # No other part of a stored key covers how the pixels are normalised.
        digest = hashlib.sha256(image.digest + repr((settings.mean, settings.std)).encode()).digest()
        return PlacedImage(start, rows, columns, self.placeholder, stand_in(digest), image)

    def _mismatch(self, placeholders: int, images: int) -> ValueError:
        return ValueError(
            f"The prompt has {placeholders:,} image placeholder{'s' * (placeholders != 1)} (token id "
            f"{self.placeholder}) for {images:,} image{'s' * (images != 1)}, and each image needs one."
        )


def images_in(multi_modal_data: Any) -> list[Any]:
    """Checks a prompt's `multi_modal_data`, and returns its images."""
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
