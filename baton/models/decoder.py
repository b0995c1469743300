"""The stack of pre-norm decoder layers that the text families share."""

from collections.abc import Iterable
from itertools import chain
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from baton.checkpoint.config import JsonObject, ModelConfig
from baton.checkpoint.quantization import QuantScheme
from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.layers.attention import Attention, GroupedQueryAttention
from baton.layers.context import ForwardContext
from baton.layers.embedding import Embedding
from baton.layers.linear import Linear
from baton.layers.mlp import FeedForward, GatedMLP
from baton.layers.moe import Experts
from baton.layers.norm import RMSNorm
from baton.models.base import CausalLM
from baton.models.config import DecoderConfig

ConfigT = TypeVar("ConfigT", bound=DecoderConfig)


class DecoderLayer(nn.Module):
    """One transformer layer: h += attention(norm(h)), and then h += mlp(norm(h))."""

    def __init__(self, config: DecoderConfig, attention: Attention, mlp: FeedForward) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp
        self._is_last = attention.layer_index == config.num_hidden_layers - 1
        self._group = TensorParallelGroup()

    def shard_weights(self, group: TensorParallelGroup) -> None:
        self._group = group
        self.self_attn.shard_weights(group)
        self.mlp.shard_weights(group.shard)

    def quantize(self, scheme: QuantScheme, path: str) -> None:
        """Quantizes the attention and feed-forward blocks of the checkpoint's layer at `path`."""
        for name, module in chain(
            self.self_attn.named_modules(prefix=f"{path}.self_attn"),
            self.mlp.named_modules(prefix=f"{path}.mlp"),
        ):
            if isinstance(module, Linear | Experts):
                module.quantize(scheme, name)

    def forward(
        self, residual: Tensor, update: Tensor | None, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        """Takes and returns the hidden states as residual + update: the next norm adds the two."""
        attention, mlp = self.self_attn, self.mlp
        last_tokens = context.last_tokens if self._is_last else None
        x = self.input_layernorm.forward_for(attention.input_quant_method, residual, update)
        update = self._group.all_reduce(attention.forward(x, context, last_tokens))
        if last_tokens:
            residual = residual.index_select(0, last_tokens.logits_indices)
        x = self.post_attention_layernorm.forward_for(mlp.input_quant_method, residual, update)
        update = mlp.forward(x, (last_tokens or context).attn_metadata)
        return residual, self._group.all_reduce(update)


class LayerInputs:
    """Keeps the hidden states that enter some of a decoder's layers, for a drafter to read."""

    def __init__(self, layers: Iterable[int]) -> None:
        self._layers = sorted(layers)
        self._hidden: dict[int, Tensor] = {}

    def record(self, layer: int, residual: Tensor, update: Tensor | None) -> None:
        if layer in self._layers:  # as a new tensor, since the layer changes `residual` in place
            self._hidden[layer] = residual.clone() if update is None else residual + update

    def take(self) -> Tensor:
        """Returns those of the last forward pass side by side: [tokens, layers * hidden]."""
        hidden, self._hidden = self._hidden, {}
        return torch.cat([hidden[layer] for layer in self._layers], 1)


class Decoder(CausalLM, Generic[ConfigT]):
    """A decoder-only transformer, by default with Llama's attention and feed-forward blocks.

    A family sets `config_type`, and overrides `build_attention` or `build_feed_forward`.
    """

    config_type: type[ConfigT]
    layer_inputs: LayerInputs | None = None

    def __init__(self, model_config: ModelConfig, max_len: int, device: torch.device) -> None:
        super().__init__(model_config, max_len, device)
        self.config = config = model_config.parse(self.config_type)
        config.check_windows(max_len)
        self.rope = config.rotary_embedding(max_len, device)
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self._decoder_layers = tuple(
            DecoderLayer(config, self.build_attention(index), self.build_feed_forward(index))
            for index in range(config.num_hidden_layers)
        )
        self.layers = nn.ModuleList(self._decoder_layers)  # a family may append its MTP layer
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.ties_head = config.tie_word_embeddings
        self.lm_head = None if self.ties_head else Embedding(config.vocab_size, config.hidden_size)

    def build_attention(self, layer_index: int) -> Attention:
        config = self.config
        return GroupedQueryAttention(
            layer_index,
            config.attention_spec,
            self.rope,
            config.hidden_size,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )

    def build_feed_forward(self, layer_index: int) -> FeedForward:
        return GatedMLP(
            self.config.hidden_size, self.config.intermediate_size, self.config.mlp_bias
        )

    @classmethod
    def effective_config(cls, model_config: ModelConfig) -> JsonObject:
        return model_config.parse(cls.config_type).effective_config()

    def shard_weights(self, group: TensorParallelGroup) -> None:
        for module in self.modules():
            if isinstance(module, Embedding | DecoderLayer):
                module.shard_weights(group)

    @property
    def embeddings(self) -> Embedding:
        return self.embed_tokens

    def forward(self, embeddings: Tensor, context: ForwardContext) -> Tensor:
        residual, update = embeddings, None
        for index, layer in enumerate(self._decoder_layers):
            if self.layer_inputs:
                self.layer_inputs.record(index, residual, update)
            residual, update = layer.forward(residual, update, context)
        return self.norm.forward(residual, update)
