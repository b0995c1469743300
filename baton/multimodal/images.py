"""Decodes an image file as a viewer would show it: upright, in sRGB, and on white."""

import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO

import numpy as np
from PIL import AvifImagePlugin, ExifTags, Image, ImageCms, UnidentifiedImageError

from baton.core.errors import MediaError

# Pillow knows many more, and runs another program for some of them.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")
# What undoes each EXIF orientation. `ImageOps.exif_transpose` would also write the other tags back,
# and fails on any that a camera gave an unusual type.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)  # those that swap width and height
_BOTTOM_FIRST = (3, 4, 7, 8)  # those whose top row is stored last
MAX_SIDE = 65_535  # JPEG's own limit. Decoding and scaling cost by the row, as well as by the pixel
_MAX_PIXELS_AT_ONCE = 1 << 24  # a larger image is converted in strips: each step makes a copy
_STRIP_PIXELS = 1 << 21
_JPEG_END = b"\xff\xd9"
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_PNG_SIGNATURE_BYTES = 8
_PNG_CHUNK_BYTES = 12  # its size, its kind and its checksum


def load_decoders() -> None:
    """Loads the decoders before workers fork, so that they do not count against a budget."""
    Image.init()
    AvifImagePlugin.DEFAULT_MAX_THREADS = 1


def measure(data: bytes, max_pixels: int) -> tuple[int, int]:
    """Returns the upright width and height. It decodes a file that may not be whole."""
    with _open(data) as image:
        check_pixels(*image.size, max_pixels)
        size = stored = image.size
        if _ends_after_its_pixels(image, data):
            return size[::-1] if _orientation(image) in _SIDEWAYS else size
        if not image.draft(None, (1, 1)):  # a JPEG can be decoded at an eighth of its size
            image.load()
            size = image.size  # a TIFF turns itself upright as it loads
        image.load()
        return (stored[1], stored[0]) if _orientation(image) in _SIDEWAYS else size


def _ends_after_its_pixels(image: Image.Image, data: bytes) -> bool:
    """Whether it is a JPEG or a PNG that is plainly whole, and has all its tags in its header."""
    if image.format == "JPEG":
        return data.endswith(_JPEG_END)
    if image.format != "PNG" or not data.endswith(_PNG_END):
        return False
    view, at, has_pixels = memoryview(data), _PNG_SIGNATURE_BYTES, False
    while at + _PNG_CHUNK_BYTES <= len(data) - len(_PNG_END):
        size, kind = struct.unpack_from(">I4s", data, at)
        end = at + _PNG_CHUNK_BYTES + size
        is_sound = zlib.crc32(view[at + 4 : end - 4]).to_bytes(4) == data[end - 4 : end]
        if not is_sound or (has_pixels and kind != b"IDAT"):
            return False
        at, has_pixels = end, kind == b"IDAT"
    return has_pixels and at == len(data) - len(_PNG_END)


def read(
    data: bytes, fit: Callable[[int, int], tuple[int, int]], resample: Image.Resampling
) -> tuple[Image.Image, tuple[int, int]]:
    """Returns the image scaled to `fit(width, height)`, and its original width and height.

    An animation gives its first frame.
    """
    with _open(data) as stored:
        stored.load()
        orientation = _orientation(stored)
        width, height = stored.size[::-1] if orientation in _SIDEWAYS else stored.size
        size, profile = fit(width, height), stored.info.get("icc_profile")
        if width * height <= _MAX_PIXELS_AT_ONCE:
            image = _to_upright_rgb(stored, orientation, profile)
        else:  # Pillow scales rows and then columns, so this gives the same pixels
            image, rows = Image.new("RGB", (size[0], height)), max(_STRIP_PIXELS // width, 1)
            for top in range(0, height, rows):
                part = _crop_upright_rows(stored, orientation, top, min(top + rows, height))
                strip = _to_upright_rgb(part, orientation, profile)
                image.paste(strip.resize((size[0], strip.height), resample), (0, top))
        if image is not stored:
            stored.close()
        return image.resize(size, resample), (width, height)


def _crop_upright_rows(stored: Image.Image, orientation: int, top: int, bottom: int) -> Image.Image:
    """Returns the part of the stored image that becomes these rows once it is upright."""
    is_sideways = orientation in _SIDEWAYS
    if orientation in _BOTTOM_FIRST:
        length = stored.width if is_sideways else stored.height
        top, bottom = length - bottom, length - top
    box = (top, 0, bottom, stored.height) if is_sideways else (0, top, stored.width, bottom)
    return stored.crop(box)


def _to_upright_rgb(stored: Image.Image, orientation: int, profile: bytes | None) -> Image.Image:
    transpose = _TRANSPOSES.get(orientation)
    image = _to_8_bits(stored if transpose is None else stored.transpose(transpose))
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    colours = _to_srgb(image, profile)
    if alpha is None:
        return colours
    return Image.composite(colours, Image.new("RGB", image.size, "white"), alpha)


def check_pixels(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise MediaError(f"it has {width:,} x {height:,} pixels; --max-pixels is {max_pixels:,}")
    if max(width, height) > MAX_SIDE:
        raise MediaError(f"it has {width:,} x {height:,} pixels; a side may have {MAX_SIDE:,}")


@contextmanager
def _open(data: bytes) -> Iterator[Image.Image]:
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
    try:  # PNG's own method would decode the image, to look for tags after the pixels
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):  # viewers ignore broken tags too
        return 1


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit and float greys to 8 bits, where Pillow's own conversion would clip them."""
    if not image.mode.startswith(("I", "F")):
        return image
    white = 1.0 if image.mode == "F" else 65535.0
    levels = np.nan_to_num(np.asarray(image, np.float32))
    if (transparent_level := image.info.get("transparency")) is not None:
        levels[levels == transparent_level] = white
    return Image.fromarray((levels.clip(0, white) * (255 / white)).round().astype(np.uint8))


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode not in ("CMYK", "RGB"):
        image = image.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError, OSError):  # viewers ignore a bad profile too
            source = ImageCms.ImageCmsProfile(BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(source):
                srgb = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGB")
