"""How Idefics3 and SmolVLM see a picture: square tiles, and the text that stands for them.

The router counts and spells with it, and a node cuts with it, so the two agree.
"""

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
_BORDER = "<fake_token_around_image>"
_PLACEHOLDER = "<image>"


class _Edge(BaseModel):
    longest_edge: int = Field(gt=0, le=4096)


class Preprocessing(BaseModel):
    """An option that we do not implement is typed so that only its harmless value passes."""

    image_processor_type: str = Field("", pattern="^(Idefics3|SmolVLM)ImageProcessor")
    size: _Edge
    max_image_size: _Edge
    do_image_splitting: bool = True
    resample: Image.Resampling = Image.Resampling.LANCZOS
    rescale_factor: PositiveFloat = 1 / 255
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True


class _Processor(BaseModel):
    image_processor: Preprocessing | None = None  # where transformers 5 keeps it


class _Patches(BaseModel):
    image_size: PositiveInt
    patch_size: PositiveInt


class _Config(BaseModel):
    vision_config: _Patches
    image_token_id: int
    scale_factor: PositiveInt = 2


@dataclass(frozen=True)
class Idefics3Processor:
    preprocessing: Preprocessing
    placeholder_id: int  # a chat template writes one for each picture
    tile_tokens: int  # placeholders in a row, which a tile's embeddings replace

    @classmethod
    def for_model(cls, config: ModelConfig) -> Self | None:
        """None for a model that reads only text."""
        if config.architecture != ARCHITECTURE:
            return None
        folder, model = config.folder, config.parse(_Config)
        nested = files.read(_Processor, folder / "processor_config.json", if_missing="{}")
        steps = nested.image_processor or files.read(
            Preprocessing, folder / "preprocessor_config.json"
        )
        side, patch = model.vision_config.image_size, model.vision_config.patch_size
        if steps.max_image_size.longest_edge != side:
            raise BatonError(
                f"the image processor makes tiles of {steps.max_image_size.longest_edge} pixels, "
                f"but the vision encoder takes {side}"
            )
        return cls(steps, model.image_token_id, (side // patch // model.scale_factor) ** 2)

    @property
    def tile_size(self) -> int:
        return self.preprocessing.max_image_size.longest_edge

    def image_prompt(self, width: int, height: int, in_detail: bool) -> str:
        """A grid of tiles, if there is one, and then the whole image in one more."""
        columns, rows = self._grid(width, height) if in_detail else (0, 0)
        lines = [
            "".join(self._tile(f"<row_{row + 1}_col_{column + 1}>") for column in range(columns))
            for row in range(rows)
        ]
        grid = "\n".join(lines) + "\n\n" if lines else ""
        return grid + self._tile("<global-img>") + _BORDER

    def video_prompt(self, clip: videos.SampledFrames) -> str:
        """A tile for each frame, in the wording that SmolVLM's video models were trained on."""
        duration, frame = timedelta(seconds=round(clip.duration_s)), self.image_prompt(1, 1, False)
        stamps = (divmod(int(time_s), 60) for time_s in clip.times_s)
        return (
            f"You are provided the following series of {len(clip.frames)} frames "
            f"from a {duration} [H:MM:SS] video.\n"
            + "".join(f"\nFrame from {minute:02}:{second:02}:{frame}" for minute, second in stamps)
            + "\n\n"
        )

    def preprocess(self, item: MediaItem, data: bytes) -> tuple[bytes, ...]:
        """The pixels of each tile: [side, side, 3 (RGB)] bytes."""
        if item.frames:
            return tuple(map(self._squeezed, videos.read(data, item.frames)))
        side, resample = self.tile_size, self.preprocessing.resample
        image, size = images.read(data, self._fitted, resample)
        columns, rows = self._grid(*size) if item.tile_starts[1:] else (0, 0)
        if rows:
            image = image.resize((columns * side, rows * side), resample)
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        tiles = [image.crop((x, y, x + side, y + side)).tobytes() for x, y in corners]
        return (*tiles, self._squeezed(image))

    def _tile(self, label: str) -> str:
        return _BORDER + label + _PLACEHOLDER * self.tile_tokens

    def _squeezed(self, image: Image.Image) -> bytes:
        return image.resize((self.tile_size, self.tile_size), self.preprocessing.resample).tobytes()

    def _fitted(self, width: int, height: int) -> tuple[int, int]:
        """Every image is first scaled, up or down, to one length and an even breadth."""
        length = self.preprocessing.size.longest_edge
        breadth = _breadth(length, width, height)
        breadth = max(breadth + breadth % 2, 1)
        return (length, breadth) if width >= height else (breadth, length)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Columns and rows: none, if one tile holds it all."""
        width, height = self._fitted(width, height)
        along = ceil_div(max(width, height), self.tile_size)
        across = max(ceil_div(_breadth(along * self.tile_size, width, height), self.tile_size), 1)
        if along == 1 or not self.preprocessing.do_image_splitting:
            return 0, 0
        return (along, across) if width >= height else (across, along)


def _breadth(length: int, width: int, height: int) -> int:
    """The shorter side, once the longer is `length`. It rounds as the model's processor does."""
    ratio = width / height
    return int(length / ratio if width >= height else length * ratio)
