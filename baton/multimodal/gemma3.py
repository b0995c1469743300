"""The processor of Gemma 3, which scales every image to one square."""

import math
from typing import Literal

from PIL import Image
from pydantic import BaseModel, Field, PositiveInt

from baton.checkpoint import files
from baton.checkpoint.config import ModelConfig
from baton.checkpoint.processor_files import PROCESSOR_FILE
from baton.core.errors import BatonError
from baton.core.request import Tile
from baton.multimodal.pixel_config import PixelConfig, read_config
from baton.multimodal.processor import MediaLayout, MultiModalProcessor


class _Size(BaseModel):
    height: PositiveInt = 224
    width: PositiveInt = 224


class Gemma3ImageConfig(PixelConfig):
    """The settings of `Gemma3ImageProcessor`."""

    image_processor_type: str = Field("", pattern="^Gemma3ImageProcessor")
    size: _Size = _Size()
    resample: Image.Resampling = Image.Resampling.BILINEAR
    do_pan_and_scan: Literal[False] = False


class _ProcessorKeys(BaseModel):
    image_seq_length: PositiveInt = 256


class _TowerKeys(BaseModel):
    image_size: PositiveInt = 224


class _ModelKeys(BaseModel):
    vision_config: _TowerKeys
    mm_tokens_per_image: PositiveInt = 256


class Gemma3Processor(MultiModalProcessor):
    """Shows an image as one tile, whose tokens all attend to each other."""

    image_token = "<image_soft_token>"
    image_markers = ("<start_of_image>",)
    template_knows_video = False
    is_bidirectional = True

    def __init__(self, model_config: ModelConfig) -> None:
        folder, model = model_config.folder, model_config.parse(_ModelKeys)
        self.config = config = read_config(Gemma3ImageConfig, folder, "image")
        size, side = model.vision_config.image_size, math.isqrt(model.mm_tokens_per_image)
        if (config.size.width, config.size.height) != (size, size):
            raise BatonError(
                f"the image processor's size is {config.size.width} x {config.size.height}, but "
                f"vision_config has image_size {size}"
            )
        tokens = files.read(_ProcessorKeys, folder / PROCESSOR_FILE, if_missing="{}")
        if not tokens.image_seq_length == model.mm_tokens_per_image == side**2:
            raise BatonError(
                f"{PROCESSOR_FILE} has image_seq_length {tokens.image_seq_length} and config.json "
                f"has mm_tokens_per_image {model.mm_tokens_per_image}; both must be one square"
            )
        self._tile = Tile(side, side, size, size)
        self.resample, self.max_tile_tokens = config.resample, side**2

    def image_layout(self, width: int, height: int, in_detail: bool) -> MediaLayout:
        text = f"\n\n<start_of_image>{self.image_token}<end_of_image>\n\n"
        return MediaLayout(text, (self._tile,))

    def sample_tile(self, num_tokens: int) -> Tile:
        return self._tile
