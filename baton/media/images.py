"""Reads an image file as a person would see it: upright, in sRGB, and on white."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from baton.core.errors import MediaError

# Pillow knows many more, and runs another program for some of them.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")
# What undoes each EXIF orientation. `ImageOps.exif_transpose` would also write the other tags back,
# and fails on any that a camera gave an unusual type.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)  # those that swap width and height


def measure(data: bytes, max_pixels: int) -> tuple[int, int]:
    """The width and height that `read` will give. It decodes, to find out if the file is whole."""
    with _opened(data) as image:
        check_pixels(*image.size, max_pixels)
        size = stored = image.size
        if not image.draft(None, (1, 1)):  # a JPEG can be decoded at an eighth of its size
            image.load()
            size = image.size  # a TIFF turns itself upright as it loads
        image.load()
        return (stored[1], stored[0]) if _orientation(image) in _SIDEWAYS else size


def read(data: bytes) -> Image.Image:
    """Of an animation, the first frame."""
    with _opened(data) as stored:
        stored.load()
        turn = _TURNS.get(_orientation(stored))
        image = _in_8_bits(stored if turn is None else stored.transpose(turn))
        alpha = None
        if image.has_transparency_data:
            image = image.convert("RGBA")
            alpha = image.getchannel("A")
        colours = _in_srgb(image, stored.info.get("icc_profile"))
        if alpha is None:
            return colours
        return Image.composite(colours, Image.new("RGB", image.size, "white"), alpha)


def check_pixels(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise MediaError(f"it has {width:,} x {height:,} pixels; --max-pixels is {max_pixels:,}")


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(BytesIO(data), formats=FORMATS) as image:
            yield image
    except MediaError:
        raise
    except UnidentifiedImageError as error:
        raise MediaError(f"it is not an image in any of {', '.join(FORMATS)}") from error
    except Image.DecompressionBombError as error:
        raise MediaError("it has more pixels than --max-pixels can allow") from error
    except Exception as error:  # each decoder has errors of its own
        raise MediaError(f"the image is broken: {error}") from error


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):  # viewers ignore broken tags too
        return 1


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys, where it should scale them."""
    if not image.mode.startswith(("I", "F")):
        return image
    white = 1.0 if image.mode == "F" else 65535.0
    levels = np.nan_to_num(np.asarray(image, np.float32))
    if (hole := image.info.get("transparency")) is not None:
        levels[levels == hole] = white
    return Image.fromarray((levels.clip(0, white) * (255 / white)).round().astype(np.uint8))


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode != "CMYK":
        image = image.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError, OSError):  # viewers ignore a bad profile too
            source = ImageCms.ImageCmsProfile(BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(source):
                srgb = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGB")
