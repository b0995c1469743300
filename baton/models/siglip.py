"""SigLIP's vision transformer, for square tiles of one size."""

from collections.abc import Iterable
from typing import Literal, cast

from pydantic import BaseModel, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

from baton.kernels.linear import linear
from baton.layers.linear import Embedding, LayerNorm, Linear, MergedLinear, empty


class SiglipConfig(BaseModel):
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
    def patches_across(self) -> int:
        return self.image_size // self.patch_size


class PatchEmbedding(nn.Module):
    """A convolution whose windows do not overlap is one matrix product."""

    def __init__(self, size: int, patch: int) -> None:
        super().__init__()
        self.weight = empty(size, 3, patch, patch)
        self.bias = empty(size)

    def forward(self, pixels: Tensor) -> Tensor:
        """[tiles, side, side, 3] -> [tiles * patches, size]"""
        patch = self.weight.shape[-1]
        windows = pixels.unfold(1, patch, patch).unfold(2, patch, patch)
        return linear(windows.reshape(-1, 3 * patch * patch), self.weight.flatten(1), self.bias)


class Embeddings(nn.Module):
    def __init__(self, config: SiglipConfig) -> None:
        super().__init__()
        self.patch_embedding = PatchEmbedding(config.hidden_size, config.patch_size)
        self.position_embedding = Embedding(config.patches_across**2, config.hidden_size)

    def forward(self, pixels: Tensor) -> Tensor:
        positions = self.position_embedding.weight
        return self.patch_embedding.forward(pixels).view(-1, *positions.shape) + positions


class Attention(nn.Module):
    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        parts = dict.fromkeys(("q_proj", "k_proj", "v_proj"), size)
        self.qkv_proj = MergedLinear(size, parts, bias=True)
        self.out_proj = Linear(size, size, bias=True)
        self._heads = heads

    def forward(self, x: Tensor) -> Tensor:
        tiles, patches, size = x.shape
        qkv = self.qkv_proj.forward(x.flatten(0, 1)).view(tiles, patches, 3, self._heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        heard = scaled_dot_product_attention(q, k, v).transpose(1, 2)
        return self.out_proj.forward(heard.reshape(-1, size)).view_as(x)


class MLP(nn.Module):
    def __init__(self, size: int, inner_size: int) -> None:
        super().__init__()
        self.fc1 = Linear(size, inner_size, bias=True)
        self.fc2 = Linear(inner_size, size, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        inner = gelu(self.fc1.forward(x.flatten(0, 1)), approximate="tanh")
        return self.fc2.forward(inner).view_as(x)


class Layer(nn.Module):
    def __init__(self, config: SiglipConfig) -> None:
        super().__init__()
        self.layer_norm1 = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.self_attn = Attention(config.hidden_size, config.num_attention_heads)
        self.layer_norm2 = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.mlp = MLP(config.hidden_size, config.intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.self_attn.forward(self.layer_norm1.forward(x))
        return x + self.mlp.forward(self.layer_norm2.forward(x))


class Siglip(nn.Module):
    def __init__(self, config: SiglipConfig) -> None:
        super().__init__()
        layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.embeddings = Embeddings(config)
        self.encoder = nn.ModuleDict({"layers": layers})
        self.post_layernorm = LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, pixels: Tensor) -> Tensor:
        """[tiles, side, side, 3], normalized -> [tiles, patches, hidden]"""
        x = self.embeddings.forward(pixels)
        for layer in cast(Iterable[Layer], self.encoder["layers"]):
            x = layer.forward(x)
        return self.post_layernorm.forward(x)
