"""Sends shipments to one peer, over the best transport that works."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Thread

from baton.core.pool import Overlap
from baton.core.shipping import (
    TRIAL_GRANT,
    ChannelOpened,
    LayerTiming,
    MessagerNews,
    PoolHandle,
    Shipment,
    Shipped,
    Stuck,
)
from baton.kernels.marks import Mark, mark, use_side_stream
from transfer.errors import StuckError, TransferError
from transfer.pool import Pool
from transfer.transport import Channel, Transport

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    shipment: Shipment
    # The step's start, then each layer's KV being written, as the runner gets there.
    coming: SimpleQueue[Mark] = field(default_factory=SimpleQueue)
    _marks: list[Mark] = field(default_factory=list)

    def written(self, layer: int) -> Mark:
        """Waits until the runner has come that far. Layer -1 is the step's start."""
        while len(self._marks) <= layer + 1:
            self._marks.append(self.coming.get())
        return self._marks[layer + 1]

    def last_written(self, layer: int) -> int:
        """The latest layer that is already in the pool, if that is a later one than this."""
        self._marks.extend(self.coming.get() for _ in range(self.coming.qsize()))
        later = self._marks[layer + 2 :]
        if not later or later[-1].is_reached():
            return layer + len(later)
        return layer + bisect_left(later, True, key=lambda mark: not mark.is_reached())


class Sender:
    """It has a thread of its own, so a slow peer holds up no other."""

    def __init__(
        self,
        pool: Pool,
        transports: Mapping[str, Transport],
        peer: str,
        target: PoolHandle,
        tell: Callable[[MessagerNews], None],
    ) -> None:
        self._pool = pool
        self._transports = transports
        self._peer = peer
        self._target = target
        self._tell = tell
        self._routes = [address for address in target.addresses if address.transport in transports]
        self._channel: Channel | None = None
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._is_closed = False
        self.thread = Thread(target=self._serve, name=f"to-{peer}", daemon=True)
        self.thread.start()

    def add(self, job: Job) -> None:
        self._jobs.put(job)

    def close(self) -> None:
        """The shipment under way goes on, and those behind it fail."""
        self._is_closed = True
        self._jobs.put(None)

    def _serve(self) -> None:
        use_side_stream(self._pool.data.device)
        with suppress(TransferError):  # the first shipment tries again, and reports it
            self._connect()
        doomed, failure = 0, "the channel was closed"
        while job := self._jobs.get():
            number = job.shipment.number
            if doomed or self._is_closed:
                doomed = max(doomed - 1, 0)
                self._tell(Shipped(number, error=failure))
                continue
            try:
                self._tell(self._ship(job))
            except StuckError as error:
                self._tell(Stuck(number, str(error)))
                self._give_up(error, Shipped(number, error=str(error)))
            except TransferError as error:
                # Those that queued up meanwhile must not each wait for the same time-out.
                doomed, failure = self._jobs.qsize(), str(error)
                self._tell(Shipped(number, error=failure))
        _close(self._channel)

    def _ship(self, job: Job) -> Shipped:
        while True:
            channel = self._channel or self._connect()
            try:
                layers = self._send(channel, job)
                return Shipped(job.shipment.number, self._routes[0].transport, layers)
            except StuckError:
                raise  # sent again and committed, it could be written over while in use
            except TransferError as error:
                if not self._give_up(error):
                    raise

    def _connect(self) -> Channel:
        """Opens a channel and proves it with a write to the spare block."""
        try:
            self._overlap = Overlap(self._pool.spec, self._target.spec)
        except ValueError as error:
            raise TransferError(str(error)) from error
        if not self._routes:
            offered = ", ".join(address.transport for address in self._target.addresses)
            raise TransferError(f"it offers {offered}; this node has {', '.join(self._transports)}")
        spares = (self._pool.spec.spare_block,), (self._target.spec.spare_block,)
        trial = Shipment(-1, self._peer, *spares, (TRIAL_GRANT,))
        while True:
            name, device = self._routes[0].transport, self._pool.data.device
            try:
                self._channel = self._transports[name].open(self._routes[0].data, self._target.spec)
                self._channel.plan(trial)(self._overlap.strips(range(1)), mark(device))
                mark(device).wait()
            except TransferError as error:
                if self._give_up(error):
                    continue
                raise TransferError(str(error)) from error  # a stuck trial endangers no KV
            log.info("sending KV to a decode node over %s", name)
            self._tell(ChannelOpened(self._peer, name))
            return self._channel

    def _give_up(self, error: TransferError, then: Shipped | None = None) -> bool:
        """Drops the channel. True if there is another transport; the last one is never dropped."""
        channel, self._channel = self._channel, None

        def close() -> None:
            if isinstance(error, StuckError):
                error.wait()
            _close(channel)
            if then:
                self._tell(then)

        Thread(target=close, daemon=True).start()
        if len(self._routes) == 1:
            log.warning("%s to a decode node failed: %s", self._routes[0].transport, error)
            return False
        failed = self._routes.pop(0).transport
        log.warning("moving from %s to %s: %s", failed, self._routes[0].transport, error)
        return True

    def _send(self, channel: Channel, job: Job) -> tuple[LayerTiming, ...]:
        job.written(0)  # until the step is under way, planning would only take the GIL from it
        send, layers = channel.plan(job.shipment), self._pool.spec.layers
        sent: list[Mark] = []
        while (first := len(sent)) < layers:
            ready = job.written(first)
            end = job.last_written(first) + 1  # if we are behind, several go together
            send(self._overlap.strips(range(first, end)), ready)
            sent += [mark(self._pool.data.device)] * (end - first)
        start = job.written(-1)
        return tuple(  # reading a mark's time waits for it, so after this all have landed
            LayerTiming(job.written(layer).ms_since(start), landed.ms_since(start))
            for layer, landed in enumerate(sent)
        )


def _close(channel: Channel | None) -> None:
    try:
        if channel:
            channel.close()
    except TransferError as error:
        log.warning("could not let go of a decode node's pool: %s", error)
