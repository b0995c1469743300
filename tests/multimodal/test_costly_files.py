"""A small file that decodes to something huge costs only a worker."""

from queue import SimpleQueue

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from baton.checkpoint.config import ModelConfig
from baton.core.errors import MediaError
from baton.core.request import MediaItem, Tile
from baton.multimodal import images
from baton.multimodal.preprocess_pool import PreprocessPool
from baton.sandbox.protocol import CallBudget
from tests.support.multimodal import saved, video, write_vision_model


@pytest.fixture(scope="module")
def tall_image():
    return saved(Image.new("1", (1, 8_000_000)), "PNG")


def test_a_side_has_a_limit(tall_image):
    with pytest.raises(MediaError, match="1 x 8,000,000 pixels; a side may have 65,535"):
        images.measure(tall_image, 1 << 26)


@pytest.mark.model
def test_a_node_refuses_a_file_that_needs_too_much_memory(tmp_path, tall_image, monkeypatch):
    monkeypatch.setattr("baton.multimodal.preprocess_pool.IMAGE_BUDGET", CallBudget(60, 32 << 20))
    pool = PreprocessPool(ModelConfig.read(write_vision_model(tmp_path)))
    results, outcomes = SimpleQueue(), []
    for data in (tall_image, saved(Image.new("RGB", (9, 9), "red"), "PNG")):
        pool.start(
            MediaItem(b"", 0, 0, (Tile(4, 4, 32, 32),)), data, lambda *outcome: results.put(outcome)
        )
        outcomes.append(results.get())
    assert outcomes == [
        ((), "its decoder ran past the limit of 32 MiB of memory"),
        ((b"\xff\0\0" * 32 * 32,), None),
    ]


@pytest.mark.model
def test_a_workers_budget_grows_with_the_tiles(tmp_path, monkeypatch):
    """These are Qwen2.5-VL's tiles for 32 frames of 720p, which take 86 MiB."""
    monkeypatch.setattr("baton.multimodal.preprocess_pool.VIDEO_BUDGET", CallBudget(60, 64 << 20))
    pool, results = PreprocessPool(ModelConfig.read(write_vision_model(tmp_path))), SimpleQueue()
    item = MediaItem(b"", 0, 0, (Tile(26, 46, 728, 1288, 2),) * 16, (0,) * 32, (0.0,) * 32)
    data = video([Image.new("RGB", (1288, 728), "red")], 1)
    pool.start(item, data, lambda *outcome: results.put(outcome))
    pixels, error = results.get()
    assert (len(pixels), error) == (16, None)
    assert all(each == b"\xff\0\0" * 2 * 728 * 1288 for each in pixels)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_read_in_strips_has_the_same_pixels(monkeypatch, orientation):
    monkeypatch.setattr(images, "_MAX_PIXELS_AT_ONCE", 0)
    monkeypatch.setattr(images, "_STRIP_PIXELS", 500)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (53, 71, 4), np.uint8))
    (exif := image.getexif())[ExifTags.Base.Orientation] = orientation
    upright = ImageOps.exif_transpose(image)
    on_white = Image.composite(
        upright.convert("RGB"), Image.new("RGB", upright.size, "white"), upright
    )
    data = saved(image, "PNG", exif=exif)
    read, size = images.read(data, lambda *_: (20, 30), Image.Resampling.LANCZOS)
    assert size == upright.size
    assert read.tobytes() == on_white.resize((20, 30), Image.Resampling.LANCZOS).tobytes()
