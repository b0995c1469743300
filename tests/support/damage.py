"""Checkpoints with a NaN in them."""

import torch
from safetensors.torch import load_file, save_file


def write_nan(folder, name, at, file="model.safetensors"):
    """Sets `at` of the weight `name` to NaN, in the folder's file."""
    weights = {key: tensor.clone() for key, tensor in load_file(folder / file).items()}
    weights[name][at] = torch.nan
    save_file(weights, folder / file, {"format": "pt"})
    return folder
