"""What the processors share that keep an image's shape, and cut it into a grid of any size."""

import math
from collections.abc import Sequence
from typing import ClassVar, Generic, Literal, Self, TypeVar

import numpy as np
from pydantic import BaseModel, PositiveFloat, PositiveInt, model_validator

from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError, MediaError
from baton.core.request import Tile
from baton.core.units import ceil_div
from baton.multimodal.pixel_config import PixelConfig, read_config
from baton.multimodal.processor import MediaLayout, MultiModalProcessor

MAX_ASPECT_RATIO = 200
LOW_DETAIL_PIXELS = 512 * 512
FRAMES_PER_TILE = 2  # of a video


class PixelRange(BaseModel):
    """The `size` object. In spite of their names, both keys count pixels."""

    shortest_edge: PositiveInt | None = None
    longest_edge: PositiveInt | None = None


class GridConfig(PixelConfig):
    """The settings of an image processor. The video processors have them too."""

    reads_pixel_keys: ClassVar[bool] = True  # whether `min_pixels` and `max_pixels` overrule `size`

    size: PixelRange
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    patch_size: PositiveInt = 14
    merge_size: PositiveInt = 2
    temporal_patch_size: Literal[2] = 2

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        fewest, most = self.pixel_range
        if not 0 < fewest <= most:
            raise ValueError("size needs a shortest_edge, and a longest_edge that is no smaller")
        return self

    @property
    def pixel_range(self) -> tuple[int, int]:
        fewest, most = self.size.shortest_edge or 0, self.size.longest_edge or 0
        if self.reads_pixel_keys:
            return self.min_pixels or fewest, self.max_pixels or most
        return fewest, most

    @property
    def token_side(self) -> int:
        """The side of the square that a token covers, in pixels."""
        return self.patch_size * self.merge_size

    @property
    def max_tile_tokens(self) -> int:
        return self.token_bound(*self.pixel_range)

    def token_bound(self, min_pixels: float, max_pixels: float) -> int:
        """Returns a bound on the tokens of `fit`, which can exceed its range as it rounds."""
        fewest, most = min_pixels / self.token_side**2, max_pixels / self.token_side**2
        enlarged = fewest + math.sqrt(MAX_ASPECT_RATIO * fewest) + math.sqrt(fewest) + 1
        return int(max(most, math.sqrt(MAX_ASPECT_RATIO * most), enlarged))

    def fit(self, width: int, height: int, pixel_range: tuple[int, int], frames: int = 1) -> Tile:
        """Scales a size to whole tokens, so that `frames` of it have about that many pixels.

        The arithmetic is in transformers' order, so that it rounds alike.
        """
        check_aspect_ratio(width, height)
        (fewest, most), side, pixels = pixel_range, self.token_side, frames * height * width
        rows, columns = round(height / side), round(width / side)
        if (rounded := frames * rows * columns * side**2) > most:
            shrink = math.sqrt(pixels / most)
            rows, columns = (max(math.floor(each / shrink / side), 1) for each in (height, width))
        elif rounded < fewest:
            growth = math.sqrt(fewest / pixels)
            rows, columns = (math.ceil(each * growth / side) for each in (height, width))
        return Tile(rows, columns, rows * side, columns * side)


class VideoGridConfig(GridConfig):
    """The settings of a video processor."""

    do_sample_frames: bool = True
    fps: PositiveFloat | None = None
    num_frames: PositiveInt | None = None
    min_frames: PositiveInt = 4
    max_frames: PositiveInt = 768

    def frames_at_rate(self, total: int, fps: float) -> float:
        """Returns how many of a video's frames to sample, if `num_frames` does not say."""
        wanted = total / fps * self.fps if self.fps else total
        return min(max(wanted, self.min_frames), self.max_frames, total)


class _TowerKeys(BaseModel):
    patch_size: PositiveInt | None = None
    spatial_merge_size: PositiveInt = 2


class _ModelKeys(BaseModel):
    vision_config: _TowerKeys


VideoConfigT = TypeVar("VideoConfigT", bound=VideoGridConfig)


class GridProcessor(MultiModalProcessor, Generic[VideoConfigT]):
    """Shows an image as one tile, and a video as a tile for each pair of sampled frames."""

    image_config_type: type[GridConfig]
    video_config_type: type[VideoConfigT]
    image_text: str  # what an image's marker becomes

    def __init__(self, model_config: ModelConfig) -> None:
        self.config = image = read_config(self.image_config_type, model_config.folder, "image")
        self.video_config = video = read_config(
            self.video_config_type, model_config.folder, "video"
        )
        shared = "patch_size merge_size resample rescale_factor image_mean image_std"
        for key in shared.split():
            if (ours := getattr(image, key)) != (theirs := getattr(video, key)):
                raise BatonError(
                    f"{key} is {ours} for images and {theirs} for video; give both processors the "
                    "same, or pass --language-model-only"
                )
        tower = model_config.parse(_ModelKeys).vision_config
        sizes = tower.patch_size or image.patch_size, tower.spatial_merge_size
        if sizes != (image.patch_size, image.merge_size):
            raise BatonError(
                f"the image processor has patch_size {image.patch_size} and merge_size "
                f"{image.merge_size}, but vision_config has {sizes[0]} and {sizes[1]}"
            )
        self.resample = image.resample
        self.max_tile_tokens = max(image.max_tile_tokens, video.max_tile_tokens)

    def image_layout(self, width: int, height: int, in_detail: bool) -> MediaLayout:
        fewest, most = self.config.pixel_range
        if not in_detail:
            fewest, most = min(fewest, LOW_DETAIL_PIXELS), min(most, LOW_DETAIL_PIXELS)
        return MediaLayout(self.image_text, (self.config.fit(width, height, (fewest, most)),))

    def sample_tile(self, num_tokens: int) -> Tile:
        rows, side = math.isqrt(num_tokens), self.config.token_side
        columns = ceil_div(num_tokens, rows)
        return Tile(rows, columns, rows * side, columns * side, FRAMES_PER_TILE)


def check_aspect_ratio(width: int, height: int) -> None:
    if max(width, height) / min(width, height) > MAX_ASPECT_RATIO:
        raise MediaError(
            f"it has {width:,} x {height:,} pixels; for this model, one side may be at most "
            f"{MAX_ASPECT_RATIO} times the other"
        )


def starts_of_intervals(total: int, count: float) -> list[int]:
    """Returns the first frame of each of `count` equal intervals. The last may be a part of one."""
    starts = np.arange(0, total, total / count).astype(np.float32)  # so 4.999999999 becomes 5
    return [int(start) for start in starts if start < total]


def in_whole_tiles(frames: Sequence[int]) -> tuple[int, ...]:
    """Repeats the last frame, if its tile lacks one."""
    return (*frames, *[frames[-1]] * (-len(frames) % FRAMES_PER_TILE))
