"""EAGLE-3: a draft model of one layer, which reads hidden states from several of the model's."""

import json
from pathlib import Path
from typing import Literal, Self

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from baton.checkpoint import files
from baton.checkpoint.files import JsonObject
from baton.core.errors import BatonError
from baton.layers.attention import GroupedQueryAttention
from baton.layers.context import ForwardContext
from baton.layers.embedding import Embedding
from baton.layers.linear import Linear
from baton.layers.mlp import GatedMLP
from baton.layers.norm import RMSNorm
from baton.layers.rope import RotaryEmbedding
from baton.models.base import KVSpec
from baton.models.decoder import LayerInputs
from baton.models.llama import LlamaConfig


class Eagle3Config(LlamaConfig):
    """A Llama's config.json with EAGLE-3's keys. Those of later variants must be off."""

    num_hidden_layers: Literal[1] = 1
    draft_vocab_size: PositiveInt | None = None  # of its LM head
    target_hidden_size: PositiveInt | None = None
    eagle_aux_hidden_state_layer_ids: list[NonNegativeInt] | None = None
    norm_before_residual: bool = False
    speculators_model_type: Literal["eagle3"] | None = None
    norm_before_fc: Literal[False] = False
    fc_norm: Literal[False] = False
    norm_output: Literal[False] = False

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Reads EAGLE's own format, or the speculators library's, which nests the layer's keys."""
        stored = files.read(JsonObject, folder / "config.json")
        if isinstance(layer := stored.get("transformer_layer_config"), dict):
            stored = {"norm_before_residual": True, **stored, "model_type": None, **layer}
        return files.parse(cls, json.dumps(stored), "config.json")

    def aux_layers(self, model_layers: int) -> list[int]:
        """Returns the model's layers whose inputs it reads: by default low, middle and high."""
        layers = self.eagle_aux_hidden_state_layer_ids or [2, model_layers // 2, model_layers - 3]
        if not all(0 <= layer < model_layers for layer in layers):
            raise BatonError(
                f"it reads layers {layers}, and the model has {model_layers}; choose a draft model "
                "that was trained for this model"
            )
        return layers


class Eagle3Layer(nn.Module):
    """A Llama layer on a hidden state, whose attention also reads the next token's embedding."""

    def __init__(self, config: Eagle3Config, rope: RotaryEmbedding) -> None:
        super().__init__()
        size, eps, bias = config.hidden_size, config.rms_norm_eps, config.attention_bias
        self.input_layernorm = RMSNorm(size, eps)
        self.hidden_norm = RMSNorm(size, eps)
        self.self_attn = GroupedQueryAttention(
            0,
            config.attention_spec,
            rope,
            size,
            input_size=2 * size,
            qkv_bias=bias,
            output_bias=bias,
        )
        self.post_attention_layernorm = RMSNorm(size, eps)
        self.mlp = GatedMLP(size, config.intermediate_size, config.mlp_bias)
        self._norm_before_residual = config.norm_before_residual

    def write_kv(self, embeddings: Tensor, hidden: Tensor, context: ForwardContext) -> None:
        x = self._attention_input(embeddings, self.hidden_norm.forward(hidden), context)
        self.self_attn.write_kv(x, context)

    def forward(self, embeddings: Tensor, hidden: Tensor, context: ForwardContext) -> Tensor:
        """Returns the next hidden states. It may overwrite `hidden`."""
        normed = self.hidden_norm.forward(hidden)
        x = self._attention_input(embeddings, normed, context)
        residual = normed if self._norm_before_residual else hidden
        update = self.self_attn.forward(x, context, None)
        x = self.post_attention_layernorm.forward(residual, update)
        return residual.add_(self.mlp.forward(x, context.attn_metadata))

    def _attention_input(
        self, embeddings: Tensor, normed: Tensor, context: ForwardContext
    ) -> Tensor:
        """As in `MtpLayer`, a token's KV is at its own position, and position 0 has no input."""
        x = torch.cat([self.input_layernorm.forward(embeddings), normed], 1)
        return x.masked_fill_((context.attn_metadata.positions == 0)[:, None], 0)


class Eagle3(nn.Module):
    """The draft model. Its submodules have the names of their weights in a checkpoint."""

    def __init__(
        self,
        config: Eagle3Config,
        model_layers: int,
        has_embeddings: bool,
        max_len: int,
        device: torch.device,
    ) -> None:
        """Without `has_embeddings`, it is given the model's."""
        super().__init__()
        size, aux_layers = config.hidden_size, config.aux_layers(model_layers)
        head_size = config.draft_vocab_size or config.vocab_size
        self.embed_tokens = Embedding(config.vocab_size, size) if has_embeddings else None
        self.fc = Linear(len(aux_layers) * (config.target_hidden_size or size), size, bias=False)
        self.midlayer = Eagle3Layer(config, config.rotary_embedding(max_len, device))
        self.norm = RMSNorm(size, config.rms_norm_eps)
        self.lm_head = Embedding(head_size, size)
        # The model's id of each token in the head. A checkpoint's `d2t` is added to it.
        self.head_token_ids = torch.arange(head_size, device=device)
        self.layer_inputs = LayerInputs(aux_layers)
        self.kv_spec = KVSpec([self.midlayer.self_attn])

    def fuse_layer_inputs(self) -> Tensor:
        """Returns a hidden state for each token of the model's last forward pass."""
        return self.fc.forward(self.layer_inputs.take())

    def compute_logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        """Fills `out`, [tokens, the model's vocabulary]. It rules out tokens outside its head."""
        logits = self.lm_head.logits(self.norm.forward(hidden))
        return out.fill_(-torch.inf).index_copy_(1, self.head_token_ids, logits)

    @staticmethod
    def weight_name(stored_name: str) -> str | None:
        """Returns its own name for a checkpoint's tensor, or None for the maps of token ids."""
        name = stored_name.removeprefix("model.")
        return None if name in ("d2t", "t2d") else name.replace("layers.0.", "midlayer.")
