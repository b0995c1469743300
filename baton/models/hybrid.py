"""The keys of config.json that the families with recurrent layers share."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, JsonValue, NonNegativeFloat, PositiveFloat, model_validator

from baton.checkpoint.config import JsonObject
from baton.models.config import DecoderConfig

_NO_LIMIT = 1e38
_OLDER_LAYER_TYPES: dict[str, JsonValue] = {
    "mamba": "linear_attention",
    "attention": "full_attention",
}


def _in_current_spelling(layer_type: JsonValue) -> JsonValue:
    return _OLDER_LAYER_TYPES.get(str(layer_type), layer_type)


def _finite(limit: JsonValue) -> JsonValue:
    """Published configs write infinity as such, as 1e308, or as transformers 5 does."""
    is_infinite = isinstance(limit, float) and limit > _NO_LIMIT
    return _NO_LIMIT if is_infinite or limit == {"__float__": "Infinity"} else limit


CURRENT_SPELLING = BeforeValidator(_in_current_spelling)
LayerType = Annotated[Literal["full_attention", "linear_attention"], CURRENT_SPELLING]
TimeStepLimit = tuple[NonNegativeFloat, Annotated[PositiveFloat, BeforeValidator(_finite)]]
NO_TIME_STEP_LIMIT = 0.0, _NO_LIMIT


class HybridConfig(DecoderConfig):
    """The config of a family in which `layer_types` gives some layers a recurrent state."""

    layer_types: list[LayerType] | None = None  # type: ignore[assignment]

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError(
                f"layer_types has {len(self.layer_types)} entries, but num_hidden_layers is "
                f"{self.num_hidden_layers}; give one for each layer"
            )
        return self

    def is_recurrent(self, layer_index: int) -> bool:
        if self.layer_types is None:
            return self.is_recurrent_by_default(layer_index)
        return self.layer_types[layer_index] == "linear_attention"

    def is_recurrent_by_default(self, layer_index: int) -> bool:
        """Returns whether the layer is recurrent, if config.json has no `layer_types`."""
        return True

    def effective_config(self) -> JsonObject:
        recurrent = filter(self.is_recurrent, range(self.num_hidden_layers))
        return super().effective_config() | {"recurrent layers": [*recurrent]}
