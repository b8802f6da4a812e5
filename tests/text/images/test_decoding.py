"""Files as cameras, editors and scanners save them become upright RGB, and broken ones a ValueError."""

import base64
import contextlib
import io
import random
import urllib.parse

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from hybridserve.text.images.decoding import FORMATS, as_image
from tests.pictures import PHOTO, PNG, claiming, data_url, file_of

ORANGE, WHITE = (255, 128, 0), (255, 255, 255)


def flat(mode, colour):
    image = Image.new(mode, (8, 8), colour)
    if mode == "P":
        image.putpalette([0, 0, 0, *ORANGE])
    return image


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright_once(kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = file_of(PHOTO, kind, exif=exif)
    opened = Image.open(io.BytesIO(file))
    for image in as_image(file), as_image(as_image(file)), as_image(opened):
        assert np.array_equal(image, ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    assert opened.size == PHOTO.size and opened.getexif()[ExifTags.Base.Orientation] == orientation


@pytest.mark.parametrize(
    ("mode", "stored", "kind", "options", "seen"),
    [
        ("RGB", ORANGE, "BMP", {}, ORANGE),
        ("RGB", ORANGE, "JPEG", {"progressive": True}, ORANGE),
        ("RGB", ORANGE, "MPO", {"save_all": True, "append_images": [flat("RGB", 0)]}, ORANGE),
        ("RGB", ORANGE, "GIF", {"save_all": True, "append_images": [flat("RGB", 0)]}, ORANGE),
        ("RGB", ORANGE, "PNG", {"transparency": ORANGE}, WHITE),
        ("RGBA", (0, 0, 0, 0), "WEBP", {"lossless": True}, WHITE),
        ("RGBA", (0, 0, 255, 51), "PNG", {}, (204, 204, 255)),
        ("LA", (0, 51), "PNG", {}, (204, 204, 204)),
        ("P", 1, "PNG", {}, ORANGE),
        ("P", 1, "GIF", {"transparency": 1}, WHITE),
        ("P", 1, "PNG", {"transparency": b"\xff\x00"}, WHITE),
        ("1", 1, "PNG", {}, WHITE),
        ("L", 100, "JPEG", {}, (100, 100, 100)),
        ("I;16", 100 * 257, "PNG", {}, (100, 100, 100)),
        ("I;16", 1000, "PNG", {"transparency": 1000}, WHITE),
        ("CMYK", (0, 127, 255, 0), "JPEG", {}, ORANGE),
    ],
)
def test_every_mode_shows_its_colour_on_white(mode, stored, kind, options, seen):
    image = as_image(file_of(flat(mode, stored), kind, **options))
    assert image.mode == "RGB"
    assert image.getpixel((4, 4)) == pytest.approx(seen, abs=2 if kind in ("JPEG", "MPO") else 0)


def test_a_data_url_may_be_wrapped_unpadded_quoted_or_in_the_other_alphabet():
    file = PNG + b"\0" * ((1 - len(PNG)) % 3)
    plain = base64.b64encode(file).decode()
    assert {"+", "/", "="} <= set(plain)
    others = base64.encodebytes(file).decode(), base64.urlsafe_b64encode(file).decode()
    for text in plain, plain.rstrip("="), urllib.parse.quote(plain), *others:
        assert np.array_equal(as_image(f"DATA:image/jpeg;name=a;base64,{text}"), PHOTO)


BAD = {
    "8,193 by 8,192 pixels": claiming(8193, 8192),
    "too many pixels": claiming(60_000, 60_000),
    "cannot be decoded .*truncated": PNG[: len(PNG) // 2],
    "cannot be decoded .*[Tt]runcated": file_of(PHOTO, "JPEG")[:-100],
    "none of JPEG, PNG": file_of(PHOTO, "TIFF"),
    "header is damaged": data_url(b""),
    "not valid base64": data_url(PNG) + "?",
    ";base64,": "data:image/svg+xml,<svg/>",
    "must be a data: URL": "photo.png",
    "not ndarray": np.asarray(PHOTO),
    "floating-point": flat("F", 0.5),
    "0 by 0": Image.new("RGB", (0, 0)),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_image_is_refused_with_its_cause(cause):
    with pytest.raises(ValueError, match=cause):
        as_image(BAD[cause])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FORMATS)
def test_no_damage_raises_anything_but_a_value_error(kind, monkeypatch):
    monkeypatch.setattr("hybridserve.text.images.decoding.MAX_PIXELS", 1 << 16)  # for speed
    exif, rng = Image.Exif(), random.Random(0)
    exif[ExifTags.Base.Orientation] = 6
    file = file_of(PHOTO, kind, exif=exif)
    for _ in range(150):
        damaged = bytearray(file)
        damaged[rng.randrange(100)] = rng.randrange(256)
        with contextlib.suppress(ValueError):
            assert as_image(damaged).mode == "RGB"
