"""Llama 2 and 3, and the models that share their architecture, such as SmolLM2."""

from baton.models.config import DecoderConfig
from baton.models.decoder import Decoder


class LlamaConfig(DecoderConfig):
    """Llama's config.json, whose keys and defaults are those of `DecoderConfig`."""

    model_types = ("llama",)


class Llama(Decoder[LlamaConfig]):
    """The default decoder: grouped-query attention with RoPE, and SwiGLU."""

    config_type = LlamaConfig
