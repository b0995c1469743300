"""The cache messager: it sends each layer of a step while the next layer computes."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from threading import Thread

import torch

from baton.core.shipping import TRIAL_GRANT, MessagerNews, PoolAddress, PoolHandle, Shipment
from baton.kernels.marks import mark
from transfer.pool import Pool
from transfer.sender import Job, Sender
from transfer.transport import Transport

_CLOSE_S = 30.0


@dataclass(frozen=True)
class StepHook:
    """Passes a step's progress on to its shipments. It never makes the runner wait."""

    device: torch.device
    jobs: list[Job]

    def started(self) -> None:
        self._pass_on(1)

    def written(self, layer: int) -> None:
        self._pass_on(1)  # layers come in order

    def all_written(self, layers: int) -> None:
        """In place of the other two, for blocks that were filled earlier."""
        self._pass_on(1 + layers)

    def _pass_on(self, marks: int) -> None:
        here = mark(self.device)
        for job in self.jobs * marks:
            job.coming.put(here)


class CacheMessager:
    def __init__(self, pool: Pool, transports: Mapping[str, Transport], epoch: int = 1) -> None:
        self._pool = pool
        self._transports = transports
        self._senders: dict[str, Sender] = {}
        self._closing: list[Thread] = []
        addresses = (PoolAddress(name, t.address, t.can_cut_off) for name, t in transports.items())
        self.handle = PoolHandle(epoch, pool.spec, tuple(addresses))
        self.allow(TRIAL_GRANT, [pool.spec.spare_block])

    def shut(self) -> None:
        """Call it with every channel closed. On return it is out of its peers' pools."""
        for thread in self._closing:
            thread.join(_CLOSE_S)
        for transport in self._transports.values():
            transport.close()

    # As the owner of a pool.

    def allow(self, grant: int, blocks: Sequence[int]) -> None:
        for transport in self._transports.values():
            transport.allow(grant, blocks)

    def forbid(self, grant: int) -> None:
        """On transports that can cut a writer off, nothing lands under the grant after this."""
        for transport in self._transports.values():
            transport.forbid(grant)

    def spare_checksum(self) -> int:
        return zlib.crc32(self._pool.block(self._pool.spec.spare_block).numpy().tobytes())

    # As a writer to the pools of others.

    def open(self, peer: str, pool: PoolHandle, tell: Callable[[MessagerNews], None]) -> None:
        """Connects now, in the background. `tell` is called from other threads."""
        self._senders[peer] = Sender(self._pool, self._transports, peer, pool, tell)

    def close(self, peer: str) -> None:
        """Lets go of the peer's pool, once the shipment under way has ended. The rest fail."""
        sender = self._senders.pop(peer)
        sender.close()
        self._closing = [*filter(Thread.is_alive, self._closing), sender.thread]

    def ship(self, shipments: Sequence[Shipment]) -> StepHook:
        """Sends these as the hook hears of each layer."""
        jobs = [Job(shipment) for shipment in shipments]
        for job in jobs:
            self._senders[job.shipment.peer].add(job)
        return StepHook(self._pool.data.device, jobs)
