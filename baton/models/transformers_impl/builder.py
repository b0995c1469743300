"""Builds transformers' own class for an architecture, with no memory for its weights.

No `Auto` class is given the checkpoint, so nothing imports code that comes with it. The hub is
offline while a model is built, because some of transformers' classes would download kernels.
"""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock
from typing import Any

import torch
import transformers
from huggingface_hub import constants as hub_constants
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from baton.checkpoint.config import JsonObject, ModelConfig
from baton.layers.parameter import empty_parameter
from baton.models.transformers_impl.refusal import UnsupportedModelError, failing_as
from baton.models.transformers_impl.towers import leave_out_timm_towers

# The model is built in this dtype. A tensor that has another one keeps it, whatever `--dtype` is.
PLACEHOLDER_DTYPE = torch.bfloat16

_WITHHELD_KEYS = re.compile(
    r"_.*|auto_map|(attn|experts)_implementation"  # these name code to download
    r"|(quantization|compression)_config"  # Baton quantizes the weights itself
    r"|return_dict|output_(attentions|hidden_states|router_logits)"  # left over from training
)
_STATELESS_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
_BUILDING = RLock()  # the hub's offline mode and torch's default dtype are the whole process's


@contextmanager
def _offline() -> Iterator[None]:
    with _BUILDING:
        was_offline, hub_constants.HF_HUB_OFFLINE = hub_constants.HF_HUB_OFFLINE, True
        try:
            yield
        finally:
            hub_constants.HF_HUB_OFFLINE = was_offline


@_offline()
def read_config(model_config: ModelConfig) -> PreTrainedConfig:
    """Parses config.json with the config class of its architecture."""
    architecture, keys = _architecture_and_keys(model_config)
    model_class, stored = _model_class(architecture, keys), _without_withheld_keys(keys)
    expected = model_class.config_class
    model_type = str(stored.get("model_type", getattr(expected, "model_type", None)))
    if model_type not in CONFIG_MAPPING:
        raise UnsupportedModelError(f"transformers has no model_type {model_type}")
    config_class = CONFIG_MAPPING[model_type]
    with failing_as("transformers does not accept its config.json"):
        stored = config_class._decode_special_floats(stored)
        config: PreTrainedConfig = config_class.from_dict(stored)
    for candidate in config, config.get_text_config():
        if type(candidate) is expected:
            return candidate
    if MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type) == model_class.__name__:
        return config
    raise UnsupportedModelError(f"its model_type, {model_type}, is that of another architecture")


@_offline()
def build_model(model_config: ModelConfig, max_len: int) -> PreTrainedModel:
    """Returns the model, with all its tensors on the meta device."""
    model_class = _model_class(*_architecture_and_keys(model_config))
    config = read_config(model_config)
    _check_config(model_class, config, max_len)
    leave_out_timm_towers(config)
    with failing_as("transformers cannot build it from its config.json"), torch.device("meta"):
        model: PreTrainedModel = model_class._from_config(
            config, dtype=PLACEHOLDER_DTYPE, attn_implementation="eager"
        )
    sources = {sys.modules[type(module).__module__] for module in model.modules()}
    if not any(hasattr(source, "ALL_ATTENTION_FUNCTIONS") for source in sources):
        raise UnsupportedModelError("its layers do not use transformers' attention interface")
    for module in model.modules():
        if isinstance(module, PreTrainedModel):  # this looks for padding, on the host
            module.warn_if_padding_and_no_attention_mask = lambda *_: None  # type: ignore[method-assign]
    model.eval()
    return model


def declare_weights(model: PreTrainedModel) -> list[tuple[nn.Module, str]]:
    """Turns what a checkpoint stores into Baton's parameters, and computes the other buffers.

    Returns the buffers that should take the model's dtype. Until then, they are in float32.
    """
    computed = []
    for module in model.modules():
        for name in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(name)) is not None:
                has_model_dtype = buffer.dtype is PLACEHOLDER_DTYPE
                dtype = torch.float32 if has_model_dtype else buffer.dtype
                module._buffers[name] = torch.zeros(buffer.shape, dtype=dtype, device="cpu")
                computed += [(module, name)] * has_model_dtype
    for weight in model.parameters():
        weight._is_hf_initialized = True  # type: ignore[attr-defined]
    with _BUILDING, torch.device("cpu"):
        model.initialize_weights()

    in_float32 = model._keep_in_fp32_modules_strict or ()
    declared: dict[Tensor, nn.Parameter] = {}  # tied weights stay one parameter
    for name, stored in model.state_dict(keep_vars=True).items():
        own_dtype = None if stored.dtype is PLACEHOLDER_DTYPE else stored.dtype
        if any(re.search(pattern, name) for pattern in in_float32):
            own_dtype = torch.float32
        path, _, leaf = name.rpartition(".")
        weight = declared.setdefault(stored, empty_parameter(*stored.shape, dtype=own_dtype))
        setattr(model.get_submodule(path), leaf, weight)
    return computed


def freeze_rope(model: PreTrainedModel, max_len: int) -> None:
    """Stops rotary embeddings from changing with the longest position in a batch.

    Dynamic scaling starts only past `max_position_embeddings`, which no sequence reaches. Their
    buffers must have been computed.
    """
    rotaries: list[Any] = [module for module in model.modules() if hasattr(module, "rope_type")]
    for rotary in rotaries:
        types, parameters = rotary.rope_type, rotary.config.rope_parameters
        by_layer_type = dict(types) if isinstance(types, dict) else {None: types}
        for layer_type, rope_type in by_layer_type.items():
            if rope_type == "longrope":
                own = parameters[layer_type] if layer_type else parameters
                if (limit := own["original_max_position_embeddings"]) < max_len:
                    raise UnsupportedModelError(
                        "its longrope scaling changes every cached key once a sequence has more "
                        f"than {limit:,} tokens; pass --max-model-len {limit}"
                    )
            if rope_type in ("dynamic", "longrope"):
                by_layer_type[layer_type] = "default"
        rotary.rope_type = by_layer_type.get(None, by_layer_type)


def _architecture_and_keys(model_config: ModelConfig) -> tuple[str, JsonObject]:
    stored: JsonObject = json.loads(model_config.text)
    # `AutoConfig` has the same rule. Mistral's class would give every layer the window.
    if model_config.architecture == "MistralForCausalLM" and stored.get("layer_types"):
        return "MinistralForCausalLM", stored | {"model_type": "ministral"}
    return model_config.architecture, stored


def _model_class(architecture: str, stored: JsonObject) -> type[PreTrainedModel]:
    # transformers serves some models that came with their own code by a class of another name.
    name, model_type = architecture, str(stored.get("model_type"))
    if name.lower() == re.sub("[-_]", "", model_type) + "forcausallm":
        name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type, name)
    found = getattr(transformers, architecture, getattr(transformers, name, None))
    if not (isinstance(found, type) and issubclass(found, PreTrainedModel)):
        raise UnsupportedModelError(
            f"transformers {transformers.__version__} has no class of that name"
            + (", and Baton never runs a checkpoint's own code" if "auto_map" in stored else "")
        )
    return found


def _check_config(
    model_class: type[PreTrainedModel], config: PreTrainedConfig, max_len: int
) -> None:
    text = config.get_text_config()
    if not model_class.can_generate():
        raise UnsupportedModelError("it does not generate text")
    if config.is_encoder_decoder:
        raise UnsupportedModelError("it has an encoder")
    if others := sorted(set(getattr(text, "layer_types", None) or ()) - _STATELESS_LAYER_TYPES):
        raise UnsupportedModelError(
            f"it has layers of type {others[0]}, which cache more than keys and values"
        )
    positions = getattr(text, "max_position_embeddings", None) or max_len
    if 0 < positions < max_len:
        raise UnsupportedModelError(
            f"it has {positions:,} positions; pass --max-model-len {positions}"
        )


def _without_withheld_keys(stored: JsonObject) -> JsonObject:
    return {
        key: _without_withheld_keys(value) if isinstance(value, dict) else value
        for key, value in stored.items()
        if not _WITHHELD_KEYS.fullmatch(key)
    }
