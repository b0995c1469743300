"""A channel to a pool that is mapped into this process, so that a write is a plain copy."""

import struct
from collections.abc import Callable, Sequence

import torch

from baton.core.pool import Strip
from baton.core.shipping import Shipment
from baton.kernels.blocks import copy_blocks
from baton.kernels.marks import Mark
from transfer.pool import Pool
from transfer.transport import Channel, Send


class MappedChannel(Channel):
    def __init__(self, source: Pool, target: Pool, unmap: Callable[[], None]) -> None:
        self._source = source
        self.target = target
        self._unmap = unmap
        # A shipment's ids, on the host and on the device. It has landed before the next is planned.
        size, device = 2 * source.spec.num_blocks, source.data.device
        self._host_ids = torch.empty(size, dtype=torch.int32, pin_memory=source.data.is_cuda)
        self._host_view = self._host_ids.numpy().data
        self._ids = self._host_ids.to(device)

    def plan(self, shipment: Shipment) -> Send:
        count = len(shipment.sources)
        struct.pack_into(f"{2 * count}i", self._host_view, 0, *shipment.sources, *shipment.targets)
        self._ids.copy_(self._host_ids, non_blocking=True)
        route = self._ids[:count], self._ids[count : 2 * count]

        def send(strips: Sequence[Strip], after: Mark) -> None:
            after.wait_on_device()
            for planes, source_offset, target_offset, size in strips:
                source = self._source.rows(planes, source_offset, size)
                copy_blocks(source, self.target.rows(planes, target_offset, size), *route)

        return send

    def close(self) -> None:
        del self.target
        self._unmap()
