"""Qwen2.5-VL."""

from collections.abc import Iterator, Sequence
from typing import Literal, Self

import torch
from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from baton.checkpoint.config import JsonObject, ModelConfig
from baton.layers.norm import RMSNorm
from baton.layers.vision import (
    PatchGrid,
    PatchProjection,
    Segments,
    VisionBlock,
    VisionGatedMLP,
    VisionMLP,
    gelu,
)
from baton.models.base import Encoding
from baton.models.patch_tower import PatchTower, PatchTowerConfig
from baton.models.qwen2 import Qwen2, Qwen2Config
from baton.models.with_tower import WithTower
from baton.multimodal.pixel_config import PixelConfig
from baton.multimodal.qwen_vl import Qwen2_5VLProcessor


class Qwen2_5VLTextConfig(Qwen2Config):
    """The language model's keys. The published configs have them outside any `text_config`."""

    model_types = ("qwen2_5_vl_text",)

    hidden_size: PositiveInt = 8192
    intermediate_size: PositiveInt = 29568
    num_hidden_layers: PositiveInt = 80
    num_attention_heads: PositiveInt = 64
    num_key_value_heads: PositiveInt | None = 8
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1_000_000.0
    max_window_layers: NonNegativeInt = 80

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, stored: JsonObject) -> JsonObject:
        """Older configs have the whole model's type, and call unscaled RoPE `mrope`."""
        config = dict(stored)
        if config.get("model_type") == "qwen2_5_vl":
            config["model_type"] = cls.model_types[0]
        for key in ("rope_scaling", "rope_parameters"):
            rope = config.get(key)
            if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) == "mrope":
                config[key] = rope | {"rope_type": "default"}
        return config


class Qwen2_5VLText(Qwen2):
    """The language model of Qwen2.5-VL."""

    config_type = Qwen2_5VLTextConfig
    weight_renames: tuple[tuple[str, str], ...] = (("model.language_model.", "model."),)
    unused_prefixes: tuple[str, ...] = ("visual.",)


class Qwen2_5VisionConfig(PatchTowerConfig):
    """Qwen2.5-VL's `vision_config`."""

    hidden_size: PositiveInt = 3584
    intermediate_size: PositiveInt = 3420
    out_hidden_size: PositiveInt = 3584
    hidden_act: Literal["silu"] = "silu"
    temporal_patch_size: Literal[2] = 2
    tokens_per_second: PositiveFloat = 4
    window_size: PositiveInt = 112  # in pixels
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if not self.window_side:
            raise ValueError(f"window_size is {self.window_size}, less than one token's side")
        return self

    @property
    def window_side(self) -> int:
        """In tokens."""
        return self.window_size // self.spatial_merge_size // self.patch_size


class Qwen2_5VLConfig(BaseModel):
    """The keys of Qwen2.5-VL's config.json for its tower."""

    vision_config: Qwen2_5VisionConfig


class Qwen2_5Tower(PatchTower):
    """A tower with RMS norms and SwiGLU, in most of whose blocks a patch sees only its window."""

    def __init__(self, config: Qwen2_5VisionConfig) -> None:
        size, patch = config.hidden_size, config.patch_size
        super().__init__(
            config,
            PatchProjection(size, (3, config.temporal_patch_size, patch, patch), bias=False),
            (
                VisionBlock(
                    size, config.num_heads, VisionGatedMLP(size, config.intermediate_size), RMSNorm
                )
                for _ in range(config.depth)
            ),
        )
        sizes = config.merged_size, config.merged_size, config.out_hidden_size
        self._merger = RMSNorm(size, 1e-6), VisionMLP(sizes, gelu)
        self.merger = nn.ModuleDict(dict(zip(("ln_q", "mlp"), self._merger, strict=True)))
        self._window_side, self._full_blocks = config.window_side, config.fullatt_block_indexes

    def encode(self, batches: Sequence[Tensor]) -> Encoding:
        patches = self.embed([each.expand(-1, 2, -1, -1, -1) for each in batches])
        order, windows = self._windows(patches.grids, patches.hidden.device)
        inverse, windowed_cos_sin = order.argsort(), _in_order(patches.cos_sin, order)
        residual, is_in_windows = patches.hidden, False
        update: Tensor | None = None
        for index, block in enumerate(self.layers):
            if is_in_windows == (index in self._full_blocks):
                total = residual if update is None else residual + update
                residual, update = _in_order(total, inverse if is_in_windows else order), None
                is_in_windows = not is_in_windows
            if is_in_windows:
                update = block.forward(residual, update, windowed_cos_sin, windows)
            else:
                update = block.forward(residual, update, patches.cos_sin, patches.frames)
            yield
        norm, mlp = self._merger
        features = mlp.forward(norm.forward(residual, update).view(len(order), -1))
        return _in_order(features, inverse) if is_in_windows else features

    def _windows(
        self, grids: Sequence[PatchGrid], device: torch.device
    ) -> tuple[Tensor, list[Segments]]:
        """Returns an order of the tokens in which each window's are adjacent, and the windows.

        Windows at the right and bottom edges are smaller. A grid's windows of one size come
        together, so that one kernel computes them.
        """
        orders, windows, first = [], [], 0
        for frames, patch_rows, patch_columns, merge in grids:
            shape = torch.Size((frames, patch_rows // merge, patch_columns // merge))
            tokens = torch.arange(first, first + shape.numel(), device=device).view(shape)
            first += shape.numel()
            for band, height in self._split(tokens, 1):
                for region, width in self._split(band, 2):
                    cut = region.unflatten(2, (-1, width)).unflatten(1, (-1, height))
                    orders.append(cut.transpose(2, 3).flatten())
                    count = region.numel() // (height * width)
                    windows.append(Segments(count, height * width * merge**2))
        return torch.cat(orders), windows

    def _split(self, tokens: Tensor, dim: int) -> Iterator[tuple[Tensor, int]]:
        """Yields the part of a dimension that whole windows cover and the rest, with their side."""
        side, length = self._window_side, tokens.shape[dim]
        if whole := length - length % side:
            yield tokens.narrow(dim, 0, whole), side
        if rest := length % side:
            yield tokens.narrow(dim, whole, rest), rest


def _in_order(rows: Tensor, order: Tensor) -> Tensor:
    """Puts tokens in this order. Each token has the same number of adjacent rows."""
    return rows.reshape(len(order), -1).index_select(0, order).view(rows.shape)


class Qwen2_5VL(WithTower, Qwen2_5VLText):
    """Qwen2.5 with that tower and M-RoPE."""

    tower_config_type = Qwen2_5VLConfig
    tower_prefixes = ("visual.",)
    default_sections = (16, 24, 24)

    def build_tower(self, model_config: ModelConfig) -> PixelConfig:
        config = model_config.parse(Qwen2_5VLConfig).vision_config
        self.check_feature_size(config.out_hidden_size)
        self.weight_renames += (
            ("merger.mlp.0", "merger.mlp.fc1"),
            ("merger.mlp.2", "merger.mlp.fc2"),
        )
        self.visual = Qwen2_5Tower(config)
        self.num_encoder_layers = config.depth
        self.processor = processor = Qwen2_5VLProcessor(model_config)
        return processor.config

    def encode_pixels(self, batches: Sequence[Tensor]) -> Encoding:
        return self.visual.encode(batches)
