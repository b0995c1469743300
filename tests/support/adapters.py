"""Has PEFT write LoRA adapters with random weights, and merge them into their base."""

import warnings

import torch

from tests.support.reference import Reference

ALL_PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def write_adapter(folder, base, seed=0, dtype=torch.float32, **options):
    """Writes an adapter for the checkpoint `base`. `options` are those of PEFT's `LoraConfig`."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(Reference(base).model, config)
        torch.manual_seed(seed)
        # PEFT starts B at zero. These weights change most tokens. A tower's stay untrained.
        for name, weight in model.named_parameters():
            if ".lora_" in name and not any(part in name for part in _TOWER_PARTS):
                is_a = "lora_A" in name
                weight.data.normal_(0, weight.shape[-1] ** -0.5 if is_a else 0.2)
        model.to(dtype).save_pretrained(folder)
    return folder


_TOWER_PARTS = "vision", "visual", "projector", "connector", "audio"


def merged_reference(base, adapter):
    """Returns the `Reference` of PEFT's merged model."""
    from peft import PeftModel

    reference = Reference(base)
    # An update of the embeddings is none of a tied head, while PEFT trains it.
    head = reference.model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.clone())
    with warnings.catch_warnings(action="ignore"):
        reference.model = PeftModel.from_pretrained(reference.model, adapter).merge_and_unload()
    return reference
