"""Gemma 3 with its tower, which is SigLIP."""

from collections.abc import Sequence
from math import isqrt
from typing import Self

import torch
from pydantic import BaseModel, PositiveInt, model_validator
from torch import Tensor, nn

from baton.checkpoint.config import ModelConfig
from baton.layers.norm import RMSNorm
from baton.layers.parameter import empty_parameter
from baton.models.base import Encoding
from baton.models.gemma3 import Gemma3
from baton.models.siglip import SiglipConfig, SiglipVisionModel
from baton.models.with_tower import WithTower
from baton.multimodal.gemma3 import Gemma3Processor
from baton.multimodal.pixel_config import PixelConfig


class Gemma3VisionConfig(SiglipConfig):
    """Gemma 3's `vision_config`."""

    image_size: PositiveInt = 224
    patch_size: PositiveInt = 16
    hidden_size: PositiveInt = 768
    num_attention_heads: PositiveInt = 12


class Gemma3TowerKeys(BaseModel):
    """The keys of Gemma 3's config.json for its tower."""

    vision_config: Gemma3VisionConfig
    mm_tokens_per_image: PositiveInt = 256

    @model_validator(mode="after")
    def _check_pooling(self) -> Self:
        if (side := self.vision_config.patches_per_side) % isqrt(self.mm_tokens_per_image):
            raise ValueError(
                f"mm_tokens_per_image is {self.mm_tokens_per_image}, which does not divide "
                f"{side} x {side} patches into equal squares"
            )
        return self


class Gemma3Projector(nn.Module):
    """Turns each square of patches into one token, by their mean, a norm and a projection."""

    def __init__(self, config: Gemma3TowerKeys, hidden_size: int) -> None:
        super().__init__()
        vision = config.vision_config
        self.mm_soft_emb_norm = RMSNorm(vision.hidden_size, vision.layer_norm_eps, offset=1.0)
        self.mm_input_projection_weight = empty_parameter(vision.hidden_size, hidden_size)
        side = isqrt(config.mm_tokens_per_image)
        self._squares = (side, vision.patches_per_side // side) * 2

    def forward(self, patches: Tensor) -> Tensor:
        """[tiles, patches, vision hidden] -> [tokens, text hidden]"""
        pooled = patches.unflatten(1, self._squares).mean((2, 4)).flatten(0, 2)
        return self.mm_soft_emb_norm.forward(pooled) @ self.mm_input_projection_weight


class Gemma3Vision(WithTower, Gemma3):
    """Gemma 3 from 4B up."""

    tower_config_type = Gemma3TowerKeys
    tower_prefixes = ("vision_tower.", "multi_modal_projector.")

    def build_tower(self, model_config: ModelConfig) -> PixelConfig:
        config = model_config.parse(Gemma3TowerKeys)
        self.weight_renames += (("vision_tower.vision_model.", "vision_tower."),)
        self.unused_prefixes += ("vision_tower.head.",)  # SigLIP's own pooling
        self.vision_tower = SiglipVisionModel(config.vision_config)
        self.multi_modal_projector = Gemma3Projector(config, self.config.hidden_size)
        self.num_encoder_layers = config.vision_config.num_hidden_layers
        self.processor = processor = Gemma3Processor(model_config)
        return processor.config

    def encode_pixels(self, batches: Sequence[Tensor]) -> Encoding:
        patches = yield from self.vision_tower.encode(torch.cat([*batches]).flatten(0, 1))
        return self.multi_modal_projector.forward(patches)
