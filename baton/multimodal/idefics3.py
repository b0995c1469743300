"""The processor of Idefics3 and SmolVLM, which splits an image into square tiles."""

from datetime import timedelta
from typing import Literal

from PIL import Image
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from baton.checkpoint import files
from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError
from baton.core.request import MediaItem, Tile
from baton.core.units import ceil_div
from baton.multimodal import images, videos
from baton.multimodal.processor import MediaLayout, MultiModalProcessor, Pixels

_FAKE_IMAGE_TOKEN = "<fake_token_around_image>"
_IMAGE_TOKEN = "<image>"


class _Size(BaseModel):
    longest_edge: int = Field(gt=0, le=4096)


class ImageProcessorConfig(BaseModel):
    """The settings in preprocessor_config.json.

    An option that Baton does not implement is typed so that only its harmless value is accepted.
    """

    image_processor_type: str = Field("", pattern="^(Idefics3|SmolVLM)ImageProcessor")
    size: _Size
    max_image_size: _Size
    do_image_splitting: bool = True
    resample: Image.Resampling = Image.Resampling.LANCZOS
    rescale_factor: PositiveFloat = 1 / 255
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True


class _ProcessorConfig(BaseModel):
    image_processor: ImageProcessorConfig | None = None  # where transformers 5 keeps it


class _VisionConfig(BaseModel):
    image_size: PositiveInt
    patch_size: PositiveInt


class _ModelKeys(BaseModel):
    vision_config: _VisionConfig
    scale_factor: PositiveInt = 2


class Idefics3Processor(MultiModalProcessor):
    """Shows an image as a grid of tiles and one more of the whole, and a frame as one tile."""

    image_token = video_token = _IMAGE_TOKEN
    image_markers = (_IMAGE_TOKEN,)
    template_needs_parts = True
    template_knows_video = False
    joins_prompt_text = False

    def __init__(self, model_config: ModelConfig) -> None:
        folder, model = model_config.folder, model_config.parse(_ModelKeys)
        nested = files.read(_ProcessorConfig, folder / "processor_config.json", if_missing="{}")
        image_config = nested.image_processor or files.read(
            ImageProcessorConfig, folder / "preprocessor_config.json"
        )
        tile_size, patch_size = model.vision_config.image_size, model.vision_config.patch_size
        if (processed_size := image_config.max_image_size.longest_edge) != tile_size:
            raise BatonError(
                f"the image processor makes tiles of {processed_size} pixels, but the vision "
                f"encoder takes {tile_size}"
            )
        side = tile_size // patch_size // model.scale_factor
        self.config, self.tile_size, self.resample = image_config, tile_size, image_config.resample
        self._tile = Tile(side, side, tile_size, tile_size)
        self.max_tile_tokens = side * side

    def image_layout(self, width: int, height: int, in_detail: bool) -> MediaLayout:
        columns, rows = self._grid(width, height) if in_detail else (0, 0)
        lines = [
            "".join(_tile_text(f"<row_{row + 1}_col_{column + 1}>") for column in range(columns))
            for row in range(rows)
        ]
        grid = "\n".join(lines) + "\n\n" if lines else ""
        text = grid + _tile_text("<global-img>") + _FAKE_IMAGE_TOKEN
        return MediaLayout(text, (self._tile,) * (rows * columns + 1))

    def video_layout(self, video: videos.VideoInfo, max_frames: int) -> MediaLayout:
        """Takes a frame a second from the middles of equal intervals, worded as in training."""
        total, seconds = video.num_frames, round(video.duration_s)
        count = max(min(seconds, max_frames, total), 1)
        frames = tuple((2 * interval + 1) * total // (2 * count) for interval in range(count))
        duration, frame = timedelta(seconds=seconds), self.image_layout(1, 1, False).text
        stamps = (divmod(int(video.times_s[number]), 60) for number in frames)
        text = (
            f"You are provided the following series of {count} frames "
            f"from a {duration} [H:MM:SS] video.\n"
            + "".join(f"\nFrame from {minute:02}:{second:02}:{frame}" for minute, second in stamps)
            + "\n\n"
        )
        return MediaLayout(text, (self._tile,) * count, frames)

    def sample_tile(self, num_tokens: int) -> Tile:
        return self._tile

    def preprocess(self, item: MediaItem, data: bytes) -> Pixels:
        if item.frames:
            return super().preprocess(item, data)
        tile_size, resample = self.tile_size, self.resample
        image, size = images.read(data, self._scaled_size, resample)
        columns, rows = self._grid(*size) if item.tiles[1:] else (0, 0)
        if rows:
            image = image.resize((columns * tile_size, rows * tile_size), resample)
        corners = [
            (column * tile_size, row * tile_size)
            for row in range(rows)
            for column in range(columns)
        ]
        tiles = [image.crop((x, y, x + tile_size, y + tile_size)).tobytes() for x, y in corners]
        return (*tiles, image.resize((tile_size, tile_size), resample).tobytes())

    def _scaled_size(self, width: int, height: int) -> tuple[int, int]:
        """Returns the size that an image is first scaled to, with an even short side."""
        long_side = self.config.size.longest_edge
        short_side = _short_side(long_side, width, height)
        short_side = max(short_side + short_side % 2, 1)
        return (long_side, short_side) if width >= height else (short_side, long_side)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Returns the columns and rows of tiles, or (0, 0) if the image is not split."""
        width, height = self._scaled_size(width, height)
        long_tiles = ceil_div(max(width, height), self.tile_size)
        short_tiles = max(
            ceil_div(_short_side(long_tiles * self.tile_size, width, height), self.tile_size), 1
        )
        if long_tiles == 1 or not self.config.do_image_splitting:
            return 0, 0
        return (long_tiles, short_tiles) if width >= height else (short_tiles, long_tiles)


def _tile_text(label: str) -> str:
    return _FAKE_IMAGE_TOKEN + label + _IMAGE_TOKEN


def _short_side(long_side: int, width: int, height: int) -> int:
    """Returns the short side after scaling to `long_side`, rounded as transformers does."""
    ratio = width / height
    return int(long_side / ratio if width >= height else long_side * ratio)
