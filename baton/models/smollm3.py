"""SmolLM3."""

from pydantic import Field, PositiveFloat, PositiveInt

from baton.checkpoint.config import JsonObject
from baton.models.config import DecoderConfig
from baton.models.decoder import Decoder


class SmolLM3Config(DecoderConfig):
    """SmolLM3's config.json."""

    model_types = ("smollm3",)
    has_windows = True

    hidden_size: PositiveInt = 2048
    num_hidden_layers: PositiveInt = 36
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32768
    rope_theta: PositiveFloat = 2_000_000.0
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    no_rope_layers: list[bool] | None = None  # in spite of its name, true where a layer has RoPE
    no_rope_layer_interval: PositiveInt = Field(4, exclude=True)

    def has_rope(self, layer_index: int) -> bool:
        if self.no_rope_layers is None:
            return (layer_index + 1) % self.no_rope_layer_interval != 0
        return self.no_rope_layers[layer_index]

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def is_sliding_by_default(self, layer_index: int) -> bool:
        return not self.has_rope(layer_index)

    def check_sizes(self) -> None:
        super().check_sizes()
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError(f"no_rope_layers needs {self.num_hidden_layers} entries")

    def effective_config(self) -> JsonObject:
        layers = range(self.num_hidden_layers)
        return super().effective_config() | {"no_rope_layers": [*map(self.has_rope, layers)]}


class SmolLM3(Decoder[SmolLM3Config]):
    """Llama with no position embedding (NoPE) in every fourth layer."""

    config_type = SmolLM3Config
