"""The cache messager, which sends each layer of a step while the next layer computes."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from threading import Thread

import torch

from baton.core.kv_transfer import PROBE_GRANT, KVTransfer, PoolAddress, PoolHandle
from baton.kernels.events import record_event
from transfer.pool import Pool
from transfer.sender import OnEvent, Sender, SendJob
from transfer.transport import Transport

_CLOSE_TIMEOUT_S = 30.0


@dataclass(frozen=True)
class StepHook:
    """The layer hook that tells a step's transfers when each layer is ready. It never blocks."""

    device: torch.device
    jobs: list[SendJob]

    def started(self) -> None:
        self._record()

    def written(self, layer: int) -> None:
        self._record()  # layers come in order

    def _record(self) -> None:
        events = [record_event(self.device)]
        for job in self.jobs:
            job.record(events)


class CacheMessager:
    """Moves KV for one rank: offers its pool to peers, and writes blocks into theirs.

    `handle` is what a peer needs to reach the pool. Each open peer has a `Sender` thread.
    """

    def __init__(self, pool: Pool, transports: Mapping[str, Transport], epoch: int = 1) -> None:
        self._pool = pool
        self._transports = transports
        self._senders: dict[str, Sender] = {}
        self._closing: list[Thread] = []
        addresses = (PoolAddress(name, t.address, t.can_cut_off) for name, t in transports.items())
        self.handle = PoolHandle(epoch, pool.spec, tuple(addresses))
        self.allow(PROBE_GRANT, [pool.spec.probe_block])

    def shutdown(self) -> None:
        """Waits for the senders to release their peers' pools, and closes the transports.

        The caller must have closed every peer first.
        """
        for thread in self._closing:
            thread.join(_CLOSE_TIMEOUT_S)
        for transport in self._transports.values():
            transport.close()

    # Receiving: peers write into this rank's pool.

    def allow(self, grant: int, blocks: Sequence[int]) -> None:
        """Lets a peer write to `blocks` under the grant."""
        for transport in self._transports.values():
            transport.allow(grant, blocks)

    def forbid(self, grant: int) -> None:
        """Ends a grant. On a transport with `can_cut_off`, no write under it lands after this."""
        for transport in self._transports.values():
            transport.forbid(grant)

    def probe_checksum(self) -> int:
        """Returns the CRC-32 of the probe block, with which `baton doctor` checks a write."""
        return zlib.crc32(self._pool.block(self._pool.spec.probe_block).numpy().tobytes())

    # Sending: this rank writes into the pools of peers.

    def open(self, peer: str, pool: PoolHandle, on_event: OnEvent) -> None:
        """Starts connecting to a peer's pool. `on_event` is called from other threads."""
        self._senders[peer] = Sender(self._pool, self._transports, peer, pool, on_event)

    def close(self, peer: str) -> None:
        """Releases the peer's pool once the current transfer has ended. Queued transfers fail."""
        sender = self._senders.pop(peer)
        sender.close()
        self._closing = [*filter(Thread.is_alive, self._closing), sender.thread]

    def send_blocks(self, transfers: Sequence[KVTransfer]) -> StepHook:
        """Queues transfers. Each layer is sent when the returned hook reports it as written."""
        jobs = [SendJob(transfer) for transfer in transfers]
        for job in jobs:
            self._senders[job.transfer.peer].add(job)
        return StepHook(self._pool.data.device, jobs)

    def send_filled(self, transfer: KVTransfer, wait: Callable[[], None] = lambda: None) -> None:
        """Queues a transfer of blocks that the device has written by the time `wait` returns."""
        self._senders[transfer.peer].add(SendJob(transfer, wait))
