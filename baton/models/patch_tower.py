"""The vision transformer for images of any size, which Qwen's and ERNIE's towers build on."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Self

import torch
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from baton.layers.vision import PatchGrid, PatchProjection, Segments, VisionBlock


class _AxialRope(BaseModel):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: PositiveFloat | None = None


class PatchTowerConfig(BaseModel):
    """The keys of `vision_config` that all these towers have. The defaults are ERNIE's."""

    depth: PositiveInt = 32
    hidden_size: PositiveInt = 1280
    intermediate_size: PositiveInt = 5120
    num_heads: PositiveInt = 16
    in_channels: Literal[3] = 3
    patch_size: PositiveInt = 14
    spatial_merge_size: PositiveInt = 2
    rope_theta: PositiveFloat = 10_000.0
    rope_parameters: _AxialRope | None = Field(None, exclude=True)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.hidden_size % (4 * self.num_heads):
            raise ValueError("hidden_size / num_heads must be a multiple of 4")
        if self.rope_parameters and self.rope_parameters.rope_theta:
            self.rope_theta = self.rope_parameters.rope_theta
        return self

    @property
    def merged_size(self) -> int:
        """The size of one token's patches side by side."""
        return self.hidden_size * self.spatial_merge_size**2


class Patches(NamedTuple):
    """The patches of several tiles in a row, as they enter a tower's blocks."""

    hidden: Tensor  # [patches, hidden]
    cos_sin: Tensor  # [patches, 2, head_dim / 2]
    grids: list[PatchGrid]

    @property
    def frames(self) -> list[Segments]:
        """The segments in which a patch attends to its whole frame."""
        return [Segments(grid.frames, grid.rows * grid.columns) for grid in self.grids]


class PatchTower(nn.Module):
    """A patch embedding, and blocks with axial RoPE."""

    def __init__(
        self, config: PatchTowerConfig, projection: PatchProjection, blocks: Iterable[VisionBlock]
    ) -> None:
        super().__init__()
        self.patch_embed = nn.ModuleDict({"proj": projection})
        self.layers = tuple(blocks)
        self.blocks = nn.ModuleList(self.layers)
        self._config, self._projection = config, projection.forward

    def embed(self, batches: Sequence[Tensor]) -> Patches:
        """Takes normalized pixels, each [frames, frames in a patch, height, width, 3]."""
        config, patch = self._config, self._config.patch_size
        grids = [
            PatchGrid(frames, height // patch, width // patch, config.spatial_merge_size)
            for frames, _, height, width, _ in map(Tensor.size, batches)
        ]
        head_dim, device = config.hidden_size // config.num_heads, batches[0].device
        hidden = torch.cat([*map(self._projection, batches, grids)])
        cos_sin = torch.cat([grid.cos_sin(head_dim, config.rope_theta, device) for grid in grids])
        return Patches(hidden, cos_sin, grids)
