"""Which nodes keep their entries under one name."""

import torch

from baton.checkpoint.identity import RANDOM_WEIGHTS
from baton.core.checkpoint import Checkpoint
from baton.core.settings import Device
from baton.node.builder import name_in_store


def test_only_random_weights_have_a_name_for_each_device_and_version_of_torch(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    real, random = set(), set()
    for version in ("1", "2"):
        monkeypatch.setattr(torch, "__version__", version)
        for device in (Device.CPU, Device.CUDA):
            real.add(name_in_store(Checkpoint("0" * 64, "{}"), device))
            random.add(name_in_store(Checkpoint(RANDOM_WEIGHTS, "{}"), device))
    assert (len(real), len(random)) == (1, 4)
