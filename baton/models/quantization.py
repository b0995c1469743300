"""Chooses the weights that a model keeps in e4m3."""

from torch import nn

from baton.checkpoint.quantization import Fp8Scheme
from baton.layers.linear import Linear, SwiGLU
from baton.layers.moe import Experts, MoE
from baton.models.deepseek_v3 import LatentAttention
from baton.models.llama import Attention, Layer


def quantize(model: nn.Module, scheme: Fp8Scheme) -> None:
    """The products of its decoder layers. The weights have no memory yet, and are divided."""
    for path, layer in list(model.named_modules()):
        if isinstance(layer, Layer):
            _quantize_layer(layer, f"model.{path}", scheme)


def _quantize_layer(layer: Layer, path: str, scheme: Fp8Scheme) -> None:
    attention, mlp = layer.self_attn, layer.mlp
    # A gate's rounding would change the experts. The absorbed matrix is small, and is also applied
    # transposed, where its rows' scales no longer factor out of a sum.
    plain = [mlp.gate] if isinstance(mlp, MoE) else []
    plain += [attention.kv_b_proj] if isinstance(attention, LatentAttention) else []
    parts = [
        *layer.get_submodule("self_attn").named_modules(prefix=f"{path}.self_attn"),
        *mlp.named_modules(prefix=f"{path}.mlp"),
    ]
    for name, part in parts:
        if isinstance(part, Linear | Experts) and part not in plain:
            kinds = ["weight"] if isinstance(part, Linear) else ["gate_up_proj", "down_proj"]
            stored = (each for kind in kinds for each, _ in part.targets(name, kind))
            modules = [each.removesuffix(".weight") for each in stored]
            if all(map(scheme.covers, modules)):
                part.quantize(scheme, all(map(scheme.rounds_inputs, modules)))
    if isinstance(attention, Attention):
        layer.input_layernorm.feeds_fp8 = attention.qkv_proj.takes_fp8
    if isinstance(mlp, SwiGLU):
        layer.post_attention_layernorm.feeds_fp8 = mlp.gate_up_proj.takes_fp8
