"""Mistral and Ministral, and the language model of Mistral Small 3.1 and 3.2."""

from typing import ClassVar

from pydantic import PositiveInt

from baton.models.config import DecoderConfig
from baton.models.decoder import Decoder


class MistralConfig(DecoderConfig):
    """Mistral's config.json. Ministral's is the same, with `layer_types`."""

    model_types: ClassVar[tuple[str, ...]] = ("mistral", "ministral")
    ignored_keys = ("attention_bias", "mlp_bias")
    has_windows = True

    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt | None = 4096


class Mistral(Decoder[MistralConfig]):
    """Llama with sliding-window attention."""

    config_type = MistralConfig
