"""Finds the weights of a model that LoRA adapters may change."""

from baton.core.settings import EngineSettings
from baton.layers.lora import LoraEntries, LoraTarget, TakesLora
from baton.models.base import CausalLM
from baton.models.tied_embeddings import LM_HEAD_NAME


def enable_lora(model: CausalLM, entries: LoraEntries) -> dict[str, LoraTarget]:
    """Gives the language model's layers their entries, and returns their targets by weight name.

    A drafter's layers get none, so they compute without adapters. The model may be on meta.
    """
    targets = {LM_HEAD_NAME: model.head.enable_head_lora(entries)}
    layers = {*model.language_model.modules()} - {model.lm_head}
    for path, module in model.named_modules():
        is_drafter = f"{path}.".startswith(model.optional_prefixes)
        if module in layers and isinstance(module, TakesLora) and not is_drafter:
            targets.update(module.enable_lora(path, entries))
    return targets


def planned_slots_bytes(model: CausalLM, settings: EngineSettings) -> int:
    """Returns the memory of the slots that a model from `build_on_meta` would get, if any."""
    if not settings.enable_lora:
        return 0
    enable_lora(model, entries := LoraEntries())
    slot_elements = entries.slot_elements(settings.max_lora_rank)
    return settings.max_loras * slot_elements * settings.dtype.size_bytes
