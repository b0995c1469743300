"""The cache messager: it sends each layer of a step while the next layer computes."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from threading import Thread

import torch

from baton.core.kv_transfer import PROBE_GRANT, KVTransfer, PoolAddress, PoolHandle, TransferEvent
from baton.kernels.events import record_event
from transfer.pool import Pool
from transfer.sender import Sender, SendJob
from transfer.transport import Transport

_CLOSE_S = 30.0


@dataclass(frozen=True)
class StepHook:
    """Passes a step's progress on to its transfers. It never makes the runner wait."""

    device: torch.device
    jobs: list[SendJob]

    def started(self) -> None:
        self._pass_on(1)

    def written(self, layer: int) -> None:
        self._pass_on(1)  # layers come in order

    def all_written(self, layers: int) -> None:
        """In place of the other two, for blocks that were filled earlier."""
        self._pass_on(1 + layers)

    def _pass_on(self, marks: int) -> None:
        here = record_event(self.device)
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
        self.allow(PROBE_GRANT, [pool.spec.probe_block])

    def shutdown(self) -> None:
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

    def probe_checksum(self) -> int:
        return zlib.crc32(self._pool.block(self._pool.spec.probe_block).numpy().tobytes())

    # As a writer to the pools of others.

    def open(self, peer: str, pool: PoolHandle, tell: Callable[[TransferEvent], None]) -> None:
        """Connects now, in the background. `tell` is called from other threads."""
        self._senders[peer] = Sender(self._pool, self._transports, peer, pool, tell)

    def close(self, peer: str) -> None:
        """Lets go of the peer's pool, once the transfer under way has ended. The rest fail."""
        sender = self._senders.pop(peer)
        sender.close()
        self._closing = [*filter(Thread.is_alive, self._closing), sender.thread]

    def send_blocks(self, transfers: Sequence[KVTransfer]) -> StepHook:
        """Sends these as the hook hears of each layer."""
        jobs = [SendJob(transfer) for transfer in transfers]
        for job in jobs:
            self._senders[job.transfer.peer].add(job)
        return StepHook(self._pool.data.device, jobs)
