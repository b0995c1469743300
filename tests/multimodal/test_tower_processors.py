"""The processors of the families with towers give transformers' tokens, grids and pixels."""

import json
import re
import shutil
from io import BytesIO

import numpy as np
import pytest
import torch
from hypothesis import assume, example, given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps
from transformers import AutoVideoProcessor
from transformers.video_utils import VideoMetadata

from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError, MediaError, RequestError
from baton.multimodal import videos
from baton.multimodal.registry import processor_for
from baton.multimodal.videos import VideoInfo
from tests.support.checkpoints import VOCAB, write_tokenizer
from tests.support.multimodal import data_url, noise, saved, video
from tests.support.streams import Frontend
from tests.support.towers import (
    ERNIE,
    GEMMA_3,
    GEMMA_TILE_TOKENS,
    QWEN_2_5,
    QWEN_3,
    Clip,
    TowerReference,
    chat_body,
    needs_torchvision,
    pixel_range,
    write_processor,
)

pytestmark = pytest.mark.model

FAMILIES = {
    "qwen2_5_vl": ("Qwen2_5_VLForConditionalGeneration", QWEN_2_5),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", QWEN_3),
    "ernie4_5_vl_moe": ("Ernie4_5_VLMoeForConditionalGeneration", ERNIE),
    "gemma3": ("Gemma3ForConditionalGeneration", GEMMA_3),
}
GRIDS = [*FAMILIES][:3]
# The published settings. Qwen2.5-VL has no file for video, and ERNIE's are transformers' defaults.
PUBLISHED = {
    "qwen2_5_vl": ({"patch_size": 14, "min_pixels": 3136, "max_pixels": 12845056}, None),
    "qwen3_vl": (
        {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        | pixel_range(64, 16384, 32),
        {"patch_size": 16} | pixel_range(4, 24576, 32),
    ),
    "ernie4_5_vl_moe": ({"patch_size": 14}, {"draw_on_frames": False}),
}
SIDES = st.one_of(st.integers(1, 80), st.integers(1, 2000), st.integers(1, 20_000))


def write_files(folder, name, family=None):
    """Writes a checkpoint with no weights."""
    architecture, usual = FAMILIES[name]
    family = family or usual
    vision = {"patch_size": family.image.get("patch_size", 4), "image_size": 32}
    keys = {"architectures": [architecture], "model_type": name, "vision_config": vision}
    keys |= {"text_config": {"vocab_size": VOCAB}, "mm_tokens_per_image": GEMMA_TILE_TOKENS}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(keys))
    return write_processor(write_tokenizer(folder), family)


def write_published(folder, name, **video_options):
    (image, video), family = PUBLISHED[name], FAMILIES[name][1]
    image = image | {"image_processor_type": family.image["image_processor_type"]}
    if video_options or video:
        kind = {"video_processor_type": family.video["video_processor_type"]}
        video = (video or image) | kind | video_options
    return write_files(folder, name, family._replace(image=image, video=video))


def as_in_transformers(processor, item, pixels, name):
    """Returns an item's pixels, normalized, with a row for each patch."""
    config, rows = processor.config, []
    for tile, data in zip(item.tiles, pixels, strict=True):
        frames = np.frombuffer(data, np.uint8).reshape(-1, tile.height, tile.width, 3)
        frames = (frames / 255 - config.image_mean) / config.image_std
        if name == "gemma3":
            return torch.tensor(frames).permute(0, 3, 1, 2).float()
        if name.startswith("qwen") and len(frames) == 1:
            frames = frames.repeat(2, 0)
        squares = frames.reshape(len(frames), tile.rows, 2, 4, tile.columns, 2, 4, 3)
        if name.startswith("qwen"):  # a patch has both frames
            rows.append(squares.transpose(1, 4, 2, 5, 7, 0, 3, 6).reshape(-1, 96))
        else:
            rows.append(squares.transpose(0, 1, 4, 2, 5, 7, 3, 6).reshape(-1, 48))
    return torch.tensor(np.concatenate(rows)).float()


def prepare(folder, *parts, **settings):
    """Returns the prompt, and each item with its pixels."""
    prepared = Frontend(folder, **settings).prepare(chat_body(*parts))
    [request], processor = prepared.requests, processor_for(ModelConfig.read(folder))
    pixels = [processor.preprocess(item, prepared.files[item.digest]) for item in request.media]
    return list(request.token_ids), [
        (processor, *each) for each in zip(request.media, pixels, strict=True)
    ]


@pytest.mark.parametrize("name", FAMILIES)
def test_images_of_every_kind_in_one_prompt(tmp_path, name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    transparent = noise(5).convert("RGBA")
    transparent.putalpha(noise(6).getchannel("R"))
    files = [saved(noise(1, 1, 1)), saved(noise(2, 5, 700)), saved(noise(3, 2500, 1900), "BMP")]
    files += [saved(noise(4, 90, 30), "JPEG", exif=exif), saved(transparent)]
    # Baton shows what is transparent on white. Most of transformers' processors drop the alpha.
    shown = [ImageOps.exif_transpose(Image.open(BytesIO(each))) for each in files[:-1]]
    shown.append(Image.composite(transparent, Image.new("RGB", (50, 40), "white"), transparent))

    folder = write_files(tmp_path, name)
    parts = ({"type": "image_url", "image_url": {"url": data_url(each)}} for each in files)
    prompt, items = prepare(folder, "a\n", *parts, "\nb")
    theirs = TowerReference(folder).inputs("a\n", *(each.convert("RGB") for each in shown), "\nb")
    assert prompt == theirs["input_ids"][0].tolist()
    ours = torch.cat([as_in_transformers(*each, name) for each in items])
    torch.testing.assert_close(ours, theirs["pixel_values"], rtol=0, atol=1e-5)
    if name != "gemma3":
        grids = [[1, 2 * item.tiles[0].rows, 2 * item.tiles[0].columns] for _, item, _ in items]
        assert grids == theirs["image_grid_thw"].tolist()


@pytest.mark.parametrize("is_published", [True, False], ids=["published", "tiny"])
@pytest.mark.parametrize("name", GRIDS)
def test_an_image_of_any_size_has_transformers_count_of_tokens(tmp_path, name, is_published):
    folder = (write_published if is_published else write_files)(tmp_path, name)
    ours, theirs = processor_for(ModelConfig.read(folder)), TowerReference(folder).images

    @given(SIDES, SIDES)
    @example(1024, 1024)
    @example(200, 1)
    @example(201, 1)
    @example(42, 70)  # halves, which round to even
    def check(width, height):
        try:
            patches = theirs.get_number_of_image_patches(height, width, {})
        except ValueError:
            with pytest.raises(MediaError, match="200 times"):
                ours.image_layout(width, height, True)
            return
        [tile] = ours.image_layout(width, height, True).tiles
        assert tile.num_tokens * 4 == patches
        assert tile.num_tokens <= ours.max_tile_tokens

    check()


def test_low_detail_has_at_most_the_pixels_of_512_by_512(tmp_path):
    processor = processor_for(ModelConfig.read(write_published(tmp_path, "qwen3_vl")))
    [tile] = processor.image_layout(4000, 1000, in_detail=False).tiles
    assert (tile.width, tile.height) == (1024, 256)


@needs_torchvision
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_vl", {}),
        ("qwen3_vl", {"cap_pixels_per_frame": True, "fps": 0.7, "max_frames": 51}),
        ("qwen2_5_vl", {"do_sample_frames": True, "fps": 2, "max_frames": 51}),
        ("qwen2_5_vl", {"cap_pixels_per_frame": True}),
        ("ernie4_5_vl_moe", {}),
        ("ernie4_5_vl_moe", {"fps": 1.5}),
    ],
)
def test_a_video_of_any_length_and_size_has_transformers_frames_and_grid(tmp_path, name, options):
    folder = write_published(tmp_path, name, **options)
    ours, theirs = (
        processor_for(ModelConfig.read(folder)),
        AutoVideoProcessor.from_pretrained(folder),
    )

    @given(st.integers(2, 3000), st.sampled_from([1, 7.5, 24, 30000 / 1001, 60]), SIDES, SIDES)
    def check(total, fps, width, height):
        assume(max(width, height) < 150 * min(width, height))
        layout = ours.video_layout(VideoInfo(width, height, fps, range(total)), 10_000)
        frames = range(total)
        if theirs.do_sample_frames:
            frames = theirs.sample_frames(VideoMetadata(total, fps), fps=theirs.fps).tolist()
        # In float32, transformers can land just below a whole frame, and add one past the end.
        frames = [each for each in frames if each < total]
        frames += frames[-1:] * (len(frames) % 2)
        assume(len(frames) >= 2)
        assert layout.frames == pytest.approx(frames, abs=0 if name == "qwen3_vl" else 1)
        assert np.mean(np.equal(layout.frames, frames)) > 0.7

        count = len(set(frames))
        assume(count >= 2)
        [tile] = {(each.rows, each.columns) for each in layout.tiles}
        assert tile[0] * tile[1] <= ours.max_tile_tokens
        if name.startswith("qwen"):
            keys = ("size", "cap_pixels_per_frame", "max_video_tokens")
            settings = {key: getattr(theirs, key) for key in keys}
            clip = torch.empty(1, count, 3, height, width, device="meta")
            side = 2 * theirs.patch_size
            scaled = theirs.resize(clip, resample=3, factor=side, temporal_factor=2, **settings)
            assert tile == tuple(each // side for each in scaled.shape[-2:])
        else:
            patches = theirs.get_num_of_video_patches(count, height, width)
            assert tile[0] * tile[1] * 4 * len(frames) == patches

    check()


@needs_torchvision
@pytest.mark.parametrize("name", GRIDS)
def test_a_videos_tokens_and_pixels(tmp_path, name):
    """A level of a pixel is at least 0.013, and torchvision's scaling rounds unlike Pillow's."""
    folder, clips = write_files(tmp_path, name), (Clip(21, 4, 150, 110), Clip(3, 1, 10, 10))
    prompt, items = prepare(folder, "a", *clips, "b")
    theirs = TowerReference(folder).inputs("a", *clips, "b")
    assert prompt == theirs["input_ids"][0].tolist()
    errors = torch.cat([as_in_transformers(*each, name) for each in items])
    errors = (errors - theirs["pixel_values_videos"]).abs()
    assert errors.max() < 0.05
    assert errors.mean() < 0.001


@needs_torchvision
@pytest.mark.parametrize("name", GRIDS)
def test_max_video_frames_acts_as_transformers_num_frames(tmp_path, name):
    folder, clip = write_files(tmp_path, name), Clip(30, 2)
    prompt, [ours] = prepare(folder, clip, max_video_frames=4)
    options = {"num_frames": 4, "fps": None}
    if name == "qwen2_5_vl":  # there None would mean the file's value
        (folder / "video_preprocessor_config.json").write_text(
            json.dumps(QWEN_2_5.video | {"fps": None})
        )
    theirs = TowerReference(folder).inputs(clip, **options)
    assert prompt == theirs["input_ids"][0].tolist()
    torch.testing.assert_close(as_in_transformers(*ours, name), theirs["pixel_values_videos"])


@pytest.mark.parametrize("name", GRIDS)
def test_a_video_of_one_frame_repeats_it(tmp_path, name):
    _, [(_, item, [pixels])] = prepare(write_files(tmp_path, name), Clip(1), "?")
    assert item.frames == (0, 0)
    assert pixels[: len(pixels) // 2] == pixels[len(pixels) // 2 :]


def test_a_video_with_a_variable_rate_has_its_frames_own_times(tmp_path):
    """The file states 1,000 frames a second. It has 10 in its first second, and 2 much later."""
    times_ms = [*range(0, 1000, 100), 9000, 11_000]
    data = video(Clip(12).frames, 1000, "webm", "libvpx", "yuv420p", times_ms)
    measured = videos.measure(data, 1000)
    qwen2_5, qwen3 = (
        processor_for(ModelConfig.read(write_files(tmp_path / name, name))) for name in GRIDS[:2]
    )
    assert [tile.time for tile in qwen2_5.video_layout(measured, 32).tiles] == [0, 0, 1, 2, 3, 36]
    stamps = re.findall(r"<([\d.]+) seconds>", qwen3.video_layout(measured, 32).text)
    assert (len(stamps), stamps[-1]) == (6, "10.0")


def test_a_video_that_is_too_thin_is_refused_with_its_own_size(tmp_path):
    with pytest.raises(RequestError, match="600 x 2 pixels"):
        prepare(write_files(tmp_path, "qwen3_vl"), Clip(2, 2, 600, 2), "?")


def test_gemma_refuses_a_video(tmp_path):
    with pytest.raises(RequestError, match="no video"):
        prepare(write_files(tmp_path, "gemma3"), Clip(2), "?")


def test_the_settings_may_be_nested_as_transformers_5_saves_them(tmp_path):
    flat = write_files(tmp_path / "flat", "qwen3_vl")
    nested = shutil.copytree(flat, tmp_path / "nested")
    nulls = dict.fromkeys(("do_center_crop", "do_pad", "min_pixels", "crop_size", "num_frames"))
    stored = {"image_processor": QWEN_3.image | nulls, "video_processor": QWEN_3.video | nulls}
    (nested / "processor_config.json").write_text(json.dumps(stored))
    (nested / "preprocessor_config.json").unlink()
    (nested / "video_preprocessor_config.json").write_text('{"patch_size": 99}')
    parts = noise(1, 300, 100), Clip(), "?"
    assert prepare(nested, *parts)[0] == prepare(flat, *parts)[0]


@pytest.mark.parametrize(
    ("name", "file", "changes", "words"),
    [
        ("qwen3_vl", "preprocessor", {"do_resize": False}, "do_resize"),
        ("qwen3_vl", "preprocessor", {"do_center_crop": True}, "do_center_crop"),
        ("qwen3_vl", "preprocessor", {"image_processor_type": "CLIP"}, "image_processor_type"),
        ("qwen3_vl", "preprocessor", {"size": {"height": 8, "width": 8}}, "size needs"),
        ("qwen3_vl", "video_preprocessor", {"image_mean": 0.1}, "image_mean is .* for video"),
        ("qwen3_vl", "video_preprocessor", {"num_frames": 4, "fps": 1}, "num_frames and fps"),
        ("qwen2_5_vl", "video_preprocessor", {"temporal_patch_size": 4}, "temporal_patch_size"),
        ("ernie4_5_vl_moe", "video_preprocessor", {"font": "../f.ttf"}, "font is '../f.ttf'"),
        ("ernie4_5_vl_moe", "video_preprocessor", {"font": "config.json"}, "processor's font"),
        ("gemma3", "preprocessor", {"do_pan_and_scan": True}, "do_pan_and_scan"),
        ("gemma3", "preprocessor", {"size": {"height": 64, "width": 64}}, "image_size 32"),
        ("gemma3", "processor", {"image_seq_length": 64}, "image_seq_length 64"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(tmp_path, name, file, changes, words):
    path = write_files(tmp_path, name) / f"{file}_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(BatonError, match=words):
        processor_for(ModelConfig.read(tmp_path))


def test_token_ids_cannot_stand_for_a_prompt_that_needs_timestamps(tmp_path):
    frontend = Frontend(write_files(tmp_path, "qwen3_vl"))
    placeholder = frontend.model.tokenizer.backend.token_to_id("<|video_pad|>")
    body = chat_body(Clip(), "?", prompt_token_ids=[placeholder, 5])
    with pytest.raises(RequestError, match="leave out prompt_token_ids"):
        frontend.prepare(body, 4096)
