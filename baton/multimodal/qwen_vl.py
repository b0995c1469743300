"""The processors of Qwen2.5-VL and of Qwen3-VL, which differ in how they show a video's times.

Qwen3.5 has that of Qwen3-VL.
"""

from dataclasses import replace
from typing import Self

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from baton.checkpoint.config import ModelConfig
from baton.multimodal.patch_grid import (
    FRAMES_PER_TILE,
    GridConfig,
    GridProcessor,
    PixelRange,
    VideoGridConfig,
    check_aspect_ratio,
    in_whole_tiles,
    starts_of_intervals,
)
from baton.multimodal.pixel_config import CLIP_MEAN, CLIP_STD, Mean, Std
from baton.multimodal.processor import MediaLayout
from baton.multimodal.videos import VideoInfo

_IMAGE_TOKEN, _VIDEO_TOKEN = "<|image_pad|>", "<|video_pad|>"
_TAGGED_VIDEO_TOKEN = f"<|vision_start|>{_VIDEO_TOKEN}<|vision_end|>"
_CAP_MARGIN = 1.05  # `cap_pixels_per_frame` leaves a frame this multiple of the fewest pixels


class QwenImageConfig(GridConfig):
    """The settings of `Qwen2VLImageProcessor`, which all the generations use."""

    image_processor_type: str = Field("", pattern=r"^Qwen(2|2_5_|3)VLImageProcessor")
    size: PixelRange = PixelRange(shortest_edge=56 * 56, longest_edge=1280 * 28 * 28)
    image_mean: Mean = CLIP_MEAN
    image_std: Std = CLIP_STD


class Qwen2VideoConfig(VideoGridConfig):
    """The settings of `Qwen2VLVideoProcessor`. Its `size` is that of one frame."""

    video_processor_type: str = Field("", pattern="^Qwen2VLVideoProcessor")
    size: PixelRange = PixelRange(shortest_edge=128 * 28 * 28, longest_edge=768 * 28 * 28)
    image_mean: Mean = CLIP_MEAN
    image_std: Std = CLIP_STD
    do_sample_frames: bool = False
    cap_pixels_per_frame: bool = False
    max_video_tokens: PositiveInt = 128_000

    @property
    def max_tile_tokens(self) -> int:
        fewest, most = self.pixel_range
        return self.token_bound(fewest, max(most, fewest * _CAP_MARGIN))

    def count_frames(self, video: VideoInfo, max_frames: int) -> int:
        count = total = video.num_frames
        if self.do_sample_frames and self.num_frames:
            count = round(self.num_frames / FRAMES_PER_TILE) * FRAMES_PER_TILE
        elif self.do_sample_frames and self.fps:
            count = _whole_tiles(self.frames_at_rate(total, video.fps))
        limit = min(total, max_frames)
        return max(count if count <= limit else _whole_tiles(limit), 1)

    def range_for(self, num_frames: int) -> tuple[int, int]:
        fewest, most = self.pixel_range
        if self.cap_pixels_per_frame:
            budget = int(self.max_video_tokens * self.token_side**2 * 0.9) * FRAMES_PER_TILE
            most = max(min(most, budget // num_frames), int(fewest * _CAP_MARGIN))
        return fewest, most


class Qwen3VideoConfig(VideoGridConfig):
    """The settings of `Qwen3VLVideoProcessor`. Its `size` is that of all frames together."""

    reads_pixel_keys = False

    video_processor_type: str = Field("", pattern="^Qwen3VLVideoProcessor")
    size: PixelRange = PixelRange(shortest_edge=128 * 32 * 32, longest_edge=768 * 32 * 32)
    patch_size: PositiveInt = 16
    fps: PositiveFloat | None = 2
    cap_pixels_per_frame: bool = False
    max_video_tokens: PositiveInt = 768

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        if self.num_frames and "fps" in self.model_fields_set:
            raise ValueError("num_frames and fps are both set; keep one")
        return self

    @property
    def max_tile_tokens(self) -> int:
        fewest, most = self.pixel_range
        per_frame = max(most / FRAMES_PER_TILE, fewest * _CAP_MARGIN)
        return self.token_bound(fewest / FRAMES_PER_TILE, per_frame)

    def count_frames(self, video: VideoInfo, max_frames: int) -> int:
        count = video.num_frames
        if self.do_sample_frames:
            count = self.num_frames or int(self.frames_at_rate(count, video.fps))
        return min(count, max_frames)

    def range_for(self, num_frames: int) -> tuple[int, int]:
        fewest, most = self.pixel_range
        if self.cap_pixels_per_frame:
            per_frame = min(self.max_video_tokens * self.token_side**2, most // num_frames)
            most = max(per_frame, int(fewest * _CAP_MARGIN)) * num_frames
        return fewest, most


class _TowerKeys(BaseModel):
    tokens_per_second: PositiveFloat = 4


class _ModelKeys(BaseModel):
    vision_config: _TowerKeys


class Qwen2_5VLProcessor(GridProcessor[Qwen2VideoConfig]):
    """A video's tiles are adjacent, and M-RoPE's time axis has their times."""

    image_config_type, video_config_type = QwenImageConfig, Qwen2VideoConfig
    image_token = image_text = _IMAGE_TOKEN
    video_token = _VIDEO_TOKEN
    image_markers, video_markers = (_IMAGE_TOKEN,), (_VIDEO_TOKEN,)

    def __init__(self, model_config: ModelConfig) -> None:
        super().__init__(model_config)
        self._tokens_per_second = model_config.parse(_ModelKeys).vision_config.tokens_per_second

    def video_layout(self, video: VideoInfo, max_frames: int) -> MediaLayout:
        config, total = self.video_config, video.num_frames
        count = config.count_frames(video, max_frames)
        frames = in_whole_tiles(starts_of_intervals(total, count))
        tile = config.fit(video.width, video.height, config.range_for(count))
        # In float32, so that a time on the border between two positions rounds as in transformers.
        seconds_per_tile = np.float32(FRAMES_PER_TILE / (count / total * video.fps))
        step = np.float32(self._tokens_per_second) * seconds_per_tile
        times = list(np.arange(len(frames) // FRAMES_PER_TILE, dtype=np.float32) * step)
        if not video.has_constant_rate:
            times = [self._tokens_per_second * video.times_s[n] for n in frames[::FRAMES_PER_TILE]]
        tiles = tuple(replace(tile, num_frames=FRAMES_PER_TILE, time=int(each)) for each in times)
        return MediaLayout(_VIDEO_TOKEN * len(tiles), tiles, frames)


class Qwen3VLProcessor(GridProcessor[Qwen3VideoConfig]):
    """Each tile of a video follows its time, which is written as text."""

    image_config_type, video_config_type = QwenImageConfig, Qwen3VideoConfig
    image_token = image_text = _IMAGE_TOKEN
    video_token = _VIDEO_TOKEN
    image_markers, video_markers = (_IMAGE_TOKEN,), (_TAGGED_VIDEO_TOKEN, _VIDEO_TOKEN)

    def video_layout(self, video: VideoInfo, max_frames: int) -> MediaLayout:
        config = self.video_config
        count = config.count_frames(video, max_frames)
        frames = in_whole_tiles([*map(round, np.linspace(0, video.num_frames - 1, count))])
        check_aspect_ratio(width := video.width, height := video.height)
        if (growth := config.token_side / min(width, height)) > 1:
            width, height = int(width * growth), int(height * growth)
        tile = config.fit(width, height, config.range_for(max(count, 2)), len(frames))
        shown_s = [number / video.fps for number in frames]  # so that they round as in transformers
        if not video.has_constant_rate:
            shown_s = [video.times_s[number] for number in frames]
        pairs = list(zip(shown_s[::2], shown_s[1::2], strict=True))
        times_s = ((first + second) / 2 for first, second in pairs)
        text = "".join(f"<{time_s:.1f} seconds>{_TAGGED_VIDEO_TOKEN}" for time_s in times_s)
        return MediaLayout(text, (replace(tile, num_frames=FRAMES_PER_TILE),) * len(pairs), frames)


def _whole_tiles(num_frames: float) -> int:
    return int(num_frames // FRAMES_PER_TILE) * FRAMES_PER_TILE
