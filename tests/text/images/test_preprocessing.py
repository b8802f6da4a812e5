"""Patches are transformers', to the bit."""

import json

import pytest
from PIL import Image

from hybridserve.text.images.preprocessing import Preprocessing
from scripts.fixtures.record_patches import IMAGES, RECORD, SETTINGS, pattern, summary

ODD = SETTINGS["odd"]


def read(folder, sizes=ODD, **files):
    for name, settings in files.items():
        (folder / f"{name}.json").write_text(settings if isinstance(settings, str) else json.dumps(settings))
    return Preprocessing.read(folder, sizes["patch_size"], sizes["merge_size"], sizes["temporal_patch_size"])


@pytest.mark.parametrize("name", SETTINGS)
def test_patches_are_those_of_transformers(tmp_path, name):
    preprocessing = read(tmp_path, SETTINGS[name], preprocessor_config=SETTINGS[name])
    for case, recorded in zip(IMAGES, json.loads(RECORD.read_text())[name], strict=True):
        picture = preprocessing(pattern(*case))
        assert summary(picture.patches(), picture.grid) == recorded, case
        assert picture.tokens * preprocessing.merge_size**2 == len(picture.patches())


def test_settings_come_from_the_processor_then_the_preprocessor_then_the_published_values(tmp_path):
    published = SETTINGS["published"]
    assert read(tmp_path, published) == read(tmp_path, published, preprocessor_config=published)
    assert read(tmp_path, preprocessor_config=ODD, processor_config={"other": 1}).max_pixels == 9000
    assert read(tmp_path, processor_config={"image_processor": ODD | {"max_pixels": 999}}).max_pixels == 999


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (ODD | {"patch_size": 14}, "patch_size must be 4"),
        (ODD | {"do_normalize": False}, "do_normalize"),
        (ODD | {"resample": 2}, "resample"),
        (ODD | {"image_std": [1, 0, 1]}, "image_std"),
        (ODD | {"image_mean": None}, "image_mean"),
        (ODD | {"max_pixels": 899}, "max_pixels"),
        ("[1]", "list"),
        ("{", "line 1"),
    ],
)
def test_settings_that_would_not_be_followed_are_refused(tmp_path, settings, cause):
    with pytest.raises(ValueError, match=f"settings in {tmp_path} cannot be used .*{cause}"):
        read(tmp_path, preprocessor_config=settings)


def test_the_digest_covers_every_pixel_and_the_shape(tmp_path):
    preprocessing = read(tmp_path, preprocessor_config=ODD)
    wide, again, dotted, tall = (Image.new("RGB", size) for size in [(48, 36)] * 3 + [(36, 48)])
    dotted.putpixel((47, 35), (0, 0, 1))
    assert preprocessing(wide).digest == preprocessing(again).digest
    assert len({preprocessing(image).digest for image in (wide, dotted, tall)}) == 3


def test_a_sliver_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"201 by 1 pixels.* 200 times"):
        read(tmp_path)(Image.new("RGB", (201, 1)))
