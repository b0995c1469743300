"""Llama 2 and 3, and the models that share their architecture, such as SmolLM2."""

from typing import ClassVar, Generic, Literal, Protocol, Self, TypeVar

import torch
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from baton.checkpoint.config import JsonObject, ModelConfig
from baton.core.errors import BatonError
from baton.core.shard import Shard
from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.kernels.attention import HEAD_DIM_MULTIPLE, MAX_HEAD_DIM, paged_attention
from baton.kernels.fp8_types import Activations
from baton.kernels.metadata import QKNorm
from baton.kernels.rope import rotate_and_store
from baton.layers.linear import Embedding, Linear, MergedLinear, RMSNorm, SwiGLU
from baton.layers.moe import MoE
from baton.layers.rope import RopeConfig, cos_sin_table
from baton.models.base import CausalLM, ForwardContext, KVSpec, LastTokens

_NOT_COMPARED = {
    # `effective_config` gives these in another form.
    *("rope_scaling", "rope_parameters", "original_max_position_embeddings", "layer_types"),
    # Every value that passes means the same.
    *("model_type", "is_causal", "per_layer_config"),
    # These say which weights are stored, or for how long a text.
    *("tie_word_embeddings", "num_nextn_predict_layers", "max_position_embeddings"),
}


class LlamaConfig(BaseModel):
    """The keys of config.json that decide what a model computes, with transformers' defaults.

    An option that we do not implement is typed so that only its harmless value passes.
    """

    model_types: ClassVar[tuple[str, ...]] = ("llama",)  # transformers picks its class by these
    unread: ClassVar[tuple[str, ...]] = ()  # Llama's keys that this family ignores
    synonyms: ClassVar[tuple[tuple[str, str], ...]] = ()  # (another name, the key)

    model_type: str | None = None
    vocab_size: PositiveInt
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11008
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_theta: PositiveFloat = 10_000.0
    rope_scaling: RopeConfig | None = None
    rope_parameters: RopeConfig | None = None  # where transformers 5 keeps the two above
    original_max_position_embeddings: PositiveInt | None = None
    partial_rotary_factor: float | None = Field(None, ge=1, le=1)
    hidden_act: Literal["silu"] = "silu"
    # In every family, transformers' cache and masks read these.
    sliding_window: PositiveInt | None = None
    attention_chunk_size: PositiveInt | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    is_causal: Literal[True] | None = None
    is_encoder_decoder: Literal[False] = False
    kv_sharing_modes: None = None
    per_layer_config: JsonObject | None = Field(None, max_length=0)

    @model_validator(mode="before")
    @classmethod
    def _keys_that_count(cls, stored: JsonObject) -> JsonObject:
        kept = {key: value for key, value in stored.items() if key not in cls.unread}
        for synonym, key in cls.synonyms:
            if synonym in kept and kept.setdefault(key, kept[synonym]) != kept[synonym]:
                raise ValueError(
                    f"{key} is {kept[key]} and {synonym} is {kept[synonym]}, but they are one "
                    "setting; give both the same value"
                )
        return kept | {"rope_scaling": kept.get("rope_scaling") or None}

    @model_validator(mode="after")
    def _is_of_this_family(self) -> Self:
        if self.model_type not in (None, *self.model_types):
            raise ValueError(
                f"model_type is {self.model_type}, but architectures names a model of type "
                f"{self.model_types[0]}; --hf-overrides can correct either"
            )
        if "sliding_attention" in (self.layer_types or ()) and not self.sliding_window:
            raise ValueError("layer_types has sliding_attention, but no sliding_window is in use")
        return self

    def effective_config(self) -> JsonObject:
        """Returns the settings that decide what given weights compute, each in one spelling."""
        rope = self.rope.model_dump(exclude={"original_max_position_embeddings"})
        if self.rope.rope_type in ("llama3", "yarn"):
            rope["original_max_position_embeddings"] = self._original_context
        _, _, kv_heads, head_dim, _ = self.kv_spec
        resolved = {
            "rope_theta": self._theta,
            "num_key_value_heads": kv_heads,
            "head_dim": head_dim,
        }
        return self.model_dump(exclude=_NOT_COMPARED) | rope | resolved | self._windows

    @property
    def _windows(self) -> dict[str, int | None]:
        """The limits on attention that are in use."""
        is_typed = self.layer_types is not None
        slides = not is_typed or "sliding_attention" in (self.layer_types or ())
        return {
            "sliding_window": self.sliding_window if slides else None,
            "attention_chunk_size": None if is_typed else self.attention_chunk_size,
        }

    def check_windows(self, max_len: int) -> None:
        """Raises if a token would attend to only some of those before it."""
        for key, window in self._windows.items():
            if window and window < max_len:
                raise BatonError(
                    f"config.json: {key} is {window:,}, less than the model length of "
                    f"{max_len:,}, and Baton's attention has no window; pass "
                    f"--max-model-len {window}"
                )

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias

    @property
    def kv_spec(self) -> KVSpec:
        heads = self.num_attention_heads
        head_dim = self.head_dim or self.hidden_size // heads
        return KVSpec(self.num_hidden_layers, heads, self.num_key_value_heads or heads, head_dim)

    @property
    def rope(self) -> RopeConfig:
        return self.rope_scaling or self.rope_parameters or RopeConfig()

    @property
    def rotary_dim(self) -> int:
        return self.kv_spec.head_dim

    @property
    def _theta(self) -> float:
        return self.rope.rope_theta or self.rope_theta

    @property
    def _original_context(self) -> int:
        return (
            self.original_max_position_embeddings
            or self.rope.original_max_position_embeddings
            or self.max_position_embeddings
        )

    def cos_sin(self, max_len: int, device: torch.device) -> Tensor:
        theta, context = self._theta, self._original_context
        return cos_sin_table(self.rope, theta, context, self.rotary_dim, max_len, device)

    @model_validator(mode="after")
    def _fits_the_kernels(self) -> Self:
        _, heads, kv_heads, head_dim, _ = self.kv_spec
        if heads % kv_heads:
            raise ValueError(f"{heads} attention heads cannot share {kv_heads} KV heads")
        if head_dim not in range(HEAD_DIM_MULTIPLE, MAX_HEAD_DIM + 1, HEAD_DIM_MULTIPLE):
            raise ValueError(
                f"head_dim is {head_dim}; it must be a multiple of {HEAD_DIM_MULTIPLE} "
                f"up to {MAX_HEAD_DIM}"
            )
        return self


Config = TypeVar("Config", bound=LlamaConfig)


class SelfAttention(Protocol):
    layer: int

    def divide(self, shard: Shard) -> None:
        """Keeps the shard's heads. The ranks' results then add up to the whole."""

    def store(self, x: Activations, cos_sin: Tensor, context: ForwardContext) -> Tensor:
        """Stores the KV of all tokens, and says so. Returns what holds their queries."""

    def forward(
        self, x: Activations, cos_sin: Tensor, context: ForwardContext, only: LastTokens | None
    ) -> Tensor:
        """Stores it, and attends from the tokens that are wanted."""


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig, layer: int, interleaved: bool = False) -> None:
        super().__init__()
        _, heads, kv_heads, dim, _ = config.kv_spec
        parts = {"q_proj": heads * dim, "k_proj": kv_heads * dim, "v_proj": kv_heads * dim}
        self.qkv_proj = MergedLinear(config.hidden_size, parts, config.qkv_bias)
        self.o_proj = Linear(heads * dim, config.hidden_size, config.attention_bias)
        self.layer = layer
        self._heads, self._kv_heads, self._head_dim = heads, kv_heads, dim
        self._interleaved = interleaved

    def divide(self, shard: Shard) -> None:
        heads, kv_heads = shard.heads(self._heads, self._kv_heads), shard.kv_heads(self._kv_heads)
        self.qkv_proj.keep_parts([heads, kv_heads, kv_heads], self._head_dim)
        self.o_proj.keep_inputs(heads, self._head_dim)

    def head_norm(self) -> QKNorm | None:
        return None

    def store(self, x: Activations, cos_sin: Tensor, context: ForwardContext) -> Tensor:
        cache, batch = context.cache[self.layer], context.attn_metadata
        qkv = self.qkv_proj.forward(x).view(len(x), -1, self._head_dim)
        rotate_and_store(qkv, cos_sin, cache, batch, self.head_norm(), self._interleaved)
        context.on_kv_written(self.layer)
        return qkv

    def forward(
        self, x: Activations, cos_sin: Tensor, context: ForwardContext, only: LastTokens | None
    ) -> Tensor:
        cache, batch = context.cache[self.layer], context.attn_metadata
        qkv = self.store(x, cos_sin, context)
        if only:
            qkv, batch = qkv.index_select(0, only.tokens), only.attn_metadata
        return self.o_proj.forward(paged_attention(qkv, cache, batch).flatten(1))


class Layer(nn.Module):
    def __init__(self, config: LlamaConfig, attention: SelfAttention, mlp: SwiGLU | MoE) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp
        self._is_last = attention.layer == config.num_hidden_layers - 1
        self._group = TensorParallelGroup()

    def divide(self, group: TensorParallelGroup) -> None:
        self._group = group
        self.self_attn.divide(group.shard)
        self.mlp.divide(group.shard)

    def forward(
        self, residual: Tensor, update: Tensor | None, cos_sin: Tensor, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        """Each norm first adds the update before it to the residual."""
        only = context.last_tokens if self._is_last else None
        x = self.input_layernorm.feed(residual, update)
        update = self._group.all_reduce(self.self_attn.forward(x, cos_sin, context, only))
        if only:
            residual = residual.index_select(0, only.tokens)
        norm = self.post_attention_layernorm
        if isinstance(self.mlp, MoE):
            update = self.mlp.forward(
                norm.forward(residual, update), (only or context).attn_metadata
            )
        else:
            update = self.mlp.forward(norm.feed(residual, update))
        return residual, self._group.all_reduce(update)


class Decoder(CausalLM, Generic[Config]):
    """Llama's stack of layers. A family names its config, and replaces the parts that differ."""

    config_type: type[Config]

    def __init__(self, model_config: ModelConfig, max_len: int, device: torch.device) -> None:
        super().__init__()
        self.config = config = model_config.parse(self.config_type)
        config.check_windows(max_len)
        self.kv_spec = config.kv_spec
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self._stack = tuple(
            Layer(config, self.attention(layer), self.feed_forward(layer))
            for layer in range(config.num_hidden_layers)
        )
        self.layers = nn.ModuleList(self._stack)  # a family may store its predictor behind them
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.ties_head = tied = config.tie_word_embeddings
        self.lm_head = None if tied else Embedding(config.vocab_size, config.hidden_size)
        self._cos_sin = config.cos_sin(max_len, device)

    @classmethod
    def effective_config(cls, model_config: ModelConfig) -> JsonObject:
        return model_config.parse(cls.config_type).effective_config()

    def attention(self, layer: int) -> SelfAttention:
        return Attention(self.config, layer)

    def feed_forward(self, layer: int) -> SwiGLU | MoE:
        return SwiGLU(self.config.hidden_size, self.config.intermediate_size, self.config.mlp_bias)

    def divide(self, group: TensorParallelGroup) -> None:
        for part in self.modules():
            if isinstance(part, Embedding | Layer):
                part.divide(group)

    @property
    def embeddings(self) -> Embedding:
        return self.embed_tokens

    def forward(self, embeddings: Tensor, context: ForwardContext) -> Tensor:
        residual, update = embeddings, None
        for layer in self._stack:
            residual, update = layer.forward(residual, update, self._cos_sin, context)
        return self.norm.forward(residual, update)


class Llama(Decoder[LlamaConfig]):
    config_type = LlamaConfig
