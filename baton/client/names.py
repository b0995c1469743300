"""Gives a trainer's tensors the names that they would have in a checkpoint."""

import re

# What DDP, FSDP, torch.compile and activation checkpointing add to a name.
_WRAPPERS = re.compile(
    r"^(_orig_mod\.)?module\.|_(fsdp_wrapped_module|checkpoint_wrapped_module|orig_mod)\."
)


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)
