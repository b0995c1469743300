"""Files as phones and editors save them, and the tiles that they become."""

import struct
import zlib
from io import BytesIO

import av
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from baton.checkpoint import hub
from baton.checkpoint.config import ModelConfig
from baton.checkpoint.tokenizer import Tokenizer
from baton.core.errors import MediaError
from baton.core.request import MediaItem
from baton.multimodal import images, videos
from baton.multimodal.registry import processor_for
from tests.support.multimodal import REAL_VISION_MODEL, noise, saved, video

RED, BLUE, WHITE = (200, 30, 30), (30, 30, 200), (255, 255, 255)


def unscaled(data):
    return images.read(data, lambda *size: size, Image.Resampling.NEAREST)[0]


def halves(left, right, mode="RGB"):
    image = Image.new(mode, (64, 32), left)
    image.paste(Image.new(mode, (32, 32), right), (32, 0))
    return image


def sideways(kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(halves(RED, BLUE).rotate(90, expand=True), kind, exif=exif)


def sideways_with_an_odd_tag():
    tags = [(ExifTags.Base.Orientation, 3, 1, b"\6"), (ExifTags.Base.XResolution, 2, 3, b"72")]
    table = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + table + bytes(4)
    return saved(halves(RED, BLUE).rotate(90, expand=True), "JPEG", exif=exif)


def indexed():
    image = halves(0, 1, "P")
    image.putpalette([*RED, *BLUE])
    return image


def swapped_primaries():
    """A colour profile in which the first channel is blue, and the last is red."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace("sRGB".encode("utf-16-be"), "Swap".encode("utf-16-be"))
    return profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


FILES = {
    **{f"sideways {k}": (sideways(k), RED, BLUE) for k in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF")},
    "a tag of the wrong type": (sideways_with_an_odd_tag(), RED, BLUE),
    "broken tags": (saved(halves(RED, BLUE), exif=b"nonsense"), RED, BLUE),
    "alpha": (saved(halves((*RED, 255), (0, 0, 0, 0), "RGBA")), RED, WHITE),
    "grey and alpha": (saved(halves((0, 128), (0, 0), "LA")), (127,) * 3, WHITE),
    "CMYK": (saved(halves(RED, BLUE).convert("CMYK"), "JPEG"), RED, BLUE),
    "palette": (saved(indexed(), "GIF"), RED, BLUE),
    "palette with a hole": (saved(indexed(), transparency=1), RED, WHITE),
    "16-bit": (saved(halves(0x4000, 0xC000, "I;16")), (64,) * 3, (192,) * 3),
    "16-bit with a hole": (saved(halves(0x4000, 0, "I;16"), transparency=0), (64,) * 3, WHITE),
    "a profile": (saved(halves(BLUE, RED), icc_profile=swapped_primaries()), RED, BLUE),
    "a broken profile": (saved(halves(RED, BLUE), icc_profile=b"nonsense"), RED, BLUE),
}


@pytest.mark.parametrize("name", FILES)
def test_an_image_is_read_as_a_person_sees_it(name):
    data, left, right = FILES[name]
    image = unscaled(data)
    assert image.size == images.measure(data, 2048) == (64, 32)
    assert image.getpixel((8, 16)) == pytest.approx(left, abs=6)
    assert image.getpixel((56, 16)) == pytest.approx(right, abs=6)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_undone_as_pillow_would(kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    wanted = ImageOps.exif_transpose(Image.open(BytesIO(saved(noise(0), exif=exif))))
    data = saved(noise(0), kind, exif=exif)
    assert images.measure(data, 2000) == wanted.size
    assert unscaled(data).tobytes() == wanted.tobytes()


def test_a_pngs_orientation_may_follow_its_pixels():
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    chunk, data = b"eXIf" + exif.tobytes()[6:], saved(noise(0))
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    data = data[:-12] + chunk + data[-12:]
    assert images.measure(data, 2000) == unscaled(data).size == (40, 50)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_whole_file_is_measured_without_decoding_it(kind, monkeypatch):
    data = saved(noise(0), kind)
    monkeypatch.delattr(Image, "_getdecoder")
    assert images.measure(data, 2000) == (50, 40)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"", "not an image"),
        (saved(noise(0), "EPS"), "not an image"),
        (saved(noise(0))[:-500], "broken"),
        (saved(noise(0), "JPEG")[:-500], "broken"),
        (saved(noise(0))[:500] + bytes(9) + saved(noise(0))[509:], "broken"),
        (saved(noise(0, 51, 40))[:100], "51 x 40 pixels; --max-pixels is 2,000"),
    ],
    ids=[
        "empty",
        "PostScript",
        "half a PNG",
        "half a JPEG",
        "a hole",
        "too large, by its header alone",
    ],
)
def test_a_bad_image_is_refused(data, complaint):
    with pytest.raises(MediaError, match=complaint):
        images.measure(data, 2000)


@pytest.mark.parametrize("size", [(640, 480), (1, 1), (301, 1203), (5000, 3), (1025, 513)])
@pytest.mark.model
def test_the_real_models_tokens_and_pixels_are_those_of_transformers(real_processor, size):
    processor, tokenizer, reference = real_processor
    image = noise(0, *size)
    wanted = reference(images=[image], text="<image>", return_tensors="np")
    layout = processor.image_layout(*size, True)
    text = layout.text.replace("<image>", "<image>" * layout.tiles[0].num_tokens)
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    assert token_ids == wanted["input_ids"][0].tolist()
    tiles = processor.preprocess(MediaItem(b"", 0, 0, layout.tiles), saved(image, "BMP"))
    pixels = np.frombuffer(b"".join(tiles), np.uint8).reshape(-1, 512, 512, 3)
    assert np.array_equal(
        pixels.transpose(0, 3, 1, 2), np.rint((wanted["pixel_values"][0] + 1) * 127.5)
    )


@pytest.fixture(scope="module")
def real_processor():
    from transformers import AutoProcessor

    folder = hub.fetch_metadata(REAL_VISION_MODEL, None)
    return (
        processor_for(ModelConfig.read(folder)),
        Tokenizer(folder),
        AutoProcessor.from_pretrained(folder),
    )


@pytest.mark.parametrize(
    ("kind", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("avi", "mpeg4")]
)
@pytest.mark.parametrize(("most", "wanted"), [(8, (2, 7, 12, 17)), (2, (5, 15))])
@pytest.mark.model
def test_a_video_gives_a_frame_a_second_up_to_the_limit(real_processor, kind, codec, most, wanted):
    greys = [Image.new("RGB", (64, 32), (12 * number,) * 3) for number in range(20)]
    data = video(greys, 5, kind, codec, "yuv420p")
    info = videos.measure(data, 2048)
    clip = real_processor[0].video_layout(info, most)
    assert clip.frames == wanted
    assert (info.width, info.height, info.fps, info.duration_s) == pytest.approx((64, 32, 5, 4))
    assert info.times_s == pytest.approx([n / 5 for n in range(20)])
    shown = [frame.getpixel((9, 9))[0] for frame in videos.read(data, clip.frames)]
    assert shown == pytest.approx([12 * number for number in wanted], abs=4)


def test_a_video_is_refused_for_its_size_its_length_or_its_container(monkeypatch):
    data = video([noise(0)] * 4, 1)
    with pytest.raises(MediaError, match="50 x 40 pixels"):
        videos.measure(data, 1999)
    with pytest.raises(MediaError, match="not a whole MP4"):
        videos.measure(video([noise(0)] * 4, 1, "nut"), 2000)
    monkeypatch.setattr(videos, "MAX_DECODED_PIXELS", 3 * 2000)
    with pytest.raises(MediaError, match="may have 3 frames"):
        videos.measure(data, 2000)


def test_a_video_that_was_cut_before_a_key_frame_still_has_a_last_frame():
    def cut(first, last):
        with av.open(file := BytesIO(), "w", "matroska") as container:
            options = {"x264-params": "keyint=5:scenecut=0:bframes=0"}
            stream = container.add_stream("libx264", 10, options, width=64, height=32)
            greys = (Image.new("RGB", (64, 32), (4 * number,) * 3) for number in range(last + 1))
            frames = [*map(av.VideoFrame.from_image, greys), None]
            container.mux([packet for each in frames for packet in stream.encode(each)][first:])
        return file.getvalue()

    data = cut(2, 49)
    assert videos.measure(data, 2048).num_frames == 48
    shown = [frame.getpixel((9, 9))[0] for frame in videos.read(data, [0, 47, 47])]
    assert shown == pytest.approx([4 * 5, 4 * 49, 4 * 49], abs=3)
    with pytest.raises(MediaError, match="ends early"):
        list(videos.read(cut(2, 9), [7]))
    with pytest.raises(MediaError, match="none of its frames"):
        videos.measure(cut(2, 4), 2048)


def test_a_videos_tags_may_be_in_any_encoding():
    data = video([noise(0)], 1, "avi")
    assert b"Lavf" in data
    assert videos.measure(data.replace(b"Lavf", "Café".encode("latin-1")), 2000).num_frames == 1


def test_a_video_is_turned_as_its_track_says():
    data = video([halves(RED, BLUE).rotate(90, expand=True)], 1)
    matrix = data.index(b"tkhd") + 44
    clockwise = struct.pack(">5i", 0, 1 << 16, 0, -1 << 16, 0)  # as a phone held upright writes
    data = data[:matrix] + clockwise + data[matrix + 20 :]
    frames = [frame.tobytes() for frame in videos.read(data, [0, 0])]
    assert frames == [halves(RED, BLUE).tobytes()] * 2
    assert videos.measure(data, 2048)[:2] == halves(RED, BLUE).size
