"""DeepSeek-V3: latent attention, and experts that are chosen group by group."""

from typing import Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError
from baton.core.shard import Shard
from baton.kernels.fp8_types import Activations
from baton.kernels.metadata import RoutingConfig
from baton.kernels.mla import MAX_RANK, MAX_ROTARY_DIM, mla_attention
from baton.kernels.mla_rope import rotate_and_store_latent
from baton.layers.linear import Linear, RMSNorm, SwiGLU, empty
from baton.layers.moe import Float32Gate, MoE
from baton.models.base import NO_PREDICTOR, ForwardContext, KVSpec, LastTokens
from baton.models.llama import Decoder, Layer, LlamaConfig
from baton.models.mtp import PREDICTION_LAYERS, MtpLayer

_LATENT_NORM_EPS = 1e-6  # whatever rms_norm_eps is


class DeepseekV3Config(LlamaConfig):
    model_types = ("deepseek_v3", "kimi_k2")
    unread = ("mlp_bias",)
    synonyms = (("num_local_experts", "n_routed_experts"),)

    hidden_size: PositiveInt = 7168
    intermediate_size: PositiveInt = 18432
    num_hidden_layers: PositiveInt = 61
    num_attention_heads: PositiveInt = 128
    max_position_embeddings: PositiveInt = 4096
    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    rope_interleave: bool = True
    first_k_dense_replace: NonNegativeInt = 3
    moe_intermediate_size: PositiveInt = 2048
    n_routed_experts: PositiveInt = 256
    n_shared_experts: NonNegativeInt = 1
    num_experts_per_tok: PositiveInt = 8
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 2.5
    num_nextn_predict_layers: NonNegativeInt | None = Field(1, validation_alias=PREDICTION_LAYERS)
    moe_layer_freq: Literal[1] = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    @property
    def kv_spec(self) -> KVSpec:
        cached = self.kv_lora_rank + self.qk_rope_head_dim
        return KVSpec(self.num_hidden_layers, self.num_attention_heads, 1, cached, is_latent=True)

    @property
    def rotary_dim(self) -> int:
        return self.qk_rope_head_dim

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def softmax_scale(self) -> float:
        strength = 0 if self.rope.rope_type == "default" else self.rope.mscale_all_dim or 0
        return float(self.qk_head_dim**-0.5 * self.rope.sharpening(strength) ** 2)

    @model_validator(mode="after")
    def _fits_the_kernels(self) -> Self:
        for name, most in (("kv_lora_rank", MAX_RANK), ("qk_rope_head_dim", MAX_ROTARY_DIM)):
            if (size := getattr(self, name)) not in range(8, most + 1, 8):
                raise ValueError(f"{name} is {size}; it must be a multiple of 8 up to {most}")
        experts, groups = self.n_routed_experts, self.n_group
        if experts % groups or experts < 2 * groups:
            raise ValueError(f"n_group is {groups}; {experts} experts make no such equal groups")
        if self.topk_group > groups:
            raise ValueError(f"topk_group is {self.topk_group}, but n_group is {groups}")
        return self


class LatentAttention(nn.Module):
    """Every head's key and value are linear in one latent vector, so only that is cached.

    They are never made. The keys' matrix is applied to the queries instead, and the values' to what
    attention returns. Positions come from a small rotated key, cached behind the latent.
    """

    def __init__(self, config: DeepseekV3Config, layer: int) -> None:
        super().__init__()
        size, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        if config.q_lora_rank:
            self.q_a_proj = Linear(size, config.q_lora_rank, bias)
            self.q_a_layernorm = RMSNorm(config.q_lora_rank, _LATENT_NORM_EPS)
            self.q_b_proj = Linear(config.q_lora_rank, heads * config.qk_head_dim, bias=False)
        else:
            self.q_proj = Linear(size, heads * config.qk_head_dim, bias=False)
        self._kv_dims = [config.qk_nope_head_dim, config.v_head_dim]
        self.kv_a_proj_with_mqa = Linear(size, config.kv_spec.head_dim, bias)
        self.kv_a_layernorm = RMSNorm(config.kv_lora_rank, _LATENT_NORM_EPS)
        self.kv_b_proj = Linear(config.kv_lora_rank, heads * sum(self._kv_dims), bias=False)
        self.o_proj = Linear(heads * config.v_head_dim, size, bias)
        self.layer = layer
        self._config = config
        self._heads = heads

    def divide(self, shard: Shard) -> None:
        """Each rank computes and caches the whole latent."""
        config = self._config
        heads = shard.heads(config.num_attention_heads, kv_heads=1)
        to_queries = self.q_b_proj if config.q_lora_rank else self.q_proj
        to_queries.keep_outputs(heads, config.qk_head_dim)
        self.kv_b_proj.keep_outputs(heads, sum(self._kv_dims))
        self.o_proj.keep_inputs(heads, config.v_head_dim)
        self._heads = len(heads)

    def _queries(self, x: Activations) -> Tensor:
        if not self._config.q_lora_rank:
            return self.q_proj.forward(x)
        return self.q_b_proj.forward(self.q_a_layernorm.forward(self.q_a_proj.forward(x), None))

    def store(self, x: Activations, cos_sin: Tensor, context: ForwardContext) -> Tensor:
        cache, batch, config = context.cache[self.layer], context.attn_metadata, self._config
        heads, norm = self._heads, self.kv_a_layernorm
        queries = self._queries(x).view(len(x), heads, -1)
        keys = self.kv_a_proj_with_mqa.forward(x)
        rotate_and_store_latent(
            queries, keys, norm.weight, norm.eps, cos_sin, cache, batch, config.rope_interleave
        )
        context.on_kv_written(self.layer)
        return queries

    def forward(
        self, x: Activations, cos_sin: Tensor, context: ForwardContext, only: LastTokens | None
    ) -> Tensor:
        cache, batch, config = context.cache[self.layer], context.attn_metadata, self._config
        queries, heads = self.store(x, cos_sin, context), self._heads
        if only:
            queries, batch = queries.index_select(0, only.tokens), only.attn_metadata

        to_keys, to_values = self.kv_b_proj.weight.unflatten(0, (heads, -1)).split(self._kv_dims, 1)
        plain, rotated = queries.split([config.qk_nope_head_dim, config.qk_rope_head_dim], 2)
        heard = mla_attention(_by_head(plain, to_keys), rotated, cache, batch, config.softmax_scale)
        return self.o_proj.forward(_by_head(heard, to_values.mT).flatten(1).contiguous())


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[tokens, heads, inputs], [heads, inputs, outputs] -> [tokens, heads, outputs]"""
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)


class Gate(Float32Gate):
    def __init__(self, size: int, experts: int) -> None:
        super().__init__(size, experts, bias=False)
        self.e_score_correction_bias = empty(experts)


class DeepseekMixture(MoE):
    gate: Gate

    def __init__(self, config: DeepseekV3Config) -> None:
        routing = RoutingConfig(
            config.num_experts_per_tok,
            is_sigmoid=True,
            normalizes=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
            groups=config.n_group,
            top_groups=config.topk_group,
        )
        gate = Gate(config.hidden_size, config.n_routed_experts)
        super().__init__(gate, routing, config.moe_intermediate_size, config.n_shared_experts)

    def correction(self) -> Tensor:
        return self.gate.e_score_correction_bias


class DeepseekV3(Decoder[DeepseekV3Config]):
    config_type = DeepseekV3Config

    def __init__(self, model_config: ModelConfig, max_len: int, device: torch.device) -> None:
        super().__init__(model_config, max_len, device)
        # The layers that predict further tokens are numbered on from the last.
        further = range(self.config.num_nextn_predict_layers or 0)
        self.optional_prefixes = tuple(f"layers.{len(self.layers) + layer}." for layer in further)

    def add_predictor(self) -> None:
        """The first of them. Its copies of the embeddings and the head stay skipped."""
        config, index = self.config, len(self.layers)
        if not config.num_nextn_predict_layers:
            raise BatonError(NO_PREDICTOR)
        parts = MtpLayer.around(
            Layer(config, self.attention(index), self.feed_forward(index)),
            RMSNorm(config.hidden_size, config.rms_norm_eps),
            self._cos_sin,
        )
        layer = parts.layer
        layer.enorm, layer.hnorm = parts.token_norm, parts.hidden_norm
        layer.eh_proj = parts.projection
        layer.shared_head = nn.ModuleDict({"norm": parts.final_norm})
        self.layers.append(layer)
        self.mtp_layer, self.kv_spec = parts, self.kv_spec._replace(layers=index + 1)

    def attention(self, layer: int) -> LatentAttention:
        return LatentAttention(self.config, layer)

    def feed_forward(self, layer: int) -> SwiGLU | MoE:
        if layer < self.config.first_k_dense_replace:
            return super().feed_forward(layer)
        return DeepseekMixture(self.config)
