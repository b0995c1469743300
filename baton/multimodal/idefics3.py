"""The processor of Idefics3 and SmolVLM, which splits an image into square tiles."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, Self

from PIL import Image
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from baton.checkpoint import files
from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError
from baton.core.request import MediaItem
from baton.core.units import ceil_div
from baton.multimodal import images, videos

ARCHITECTURE = "Idefics3ForConditionalGeneration"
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
    image_token_id: int
    scale_factor: PositiveInt = 2


@dataclass(frozen=True)
class Idefics3Processor:
    """Turns an image or a video into placeholder text, and into pixels for the vision encoder.

    The router makes the text and a node makes the pixels. Both use this class, so they agree.
    """

    config: ImageProcessorConfig
    placeholder_id: int  # a chat template writes one for each image or video
    tile_tokens: int  # the placeholders that one tile's embeddings replace

    @classmethod
    def for_model(cls, model_config: ModelConfig) -> Self | None:
        """Returns the model's processor, or None for a text-only model."""
        if model_config.architecture != ARCHITECTURE:
            return None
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
        return cls(
            image_config, model.image_token_id, (tile_size // patch_size // model.scale_factor) ** 2
        )

    @property
    def tile_size(self) -> int:
        return self.config.max_image_size.longest_edge

    def image_prompt(self, width: int, height: int, in_detail: bool) -> str:
        """Returns the placeholder text for a grid of tiles, if any, and then the global image."""
        columns, rows = self._grid(width, height) if in_detail else (0, 0)
        lines = [
            "".join(
                self._tile_prompt(f"<row_{row + 1}_col_{column + 1}>") for column in range(columns)
            )
            for row in range(rows)
        ]
        grid = "\n".join(lines) + "\n\n" if lines else ""
        return grid + self._tile_prompt("<global-img>") + _FAKE_IMAGE_TOKEN

    def video_prompt(self, video: videos.SampledFrames) -> str:
        """Returns the placeholder text for one tile per frame, worded as in SmolVLM's training."""
        duration, frame = timedelta(seconds=round(video.duration_s)), self.image_prompt(1, 1, False)
        stamps = (divmod(int(time_s), 60) for time_s in video.times_s)
        return (
            f"You are provided the following series of {len(video.frames)} frames "
            f"from a {duration} [H:MM:SS] video.\n"
            + "".join(f"\nFrame from {minute:02}:{second:02}:{frame}" for minute, second in stamps)
            + "\n\n"
        )

    def preprocess(self, item: MediaItem, data: bytes) -> tuple[bytes, ...]:
        """Decodes the file, and returns each tile as [tile_size, tile_size, 3] RGB bytes."""
        if item.frames:
            return tuple(map(self._resize_to_tile, videos.read(data, item.frames)))
        tile_size, resample = self.tile_size, self.config.resample
        image, size = images.read(data, self._scaled_size, resample)
        columns, rows = self._grid(*size) if item.tile_starts[1:] else (0, 0)
        if rows:
            image = image.resize((columns * tile_size, rows * tile_size), resample)
        corners = [
            (column * tile_size, row * tile_size)
            for row in range(rows)
            for column in range(columns)
        ]
        tiles = [image.crop((x, y, x + tile_size, y + tile_size)).tobytes() for x, y in corners]
        return (*tiles, self._resize_to_tile(image))

    def _tile_prompt(self, label: str) -> str:
        return _FAKE_IMAGE_TOKEN + label + _IMAGE_TOKEN * self.tile_tokens

    def _resize_to_tile(self, image: Image.Image) -> bytes:
        return image.resize((self.tile_size, self.tile_size), self.config.resample).tobytes()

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


def _short_side(long_side: int, width: int, height: int) -> int:
    """Returns the short side after scaling to `long_side`, rounded as transformers does."""
    ratio = width / height
    return int(long_side / ratio if width >= height else long_side * ratio)
