"""ERNIE-4.5-VL."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import BaseModel, PositiveFloat
from torch import Tensor, nn

from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError
from baton.layers.norm import LayerNorm, RMSNorm
from baton.layers.vision import (
    PatchProjection,
    VisionBlock,
    VisionLinear,
    VisionMLP,
    gelu,
    quick_gelu,
)
from baton.models.base import Encoding
from baton.models.ernie_vl_text import ErnieVLText
from baton.models.patch_tower import PatchTower, PatchTowerConfig
from baton.models.with_tower import Sections, WithTower
from baton.multimodal.ernie_vl import ErnieVLProcessor
from baton.multimodal.pixel_config import PixelConfig


class ErnieVisionConfig(PatchTowerConfig):
    """ERNIE-4.5-VL's `vision_config`."""

    hidden_act: Literal["quick_gelu"] = "quick_gelu"
    temporal_merge_size: Literal[2] = 2
    rms_norm_eps: PositiveFloat = 1e-6  # in spite of its name, of layer norms


class ErnieVLConfig(BaseModel):
    """The keys of ERNIE-4.5-VL's config.json for its tower."""

    vision_config: ErnieVisionConfig


class ErnieTower(PatchTower):
    """A tower that encodes each frame by itself."""

    def __init__(self, config: ErnieVisionConfig) -> None:
        size, eps = config.hidden_size, config.rms_norm_eps
        sizes = size, config.intermediate_size, size
        super().__init__(
            config,
            PatchProjection(size, (3 * config.patch_size**2,), bias=False),
            (
                VisionBlock(size, config.num_heads, VisionMLP(sizes, quick_gelu), eps=eps)
                for _ in range(config.depth)
            ),
        )
        self.ln = LayerNorm(size, eps)

    def encode(self, batches: Sequence[Tensor]) -> Encoding:
        """Returns a hidden state for each patch of each frame."""
        patches, update = self.embed([each.flatten(0, 1)[:, None] for each in batches]), None
        for block in self.layers:
            update = block.forward(patches.hidden, update, patches.cos_sin, patches.frames)
            yield
        return self.ln.forward(patches.hidden, update)


class _NormedMLP(VisionMLP):
    def __init__(self, input_size: int, size: int, eps: float) -> None:
        super().__init__((input_size, size, size), gelu)
        self.ln = LayerNorm(size, eps)

    def forward(self, x: Tensor) -> Tensor:
        return self.ln.forward(super().forward(x))


class ErnieResampler(nn.Module):
    """Merges each square of patches, and then a tile's two frames. An image serves as both."""

    def __init__(self, config: ErnieVisionConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        size = config.merged_size
        self.spatial_linear = _NormedMLP(size, size, config.rms_norm_eps)
        self.temporal_linear = _NormedMLP(2 * size, size, config.rms_norm_eps)
        self.mlp = VisionLinear(size, hidden_size)
        self.after_norm = RMSNorm(hidden_size, eps)
        self._size, self._token_pixels = size, (config.patch_size * config.spatial_merge_size) ** 2

    def forward(self, patches: Tensor, shapes: Sequence[torch.Size]) -> Tensor:
        """`shapes` are those of the batches of pixels."""
        squares = self.spatial_linear.forward(patches.view(-1, self._size))
        batches = squares.split([shape[:4].numel() // self._token_pixels for shape in shapes])
        pairs = []
        for batch, (tiles, frames, *_) in zip(batches, shapes, strict=True):
            by_token = batch.view(tiles, frames, -1, self._size).transpose(1, 2)
            pairs.append(by_token.expand(-1, -1, 2, -1).reshape(-1, 2 * self._size))
        merged = self.temporal_linear.forward(torch.cat(pairs))
        return self.after_norm.forward(self.mlp.forward(merged))


class ErnieVL(WithTower, ErnieVLText):
    """ERNIE 4.5 with that tower, vision experts and M-RoPE."""

    tower_config_type = ErnieVLConfig
    tower_prefixes = ("vision_tower.", "resampler_model.")
    default_sections = (22, 22, 20)  # rows, columns and time
    has_vision_experts = reads_token_types = True

    def build_tower(self, model_config: ModelConfig) -> PixelConfig:
        config, text = model_config.parse(ErnieVLConfig).vision_config, self.config
        self.weight_renames += tuple(
            (f"{module}.{index}.", f"{module}.{name}.")
            for module in ("spatial_linear", "temporal_linear")
            for index, name in ((0, "fc1"), (2, "fc2"), (3, "ln"))
        )
        self.vision_tower = ErnieTower(config)
        self.resampler_model = ErnieResampler(config, text.hidden_size, text.rms_norm_eps)
        self.num_encoder_layers = config.depth
        self.processor = processor = ErnieVLProcessor(model_config)
        return processor.config

    def encode_pixels(self, batches: Sequence[Tensor]) -> Encoding:
        patches = yield from self.vision_tower.encode(batches)
        return self.resampler_model.forward(patches, [each.shape for each in batches])

    def mrope_axes(self, sections: Sections) -> list[int]:
        """Rows and columns alternate, and time has the slowest pairs."""
        rows, columns, time = sections
        if rows != columns:
            raise BatonError(
                f"config.json: mrope_section gives rows {rows} pairs and columns {columns}; "
                "they must have the same number"
            )
        return [1, 2] * rows + [0] * time
