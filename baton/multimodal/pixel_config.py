"""Reads the settings of a checkpoint's image and video processors."""

import json
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from PIL import Image
from pydantic import BaseModel, BeforeValidator, PositiveFloat, model_validator

from baton.checkpoint import files
from baton.checkpoint.files import JsonObject
from baton.checkpoint.processor_files import processor_settings

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)

_FOR_EACH_COLOUR = BeforeValidator(lambda x: tuple(x) if isinstance(x, list) else (x, x, x))
Mean = Annotated[tuple[float, float, float], _FOR_EACH_COLOUR]
Std = Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], _FOR_EACH_COLOUR]


class PixelConfig(BaseModel):
    """The keys that all of transformers' image and video processors have.

    An option that Baton does not implement is typed so that only its harmless value is accepted.
    """

    resample: Image.Resampling = Image.Resampling.BICUBIC
    rescale_factor: PositiveFloat = 1 / 255
    image_mean: Mean = (0.5, 0.5, 0.5)
    image_std: Std = (0.5, 0.5, 0.5)
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True
    do_center_crop: Literal[False] = False
    do_pad: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, stored: JsonObject) -> JsonObject:
        return files.without_nulls(stored)


ConfigT = TypeVar("ConfigT", bound=PixelConfig)


def read_config(kind: type[ConfigT], folder: Path, modality: Literal["image", "video"]) -> ConfigT:
    path, settings = processor_settings(folder, modality)
    return files.parse(kind, json.dumps(settings), str(path))
