"""Qwen3-VL, dense and with experts. Qwen3.5 has the same tower, without DeepStack."""

from collections.abc import Sequence
from math import isqrt
from typing import ClassVar, Literal, Self

import torch
from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from baton.checkpoint.config import ModelConfig
from baton.layers.moe import TransposableExperts
from baton.layers.norm import LayerNorm
from baton.layers.parameter import empty_parameter
from baton.layers.vision import PatchGrid, PatchProjection, VisionBlock, VisionMLP, gelu, gelu_tanh
from baton.models.base import Encoding
from baton.models.patch_tower import PatchTower, PatchTowerConfig
from baton.models.qwen3 import Qwen3, Qwen3Config
from baton.models.qwen3_moe import Qwen3Moe, Qwen3MoeConfig
from baton.models.with_tower import Sections, WithTower
from baton.multimodal.pixel_config import PixelConfig
from baton.multimodal.qwen_vl import Qwen3VLProcessor


class Qwen3VLTextConfig(Qwen3Config):
    """The `text_config` of dense Qwen3-VL. For text, its M-RoPE is the ordinary RoPE."""

    model_types = ("qwen3_vl_text",)
    ignored_keys = ("mlp_bias", "use_sliding_window")

    max_position_embeddings: PositiveInt = 128_000
    rope_theta: PositiveFloat = 500_000.0


class Qwen3VLText(Qwen3):
    """The language model of dense Qwen3-VL."""

    config_type = Qwen3VLTextConfig


class Qwen3VLMoeTextConfig(Qwen3MoeConfig):
    """The `text_config` of Qwen3-VL with experts."""

    model_types = ("qwen3_vl_moe_text",)
    ignored_keys = ("mlp_bias", "use_sliding_window")

    intermediate_size: PositiveInt = 5632
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 16
    max_position_embeddings: PositiveInt = 128_000
    rope_theta: PositiveFloat = 500_000.0
    tie_word_embeddings: bool = True
    num_experts: PositiveInt = 60
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1408
    norm_topk_prob: Literal[True] = True  # transformers normalizes whatever it says


class Qwen3VLMoeText(Qwen3Moe):
    """The language model of Qwen3-VL with experts, whose published stacks are transposed."""

    config_type = Qwen3VLMoeTextConfig
    experts_type = TransposableExperts


class Qwen3VisionConfig(PatchTowerConfig):
    """Qwen3-VL's `vision_config`."""

    depth: PositiveInt = 27
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    out_hidden_size: PositiveInt = 3584
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    patch_size: PositiveInt = 16
    temporal_patch_size: Literal[2] = 2
    num_position_embeddings: PositiveInt = 2304
    deepstack_visual_indexes: tuple[NonNegativeInt, ...] = (8, 16, 24)

    @model_validator(mode="after")
    def _check_deepstack(self) -> Self:
        indexes = list(self.deepstack_visual_indexes)
        if indexes != [index for index in range(self.depth) if index in indexes]:
            raise ValueError(f"deepstack_visual_indexes must rise, and stay below {self.depth}")
        return self


class Qwen3VLConfig(BaseModel):
    """The keys of Qwen3-VL's config.json for its tower."""

    vision_config: Qwen3VisionConfig


class Qwen3Merger(VisionMLP):
    """Turns each square of patches into a token. Its norm is of a patch or of a whole square."""

    def __init__(self, config: Qwen3VisionConfig, norm_size: int) -> None:
        super().__init__((config.merged_size, config.merged_size, config.out_hidden_size), gelu)
        self.norm = LayerNorm(norm_size, 1e-6)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm.forward(x.view(-1, len(self.norm.weight)))
        return super().forward(normed.view(-1, self.fc1.inputs.size))


class Qwen3Tower(PatchTower):
    """A tower with learned positions. With DeepStack, some inner blocks give features too."""

    def __init__(self, config: Qwen3VisionConfig) -> None:
        size, patch = config.hidden_size, config.patch_size
        sizes = size, config.intermediate_size, size
        super().__init__(
            config,
            PatchProjection(size, (3, config.temporal_patch_size, patch, patch), bias=True),
            (
                VisionBlock(size, config.num_heads, VisionMLP(sizes, gelu_tanh))
                for _ in range(config.depth)
            ),
        )
        positions = empty_parameter(config.num_position_embeddings, size)
        self.pos_embed = nn.ParameterDict({"weight": positions})
        self.merger = Qwen3Merger(config, size)
        self._deepstack = {
            index: Qwen3Merger(config, config.merged_size)
            for index in config.deepstack_visual_indexes
        }
        self.deepstack_merger_list = nn.ModuleList(self._deepstack.values())

    def encode(self, batches: Sequence[Tensor]) -> Encoding:
        patches = self.embed([each.expand(-1, 2, -1, -1, -1) for each in batches])
        residual, inner_features = patches.hidden, []
        update: Tensor | None = torch.cat([*map(self._positions, patches.grids)])
        for index, block in enumerate(self.layers):
            update = block.forward(residual, update, patches.cos_sin, patches.frames)
            if merger := self._deepstack.get(index):
                inner_features.append(merger.forward(residual + update))
            yield
        assert update is not None
        return torch.cat([self.merger.forward(residual + update), *inner_features], 1)

    def _positions(self, grid: PatchGrid) -> Tensor:
        """Stretches the square table of position embeddings over the grid."""
        weight = self.pos_embed["weight"]
        side = isqrt(len(weight))
        table = weight[: side**2].float().view(1, side, side, -1).permute(0, 3, 1, 2)
        size = grid.rows, grid.columns
        stretched = nn.functional.interpolate(table, size, mode="bilinear", align_corners=True)
        return grid.arrange(stretched[0].permute(1, 2, 0).to(weight.dtype)).repeat(grid.frames, 1)


class WithQwen3Tower(WithTower):
    """Adds that tower to a text family, with an M-RoPE whose axes alternate."""

    tower_config_type: ClassVar[type[Qwen3VLConfig]] = Qwen3VLConfig
    tower_prefixes = ("visual.",)
    default_sections: ClassVar[Sections] = (24, 20, 20)

    def build_tower(self, model_config: ModelConfig) -> PixelConfig:
        config = model_config.parse(self.tower_config_type).vision_config
        self.check_feature_size(config.out_hidden_size)
        self.weight_renames += ((".linear_fc", ".fc"),)
        self.visual = Qwen3Tower(config)
        self.num_encoder_layers = config.depth
        self.num_inner_features = len(config.deepstack_visual_indexes)
        self.processor = processor = Qwen3VLProcessor(model_config)
        return processor.config

    def encode_pixels(self, batches: Sequence[Tensor]) -> Encoding:
        return self.visual.encode(batches)

    def mrope_axes(self, sections: Sections) -> list[int]:
        """Time takes the pairs that are left once rows and columns have theirs."""
        pairs = range(self.config.rotary_dim // 2)
        return [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs]


class Qwen3VL(WithQwen3Tower, Qwen3VLText):
    """Dense Qwen3-VL."""


class Qwen3VLMoe(WithQwen3Tower, Qwen3VLMoeText):
    """Qwen3-VL with experts."""
