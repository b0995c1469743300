"""Mistral, for sequences that fit in its sliding window."""

from pydantic import PositiveInt

from baton.models.config import DecoderConfig
from baton.models.decoder import Decoder


class MistralConfig(DecoderConfig):
    """Mistral's config.json."""

    model_types = ("mistral",)
    ignored_keys = ("attention_bias", "mlp_bias")

    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt | None = 4096


class Mistral(Decoder[MistralConfig]):
    """Llama's architecture. A model length beyond the sliding window is refused."""

    config_type = MistralConfig
