"""A channel to a pool that is mapped into this process, so that a write is a plain copy."""

import struct
from collections.abc import Callable, Sequence

import torch

from baton.core.pool import Strip
from baton.core.shipping import Shipment
from baton.kernels.blocks import BlockCopy, prepare_copy
from baton.kernels.marks import Mark
from transfer.pool import Pool
from transfer.transport import Channel, Send


class MappedChannel(Channel):
    def __init__(self, source: Pool, target: Pool, unmap: Callable[[], None]) -> None:
        self._source = source
        self.target = target
        self._unmap = unmap
        # A shipment's ids, on the host and on the device. It has landed before the next is planned.
        shape = 2, source.spec.num_blocks
        self._host_ids = torch.empty(shape, dtype=torch.int32, pin_memory=source.data.is_cuda)
        self._host_views = [ids.data for ids in self._host_ids.numpy()]
        self._ids = self._host_ids.to(source.data.device)
        self._copies: dict[Strip, BlockCopy] = {}

    def plan(self, shipment: Shipment) -> Send:
        count = len(shipment.sources)
        for view, ids in zip(self._host_views, (shipment.sources, shipment.targets), strict=True):
            struct.pack_into(f"{count}i", view, 0, *ids)
        self._ids.copy_(self._host_ids, non_blocking=True)

        def send(strips: Sequence[Strip], after: Mark) -> None:
            if not after.is_reached():
                after.wait_on_device()
            for strip in strips:
                (self._copies.get(strip) or self._prepare(strip))(count)

        return send

    def _prepare(self, strip: Strip) -> BlockCopy:
        source = self._source.rows(strip.planes, strip.source_offset, strip.size)
        target = self.target.rows(strip.planes, strip.target_offset, strip.size)
        self._copies[strip] = prepare_copy(source, target, *self._ids)
        return self._copies[strip]

    def close(self) -> None:
        self._copies.clear()
        del self.target
        self._unmap()
