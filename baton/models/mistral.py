"""Mistral: Llama, as long as no request outgrows the sliding window."""

from pydantic import PositiveInt

from baton.models.llama import Decoder, LlamaConfig


class MistralConfig(LlamaConfig):
    model_types = ("mistral",)
    unread = ("attention_bias", "mlp_bias")

    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt | None = 4096


class Mistral(Decoder[MistralConfig]):
    config_type = MistralConfig
