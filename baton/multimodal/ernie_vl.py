"""The processor of ERNIE-4.5-VL, which draws each frame's time on the frame."""

from dataclasses import replace
from io import BytesIO
from typing import Literal

from PIL import Image, ImageDraw, ImageFont
from pydantic import Field, PositiveInt

from baton.checkpoint.config import ModelConfig
from baton.checkpoint.processor_files import font_file_name
from baton.core.errors import BatonError
from baton.core.request import Tile
from baton.multimodal.patch_grid import (
    FRAMES_PER_TILE,
    GridConfig,
    GridProcessor,
    PixelRange,
    VideoGridConfig,
    in_whole_tiles,
    starts_of_intervals,
)
from baton.multimodal.pixel_config import CLIP_MEAN, CLIP_STD, Mean, Std
from baton.multimodal.processor import MediaLayout
from baton.multimodal.videos import VideoInfo

_IMAGE_TOKEN, _VIDEO_TOKEN = "<|IMAGE_PLACEHOLDER|>", "<|VIDEO_PLACEHOLDER|>"
# The tags belong to the layouts, because they too go to the vision experts.
_IMAGE_TAGS, _VIDEO_TAGS = "<|IMAGE_START|>{}<|IMAGE_END|>", "<|VIDEO_START|>{}<|VIDEO_END|>"


class ErnieImageConfig(GridConfig):
    """The settings of `Ernie4_5_VLMoeImageProcessor`."""

    reads_pixel_keys = False

    image_processor_type: str = Field("", pattern="^Ernie4_5_VL_?MoeImageProcessor")
    size: PixelRange = PixelRange(shortest_edge=56 * 56, longest_edge=6177 * 28 * 28)
    image_mean: Mean = CLIP_MEAN
    image_std: Std = CLIP_STD
    temporal_patch_size: Literal[1] = 1  # type: ignore[assignment]


class ErnieVideoConfig(VideoGridConfig):
    """The settings of `Ernie4_5_VLMoeVideoProcessor`. Its `size` is that of one frame."""

    reads_pixel_keys = False

    video_processor_type: str = Field("", pattern="^Ernie4_5_VL_?MoeVideoProcessor")
    size: PixelRange = PixelRange(shortest_edge=299 * 28 * 28, longest_edge=1196 * 28 * 28)
    image_mean: Mean = CLIP_MEAN
    image_std: Std = CLIP_STD
    min_frames: PositiveInt = 16
    max_frames: PositiveInt = 180
    draw_on_frames: bool = True


class ErnieVLProcessor(GridProcessor[ErnieVideoConfig]):
    """A video's tiles are adjacent, and M-RoPE's time axis counts them."""

    image_config_type, video_config_type = ErnieImageConfig, ErnieVideoConfig
    image_token, video_token = _IMAGE_TOKEN, _VIDEO_TOKEN
    image_text = _IMAGE_TAGS.format(_IMAGE_TOKEN)
    # The second of each is in Baidu's own template.
    image_markers = image_text, _IMAGE_TAGS.format("<|image@placeholder|>")
    video_markers = _VIDEO_TAGS.format(_VIDEO_TOKEN), _VIDEO_TAGS.format("<|video@placeholder|>")

    def __init__(self, model_config: ModelConfig) -> None:
        super().__init__(model_config)
        self._font = _read_font(model_config) if self.video_config.draw_on_frames else None

    def video_layout(self, video: VideoInfo, max_frames: int) -> MediaLayout:
        config, total = self.video_config, video.num_frames
        count: float = total
        if config.do_sample_frames:
            count = config.num_frames or config.frames_at_rate(total, video.fps)
        frames = in_whole_tiles(starts_of_intervals(total, min(count, total, max_frames)))
        tile = config.fit(video.width, video.height, config.pixel_range)
        times = range(len(frames) // FRAMES_PER_TILE)
        tiles = tuple(replace(tile, num_frames=FRAMES_PER_TILE, time=each) for each in times)
        return MediaLayout(_VIDEO_TAGS.format(_VIDEO_TOKEN * len(tiles)), tiles, frames)

    def prepare_frame(self, frame: Image.Image, time_s: float, tile: Tile) -> Image.Image:
        if self._font:
            frame, size = frame.copy(), max(int(min(frame.size) * 0.1), 1)
            minutes, seconds = divmod(time_s, 60)
            ImageDraw.Draw(frame).text(
                (0, 0),
                f"time: {int(minutes // 60):02}:{int(minutes % 60):02}:{seconds:05.2f}",
                fill="black",
                font=ImageFont.truetype(BytesIO(self._font), size),
                stroke_width=int(size * 0.1),
                stroke_fill="white",
            )
        return super().prepare_frame(frame, time_s, tile)


def _read_font(model_config: ModelConfig) -> bytes:
    if not (name := font_file_name(model_config.folder)):
        raise BatonError("the video processor has draw_on_frames, but names no font")
    try:
        data = (model_config.folder / name).read_bytes()
        ImageFont.truetype(BytesIO(data))
    except OSError as error:
        raise BatonError(f"cannot read {name}, the video processor's font: {error}") from error
    return data
