"""A channel to a pool that is mapped into this process, so that a write is a plain copy."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from baton.core.pool import Strip
from baton.core.shipping import Shipment
from baton.kernels.blocks import copy_blocks
from transfer.marks import Mark
from transfer.pool import Pool
from transfer.transport import Channel, Send


def block_ids(ids: object, device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(ids, np.int32)).to(device)


class MappedChannel(Channel):
    def __init__(self, source: Pool, target: Pool, unmap: Callable[[], None]) -> None:
        self._source = source
        self.target = target
        self._unmap = unmap

    def plan(self, shipment: Shipment) -> Send:
        route = block_ids((shipment.sources, shipment.targets), self._source.data.device).unbind()

        def send(strips: Sequence[Strip], after: Mark) -> None:
            after.wait_on_device()
            for planes, source_offset, target_offset, size in strips:
                source = self._source.rows(planes, source_offset, size)
                copy_blocks(source, self.target.rows(planes, target_offset, size), *route)

        return send

    def close(self) -> None:
        del self.target
        self._unmap()
