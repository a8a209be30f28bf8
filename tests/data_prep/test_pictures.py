"""Ready-made frames are stored as a viewer shows them."""

import io

import numpy as np
import pytest
from PIL import Image, ImageCms

from data_prep.pictures import shown_image

RAMP = np.linspace(0, 1, 256)[None].repeat(4, 0)


def shown(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return np.asarray(shown_image(Image.open(file)), int)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (np.uint16(RAMP * 65535), "PNG"),
        ((RAMP * 65535).astype(">u2"), "TIFF"),
        (np.int32(RAMP * 65535), "TIFF"),
        (np.float32(RAMP), "TIFF"),
    ],
)
def test_a_deep_grey_ramp_stays_a_ramp(values, kind):
    assert shown(Image.fromarray(values), kind)[..., 1] == pytest.approx(255 * RAMP, abs=1)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("ink", [0, 255])
def test_text_on_nothing_stays_visible(mode, ink):
    pixels = np.full((2, 2, 4), ink, np.uint8)
    pixels[..., 3] = [[255, 0], [0, 0]]
    found = shown(Image.fromarray(pixels).convert(mode))
    assert found[0, :, 0] == pytest.approx([ink, 255 - ink], abs=4)


def test_a_colour_profile_is_obeyed():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    red = Image.new("RGB", (2, 2), "red")
    assert shown(red, icc_profile=swapped)[0, 0] == pytest.approx([0, 0, 255], abs=2)
    assert shown(red, icc_profile=b"damaged")[0, 0].tolist() == [255, 0, 0]
