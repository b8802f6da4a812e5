"""Decodes a user's image to upright RGB. A bad one raises ValueError."""

import base64
import contextlib
import io
import urllib.parse
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image

FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP"
"""The accepted formats. Pillow reads dozens more, some of them by running other programs."""
MAX_PIXELS = 8192 * 8192
"""The limit before resizing, since a file of a few kilobytes can decode to gigabytes."""

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""The turn for each EXIF orientation. `ImageOps.exif_transpose` would fail on odd values of other tags."""


def as_image(source: Any) -> Image.Image:
    """Decodes a PIL image, a file's bytes or a data: URL. An animation gives its first frame."""
    if isinstance(source, str):
        source = _bytes_of(source)
    if not isinstance(source, Image.Image | bytes | bytearray):
        raise ValueError(f"An image must be a PIL image, bytes or a data: URL, not {type(source).__name__}.")
    with _as_value_errors():
        image = source if isinstance(source, Image.Image) else Image.open(io.BytesIO(source), formats=FORMATS)
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ValueError(
            f"The image is {image.width:,} by {image.height:,} pixels; it may have 1 to {MAX_PIXELS:,}."
        )
    if image.mode == "F":
        raise ValueError("The image has floating-point pixels, whose range is unknown; convert it to RGB.")
    with _as_value_errors():
        image.load()
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        if turn is None and image.mode == "RGB" and not image.has_transparency_data:
            return image
        upright = _in_rgb(image) if turn is None else _in_rgb(image).transpose(turn)
    upright.info = {}  # or a second call would turn it again
    return upright


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def _bytes_of(url: str) -> bytes:
    if not is_data_url(url):
        raise ValueError(
            "An image given as a string must be a data: URL, such as data:image/png;base64,iVBOR..."
        )
    header, comma, text = url.partition(",")
    if not comma or not header.lower().endswith(";base64"):
        raise ValueError('An image\'s data: URL must have ";base64," before its data.')
    # Encoders differ in wrapping lines, in padding, and in the last two letters of their alphabet.
    letters = "".join(urllib.parse.unquote(text).split()).rstrip("=")
    try:
        return base64.b64decode(letters + "=" * (-len(letters) % 4), altchars="-_", validate=True)
    except ValueError as error:
        raise ValueError(f"The image's data: URL is not valid base64 ({error}).") from None


@contextlib.contextmanager
def _as_value_errors() -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError:
        formats = ", ".join(FORMATS)
        raise ValueError(f"The image is none of {formats}, or its header is damaged.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(f"The image has too many pixels; it may have 1 to {MAX_PIXELS:,}.") from None
    except Exception as error:  # each of Pillow's decoders fails in ways of its own
        raise ValueError(f"The image cannot be decoded ({str(error).rstrip('.')}).") from error


def _in_rgb(image: Image.Image) -> Image.Image:
    """Returns an RGB copy, with transparent pixels on white."""
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255 rather than scale
        levels = np.asarray(image)
        grey = (levels.clip(0, 0xFFFF) >> 8).astype(np.uint8)
        grey[levels == image.info.get("transparency", -1)] = 255
        return Image.fromarray(grey).convert("RGB")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    return image.convert("RGB")
