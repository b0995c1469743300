"""Qwen2 and Qwen2.5."""

from pydantic import NonNegativeInt, PositiveInt, model_validator

from baton.checkpoint.config import JsonObject
from baton.models.config import DecoderConfig
from baton.models.decoder import Decoder


class QwenConfig(DecoderConfig):
    """The keys that all Qwen models share. With `use_sliding_window`, later layers have one."""

    has_windows = True

    intermediate_size: PositiveInt = 22016
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    max_window_layers: NonNegativeInt = 28  # in spite of its name, the layers that have no window

    @model_validator(mode="before")
    @classmethod
    def _drop_unused_window(cls, stored: JsonObject) -> JsonObject:
        """Checkpoints without windows have all sorts of values in these keys."""
        unused = () if stored.get("use_sliding_window") else ("sliding_window", "max_window_layers")
        return {key: value for key, value in stored.items() if key not in unused}

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def is_sliding_by_default(self, layer_index: int) -> bool:
        return layer_index >= self.max_window_layers


class Qwen2Config(QwenConfig):
    """Qwen2's config.json."""

    model_types = ("qwen2",)
    ignored_keys = ("attention_bias", "mlp_bias")

    @property
    def qkv_bias(self) -> bool:
        return True


class Qwen2(Decoder[Qwen2Config]):
    """Llama with a bias on the query, key and value projections."""

    config_type = Qwen2Config
