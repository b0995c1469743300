"""Writes LoRA adapters with random weights, for every dense projection of a model's layers."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from baton.checkpoint.config import ModelConfig
from baton.checkpoint.lora import CONFIG_FILE, WEIGHTS_FILE
from baton.core.settings import DType, EngineSettings
from baton.models.loader import build_on_meta
from baton.models.lora_targets import LoraLayout
from baton.models.tied_embeddings import LM_HEAD_NAME
from baton_cli.launch.child_process import ParentPipe


def main(parent: ParentPipe, config: ModelConfig, folders: list[Path], rank: int) -> None:
    """Answers with the size of one adapter in bytes."""
    parent.exit_with_parent()
    model = build_on_meta(config, 1, torch.device("cpu"))
    targets = LoraLayout(model, EngineSettings(dtype=DType.BFLOAT16)).targets
    del targets[LM_HEAD_NAME]
    for folder in folders:
        tensors = {}
        for name, target in targets.items():
            if not (target.is_embedding or target.is_routed):
                (_, outputs, inputs), module = target.shape, name.removesuffix(".weight")
                tensors[f"{module}.lora_A.weight"] = torch.randn(rank, inputs) * inputs**-0.5
                tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, rank) * 0.01
        folder.mkdir()
        save_file({name: each.bfloat16() for name, each in tensors.items()}, folder / WEIGHTS_FILE)
        settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
        (folder / CONFIG_FILE).write_text(json.dumps(settings))
    parent.send((folders[0] / WEIGHTS_FILE).stat().st_size)
