"""SigLIP's vision transformer, for square tiles of one size."""

from collections.abc import Iterable
from typing import Literal, cast

from pydantic import BaseModel, PositiveFloat, PositiveInt
from torch import Tensor, nn

from baton.layers.embedding import PatchEmbedding
from baton.layers.linear import Linear, MergedLinear
from baton.layers.norm import LayerNorm
from baton.layers.parameter import empty_parameter
from baton.layers.vision import Segments, VisionMLP, attend_in_segments, gelu_tanh
from baton.models.base import Encoding


class SiglipConfig(BaseModel):
    """The `vision_config` object of config.json."""

    image_size: PositiveInt
    patch_size: PositiveInt
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 16
    layer_norm_eps: PositiveFloat = 1e-6
    num_channels: Literal[3] = 3
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"

    @property
    def patches_per_side(self) -> int:
        return self.image_size // self.patch_size


class SiglipEmbeddings(nn.Module):
    """Embeds a tile's patches, and adds learned position embeddings."""

    def __init__(self, config: SiglipConfig) -> None:
        super().__init__()
        self.patch_embedding = PatchEmbedding(config.hidden_size, config.patch_size)
        positions = empty_parameter(config.patches_per_side**2, config.hidden_size)
        self.position_embedding = nn.ParameterDict({"weight": positions})

    def forward(self, pixels: Tensor) -> Tensor:
        positions: Tensor = self.position_embedding["weight"]
        return self.patch_embedding.forward(pixels).view(-1, *positions.shape) + positions


class SiglipAttention(nn.Module):
    """Bidirectional attention among the patches of each tile. It uses no KV cache."""

    def __init__(self, hidden_size: int, heads: int) -> None:
        super().__init__()
        sizes = dict.fromkeys(("q_proj", "k_proj", "v_proj"), hidden_size)
        self.qkv_proj = MergedLinear(hidden_size, sizes, bias=True)
        self.out_proj = Linear(hidden_size, hidden_size, bias=True)
        self._heads = heads

    def forward(self, x: Tensor, tiles: Segments) -> Tensor:
        qkv = self.qkv_proj.forward(x).view(len(x), 3, self._heads, -1)
        return self.out_proj.forward(attend_in_segments(qkv, [tiles]))


class SiglipEncoderLayer(nn.Module):
    """One pre-norm transformer layer of the vision encoder."""

    def __init__(self, config: SiglipConfig) -> None:
        super().__init__()
        self.layer_norm1 = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.self_attn = SiglipAttention(config.hidden_size, config.num_attention_heads)
        self.layer_norm2 = LayerNorm(config.hidden_size, config.layer_norm_eps)
        sizes = config.hidden_size, config.intermediate_size, config.hidden_size
        self.mlp = VisionMLP(sizes, gelu_tanh)

    def forward(self, residual: Tensor, update: Tensor | None, tiles: Segments) -> Tensor:
        """Adds `update` and then attention to `residual` in place, and returns the next update."""
        attended = self.self_attn.forward(self.layer_norm1.forward(residual, update), tiles)
        return self.mlp.forward(self.layer_norm2.forward(residual, attended))


class SiglipVisionModel(nn.Module):
    """A vision transformer that returns a hidden state for each patch."""

    def __init__(self, config: SiglipConfig) -> None:
        super().__init__()
        layers = nn.ModuleList(SiglipEncoderLayer(config) for _ in range(config.num_hidden_layers))
        self.embeddings = SiglipEmbeddings(config)
        self.encoder = nn.ModuleDict({"layers": layers})
        self.post_layernorm = LayerNorm(config.hidden_size, config.layer_norm_eps)

    def encode(self, pixels: Tensor) -> Encoding:
        """Normalized pixels [tiles, height, width, 3] -> [tiles, patches, hidden]"""
        embeddings = self.embeddings.forward(pixels)
        residual, update, tiles = embeddings.flatten(0, 1), None, Segments(*embeddings.shape[:2])
        for layer in cast(Iterable[SiglipEncoderLayer], self.encoder["layers"]):
            update = layer.forward(residual, update, tiles)
            yield
        return self.post_layernorm.forward(residual, update).view_as(embeddings)
