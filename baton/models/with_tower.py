"""The base of the families that add a vision tower to a text family."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import groupby
from typing import Any, ClassVar

import torch
from pydantic import BaseModel, NonNegativeInt
from torch import Tensor, nn

from baton.checkpoint.config import JsonObject, ModelConfig
from baton.core.errors import BatonError
from baton.models.base import Encoding, VisionLanguageModel
from baton.models.decoder import Decoder
from baton.models.text_only import wrapped_config
from baton.multimodal.pixel_config import PixelConfig

Sections = tuple[int, int, int]  # `mrope_section`: how many pairs of a head each axis has


class _RopeKeys(BaseModel):
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] | None = None


class _TextKeys(BaseModel):
    rope_scaling: _RopeKeys | None = None
    rope_parameters: _RopeKeys | None = None


class WithTower(Decoder[Any], VisionLanguageModel):
    """A decoder with a tower beside its layers. A family lists it before its text family.

    Every rank has the whole tower, in the model's dtype and without adapters.
    """

    tower_config_type: ClassVar[type[BaseModel]]  # the keys of config.json for the tower
    default_sections: ClassVar[Sections | None] = None  # if it has M-RoPE

    def __init__(self, model_config: ModelConfig, max_len: int, device: torch.device) -> None:
        super().__init__(model_config, max_len, device)
        self.unused_prefixes = tuple(
            each for each in self.unused_prefixes if each not in self.tower_prefixes
        )
        pixels = self.build_tower(model_config)
        mean, std = torch.tensor([pixels.image_mean, pixels.image_std], device=device)
        self._pixel_scale, self._pixel_shift = pixels.rescale_factor / std, -mean / std
        if sections := self._sections(model_config):
            self.mrope = self.config.mrope(self.mrope_axes(sections), device)

    @abstractmethod
    def build_tower(self, model_config: ModelConfig) -> PixelConfig:
        """Sets the processor and the tower's modules, and returns the processor's settings."""

    @abstractmethod
    def encode_pixels(self, batches: Sequence[Tensor]) -> Encoding:
        """Does `encode` for batches of normalized pixels [tiles, frames, height, width, 3]."""

    def mrope_axes(self, sections: Sections) -> list[int]:
        """Returns the axis of each pair of a head. By default time, rows and columns follow on."""
        return [axis for axis, pairs in enumerate(sections) for _ in range(pairs)]

    def check_feature_size(self, size: int) -> None:
        if size != self.config.hidden_size:
            raise BatonError(
                f"config.json: vision_config.out_hidden_size is {size}, but the language model's "
                f"hidden_size is {self.config.hidden_size}"
            )

    @classmethod
    def effective_config(cls, model_config: ModelConfig) -> JsonObject:
        tower = model_config.parse(cls.tower_config_type).model_dump(mode="json")
        vision = {f"vision_config.{key}": each for key, each in tower.pop("vision_config").items()}
        sections: JsonObject = {"mrope_section": list(cls._sections(model_config) or ())}
        settings: JsonObject = super().effective_config(model_config) | tower | vision | sections
        return settings

    @property
    def language_model(self) -> nn.Module:
        children, towers = self.named_children(), self.tower_prefixes
        return nn.ModuleDict({name: each for name, each in children if f"{name}." not in towers})

    def encode(self, tiles: Sequence[Tensor]) -> Encoding:
        batches = (torch.stack([*equal]) for _, equal in groupby(tiles, Tensor.size))
        dtype, scale, shift = self.output_embeddings.dtype, self._pixel_scale, self._pixel_shift
        return self.encode_pixels([(each * scale).add_(shift).to(dtype) for each in batches])

    @classmethod
    def _sections(cls, model_config: ModelConfig) -> Sections | None:
        if not cls.default_sections:
            return None
        text = wrapped_config(model_config, cls.config_type.model_types) or model_config
        keys = text.parse(_TextKeys)
        stored = (each.mrope_section for each in (keys.rope_scaling, keys.rope_parameters) if each)
        return next(filter(None, stored), cls.default_sections)
