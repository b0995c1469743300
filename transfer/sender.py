"""Sends transfers to one peer, over the best transport that works."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Thread

from baton.core.kv_transfer import (
    PROBE_GRANT,
    ChannelOpened,
    KVTransfer,
    LayerTiming,
    PoolHandle,
    TransferDone,
    TransferEvent,
    TransferTimedOut,
)
from baton.core.pool_spec import PoolOverlap
from baton.kernels.events import DeviceEvent, record_event, use_side_stream
from transfer.errors import TransferError, TransferTimeoutError
from transfer.pool import Pool
from transfer.transport import Channel, Transport

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SendJob:
    transfer: KVTransfer
    # The step's start, then each layer's KV being written, as the runner gets there.
    coming: SimpleQueue[DeviceEvent] = field(default_factory=SimpleQueue)
    _marks: list[DeviceEvent] = field(default_factory=list)

    def written(self, layer: int) -> DeviceEvent:
        """Waits until the runner has come that far. Layer -1 is the step's start."""
        while len(self._marks) <= layer + 1:
            self._marks.append(self.coming.get())
        return self._marks[layer + 1]

    def latest_ready_layer(self, layer: int) -> int:
        """The latest layer that is already in the pool, if that is a later one than this."""
        self._marks.extend(self.coming.get() for _ in range(self.coming.qsize()))
        later = self._marks[layer + 2 :]
        if not later or later[-1].is_reached():
            return layer + len(later)
        return layer + bisect_left(later, True, key=lambda event: not event.is_reached())


class Sender:
    """It has a thread of its own, so a slow peer holds up no other."""

    def __init__(
        self,
        pool: Pool,
        transports: Mapping[str, Transport],
        peer: str,
        target: PoolHandle,
        tell: Callable[[TransferEvent], None],
    ) -> None:
        self._pool = pool
        self._transports = transports
        self._peer = peer
        self._target = target
        self._tell = tell
        self._routes = [address for address in target.addresses if address.transport in transports]
        self._channel: Channel | None = None
        self._jobs: SimpleQueue[SendJob | None] = SimpleQueue()
        self._is_closed = False
        self.thread = Thread(target=self._serve, name=f"to-{peer}", daemon=True)
        self.thread.start()

    def add(self, job: SendJob) -> None:
        self._jobs.put(job)

    def close(self) -> None:
        """The transfer under way goes on, and those behind it fail."""
        self._is_closed = True
        self._jobs.put(None)

    def _serve(self) -> None:
        use_side_stream(self._pool.data.device)
        with suppress(TransferError):  # the first transfer tries again, and reports it
            self._connect()
        doomed, failure = 0, "the channel was closed"
        while job := self._jobs.get():
            number = job.transfer.number
            if doomed or self._is_closed:
                doomed = max(doomed - 1, 0)
                self._tell(TransferDone(number, error=failure))
                continue
            try:
                self._tell(self._ship(job))
            except TransferTimeoutError as error:
                self._tell(TransferTimedOut(number, str(error)))
                self._give_up(error, TransferDone(number, error=str(error)))
            except TransferError as error:
                # Those that queued up meanwhile must not each wait for the same time-out.
                doomed, failure = self._jobs.qsize(), str(error)
                self._tell(TransferDone(number, error=failure))
        _close(self._channel)

    def _ship(self, job: SendJob) -> TransferDone:
        while True:
            channel = self._channel or self._connect()
            try:
                layers = self._send(channel, job)
                return TransferDone(job.transfer.number, self._routes[0].transport, layers)
            except TransferTimeoutError:
                raise  # sent again and committed, it could be written over while in use
            except TransferError as error:
                if not self._give_up(error):
                    raise

    def _connect(self) -> Channel:
        """Opens a channel and proves it with a write to the spare block."""
        try:
            self._overlap = PoolOverlap(self._pool.spec, self._target.spec)
        except ValueError as error:
            raise TransferError(str(error)) from error
        if not self._routes:
            offered = ", ".join(address.transport for address in self._target.addresses)
            raise TransferError(f"it offers {offered}; this node has {', '.join(self._transports)}")
        spares = (self._pool.spec.probe_block,), (self._target.spec.probe_block,)
        trial = KVTransfer(-1, self._peer, *spares, (PROBE_GRANT,))
        while True:
            name, device = self._routes[0].transport, self._pool.data.device
            try:
                self._channel = self._transports[name].open(self._routes[0].data, self._target.spec)
                self._channel.plan(trial)(self._overlap.segments(range(1)), record_event(device))
                record_event(device).wait()
            except TransferError as error:
                if self._give_up(error):
                    continue
                raise TransferError(str(error)) from error  # a stuck trial endangers no KV
            log.info("sending KV to a decode node over %s", name)
            self._tell(ChannelOpened(self._peer, name))
            return self._channel

    def _give_up(self, error: TransferError, then: TransferDone | None = None) -> bool:
        """Drops the channel. True if there is another transport; the last one is never dropped."""
        channel, self._channel = self._channel, None

        def close() -> None:
            if isinstance(error, TransferTimeoutError):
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

    def _send(self, channel: Channel, job: SendJob) -> tuple[LayerTiming, ...]:
        job.written(0)  # until the step is under way, planning would only take the GIL from it
        send, layers = channel.plan(job.transfer), self._pool.spec.layers
        sent: list[DeviceEvent] = []
        while (first := len(sent)) < layers:
            ready = job.written(first)
            end = job.latest_ready_layer(first) + 1  # if we are behind, several go together
            send(self._overlap.segments(range(first, end)), ready)
            sent += [record_event(self._pool.data.device)] * (end - first)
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
