"""SigLIP's vision transformer, for square tiles of one size."""

from collections.abc import Iterable
from typing import Literal, cast

from pydantic import BaseModel, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

from baton.layers.embedding import Embedding, PatchEmbedding
from baton.layers.linear import Linear, MergedLinear
from baton.layers.norm import LayerNorm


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
        self.position_embedding = Embedding(config.patches_per_side**2, config.hidden_size)

    def forward(self, pixels: Tensor) -> Tensor:
        positions = self.position_embedding.weight
        return self.patch_embedding.forward(pixels).view(-1, *positions.shape) + positions


class SiglipAttention(nn.Module):
    """Bidirectional attention among the patches of each tile. It uses no KV cache."""

    def __init__(self, hidden_size: int, heads: int) -> None:
        super().__init__()
        sizes = dict.fromkeys(("q_proj", "k_proj", "v_proj"), hidden_size)
        self.qkv_proj = MergedLinear(hidden_size, sizes, bias=True)
        self.out_proj = Linear(hidden_size, hidden_size, bias=True)
        self._heads = heads

    def forward(self, x: Tensor) -> Tensor:
        tiles, patches, hidden_size = x.shape
        qkv = self.qkv_proj.forward(x.flatten(0, 1)).view(tiles, patches, 3, self._heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        out = scaled_dot_product_attention(q, k, v).transpose(1, 2)
        return self.out_proj.forward(out.reshape(-1, hidden_size)).view_as(x)


class SiglipMLP(nn.Module):
    """Computes fc2(gelu(fc1(x)))."""

    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.fc1 = Linear(hidden_size, intermediate_size, bias=True)
        self.fc2 = Linear(intermediate_size, hidden_size, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        intermediate = gelu(self.fc1.forward(x.flatten(0, 1)), approximate="tanh")
        return self.fc2.forward(intermediate).view_as(x)


class SiglipEncoderLayer(nn.Module):
    """One pre-norm transformer layer of the vision encoder."""

    def __init__(self, config: SiglipConfig) -> None:
        super().__init__()
        self.layer_norm1 = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.self_attn = SiglipAttention(config.hidden_size, config.num_attention_heads)
        self.layer_norm2 = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.mlp = SiglipMLP(config.hidden_size, config.intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.self_attn.forward(self.layer_norm1.forward(x))
        return x + self.mlp.forward(self.layer_norm2.forward(x))


class SiglipVisionModel(nn.Module):
    """A vision transformer that returns a hidden state for each patch."""

    def __init__(self, config: SiglipConfig) -> None:
        super().__init__()
        layers = nn.ModuleList(SiglipEncoderLayer(config) for _ in range(config.num_hidden_layers))
        self.embeddings = SiglipEmbeddings(config)
        self.encoder = nn.ModuleDict({"layers": layers})
        self.post_layernorm = LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, pixels: Tensor) -> Tensor:
        """Normalized pixels [tiles, height, width, 3] -> [tiles, patches, hidden]"""
        x = self.embeddings.forward(pixels)
        for layer in cast(Iterable[SiglipEncoderLayer], self.encoder["layers"]):
            x = layer.forward(x)
        return self.post_layernorm.forward(x)
