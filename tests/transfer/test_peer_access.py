"""`ipc` towards a GPU that the writer's GPU cannot reach. The second GPU is made up."""

from dataclasses import replace
from types import SimpleNamespace
from uuid import UUID

import numpy as np
import pytest
import torch

from baton.distributed import cuda_driver
from tests.support.ranks import plain_pool

FAR = UUID(int=1)


@pytest.fixture
def far_gpu(monkeypatch):
    def own():
        return real(0) if has_gpu else SimpleNamespace(uuid=UUID(int=0))

    real, has_gpu = torch.cuda.get_device_properties, torch.cuda.is_available()

    def add():
        far = SimpleNamespace(uuid=FAR)
        for name, fake in {
            "current_device": lambda: 0,
            "device_count": lambda: 2,
            "get_device_properties": lambda card=0: far if card == 1 else own(),
            "can_device_access_peer": lambda source, target: False,
        }.items():
            monkeypatch.setattr(torch.cuda, name, fake)

    return add


def test_memory_without_peer_access_is_never_opened(far_gpu):
    far_gpu()
    with pytest.raises(cuda_driver.DriverError, match=f"has no peer access to GPU-{FAR}"):
        cuda_driver.open_exported(FAR.bytes + bytes(64), 256)


@pytest.mark.gpu
def test_auto_takes_the_next_transport_and_says_why(writer, owner, far_gpu, caplog):
    handle = owner.reset(plain_pool(9), ["ipc", "tcp"], "cuda")
    owner.allow(1, (5, 2))
    writer.reset(plain_pool(4), ["ipc", "tcp"], "cuda")
    ipc, tcp = handle.addresses
    near = UUID(str(torch.cuda.get_device_properties(0).uuid))
    far_gpu()
    moved = replace(ipc, data=ipc.data.replace(near.bytes, FAR.bytes, 1))
    writer.open(replace(handle, addresses=(moved, tcp)))
    writer.send_blocks((0, 1), (5, 2))
    assert writer.outcome().transport == "tcp"
    assert f"moving from ipc to tcp: GPU-{near} has no peer access" in caplog.text
    for source, target in zip(writer.regions(), owner.regions(), strict=True):
        assert np.array_equal(source[[0, 1]], target[[5, 2]])
