"""The cache messager: it sends each layer of a step while the next layer computes."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Thread

import torch

from baton.core.kv import LayerTiming, PoolHandle, Shipment, Shipped
from transfer.marks import CudaMark, HostMark, Mark
from transfer.transport import Channel, TransferError, Transport

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Job:
    shipment: Shipment
    done: Callable[[Shipped], None]
    # The step's start, then each layer's KV being written, as the runner gets there.
    marks: SimpleQueue[Mark] = field(default_factory=SimpleQueue)


@dataclass(frozen=True)
class StepHook:
    """Passes a step's progress on to its shipments. It never makes the runner wait."""

    mark: type[Mark]
    jobs: list[_Job]

    def started(self) -> None:
        mark = self.mark()
        for job in self.jobs:
            job.marks.put(mark)

    def written(self, layer: int) -> None:
        self.started()  # layers come in order, so one mark is like the next


class CacheMessager:
    """Each peer has a thread of its own, so a slow one holds up no other."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._mark: type[Mark] = CudaMark if transport.pool.is_cuda else HostMark
        self._queues: dict[str, SimpleQueue[_Job | None]] = {}

    def open(self, peer: str, pool: PoolHandle) -> None:
        jobs = self._queues[peer] = SimpleQueue()
        Thread(target=self._serve, args=(pool, jobs), name=f"to-{peer}", daemon=True).start()

    def close(self, peer: str) -> None:
        """Lets go of the peer's pool, after the shipments already under way."""
        self._queues.pop(peer).put(None)

    def ship(self, shipments: Sequence[Shipment], done: Callable[[Shipped], None]) -> StepHook:
        """Sends these as the hook hears of each layer. `done` is called from another thread."""
        jobs = [_Job(shipment, done) for shipment in shipments]
        for job in jobs:
            self._queues[job.shipment.peer].put(job)
        return StepHook(self._mark, jobs)

    def _serve(self, pool: PoolHandle, jobs: SimpleQueue[_Job | None]) -> None:
        if self._transport.pool.is_cuda:
            # A side stream, for this thread alone, whose small kernels go ahead of the model's.
            torch.cuda.set_stream(torch.cuda.Stream(self._transport.pool.device, priority=-1))
        try:
            channel = self._open(pool)
        except TransferError as error:
            log.error("a decode node's pool cannot be reached: %s", error)
            while job := jobs.get():
                job.done(Shipped(job.shipment.number, error=str(error)))
            return
        while job := jobs.get():
            job.done(self._send(channel, job))
        channel.close()

    def _open(self, pool: PoolHandle) -> Channel:
        if pool.transport != self._transport.name:
            raise TransferError(f"it offers {pool.transport}; this node has {self._transport.name}")
        return self._transport.open(pool.address, pool.num_blocks)

    def _send(self, channel: Channel, job: _Job) -> Shipped:
        send = channel.plan(job.shipment.sources, job.shipment.targets)
        start = job.marks.get()
        marks = []
        for layer in range(len(self._transport.pool)):
            computed = job.marks.get()
            computed.wait()
            send(layer)
            marks.append((computed, self._mark()))
        layers = (LayerTiming(done.ms_since(start), sent.ms_since(start)) for done, sent in marks)
        return Shipped(job.shipment.number, tuple(layers))
