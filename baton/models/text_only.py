"""Finds the language model in a checkpoint that wraps it with a vision or audio tower.

The tower is not loaded, so the model is served for text alone.
"""

import json
from dataclasses import replace

from pydantic import BaseModel

from baton.checkpoint.config import JsonObject, ModelConfig

WRAPPER_RENAMES = (
    ("language_model.model.blocks.", "model.layers."),  # as transformers saves Kimi-K2.5
    ("language_model.model.", "model."),
    ("language_model.lm_head", "lm_head"),
    ("model.language_model.", "model."),  # in newer files, and in a trainer
)
TOWER_PREFIXES = (
    *("vision_tower.", "visual.", "vision_embedder.", "embed_vision."),
    *("multi_modal_projector.", "mm_projector.", "audio_tower.", "embed_audio."),
)


class _Wrapper(BaseModel):
    model_type: str | None = None
    text_config: JsonObject | None = None
    # These overrule the same keys in `text_config`.
    tie_word_embeddings: bool | None = None
    max_position_embeddings: int | None = None


def foreign_model_type(model_config: ModelConfig, model_types: tuple[str, ...]) -> str | None:
    """Returns the `model_type` of the language model inside a wrapper, if it is none of these."""
    wrapped = wrapped_config(model_config, model_types)
    inner = wrapped.parse(_Wrapper).model_type if wrapped else None
    return None if inner in model_types else inner


def wrapped_config(model_config: ModelConfig, model_types: tuple[str, ...]) -> ModelConfig | None:
    """Returns the config of the language model inside a wrapper, or None if there is no wrapper.

    A config of one of the family's `model_types` is no wrapper, even if it has a `text_config`.
    """
    wrapper = model_config.parse(_Wrapper)
    if wrapper.text_config is None or wrapper.model_type in model_types:
        return None
    outer = wrapper.model_dump(exclude={"model_type", "text_config"}, exclude_none=True)
    return replace(model_config, text=json.dumps(wrapper.text_config | outer))
