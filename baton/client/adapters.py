"""Turns a LoRA adapter in a trainer's memory into the two files that PEFT would save.

It imports no torch, and calls only the methods of the tensors that it is given.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from baton.client.http import ClusterError
from baton.client.names import unwrapped
from baton.core.errors import BatonError


class AdapterFiles(NamedTuple):
    """The contents of `adapter_config.json` and `adapter_model.safetensors`."""

    config: bytes
    weights: bytes


def files_of_folder(folder: Path) -> AdapterFiles:
    from baton.checkpoint.lora import adapter_files  # it imports pydantic, which takes a while

    try:
        return AdapterFiles(*(path.read_bytes() for path in adapter_files(folder)))
    except BatonError as error:
        raise ClusterError(str(error)) from error


def files_of_model(model: Any) -> AdapterFiles | None:
    """Returns the files of a PEFT model's active adapter, or None as `files_of_state` does."""
    while not hasattr(model, "peft_config") and hasattr(model, "module"):  # DDP
        model = model.module
    if not hasattr(model, "peft_config"):
        raise TypeError(f"{type(model).__name__} is no PEFT model; give a state dict and config")
    from peft import get_peft_model_state_dict

    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise ValueError(f"the model has {len(active)} active adapters; set_adapter chooses one")
    # With "auto", PEFT would ask the model hub whether the embeddings have been resized.
    state = get_peft_model_state_dict(model, adapter_name=active[0], save_embedding_layers=False)
    files = files_of_state(state, model.peft_config[active[0]])
    return files if _is_sender(model.parameters()) else None  # PEFT may have gathered them itself


def files_of_state(state: Mapping[str, Any], config: Any) -> AdapterFiles | None:
    """Returns the files of torch's or numpy's tensors, and of a `LoraConfig` or its dict.

    With DTensors, every rank of the trainer must call it, and all but rank 0 get None.
    """
    tensors, is_sender = {}, _is_sender(state.values())
    for name, tensor in state.items():
        if hasattr(tensor, "full_tensor"):
            tensor = tensor.full_tensor()
        if is_sender:
            tensors[unwrapped(name)] = tensor
    if not is_sender:
        return None
    settings = dict(config) if isinstance(config, Mapping) else config.to_dict()
    # Sorted, sets too, so that equal adapters have equal digests.
    text = json.dumps(settings, sort_keys=True, default=sorted)
    return AdapterFiles(text.encode(), _to_safetensors(tensors))


def _is_sender(tensors: Iterable[Any]) -> bool:
    return all(each.device_mesh.get_rank() == 0 for each in tensors if hasattr(each, "device_mesh"))


def _to_safetensors(tensors: Mapping[str, Any]) -> bytes:
    if all(hasattr(tensor, "detach") for tensor in tensors.values()):
        from safetensors.torch import save

        # Copies, since safetensors refuses views of one buffer, which FSDP's parameters are.
        copies = {name: each.detach().to("cpu", copy=True) for name, each in tensors.items()}
        return save({name: each.contiguous() for name, each in copies.items()})
    from safetensors.numpy import save as save_arrays

    return save_arrays({name: array.copy(order="C") for name, array in tensors.items()})
