"""Sends blocks without a model, to test or to time a transport."""

from dataclasses import replace
from queue import SimpleQueue

from baton.core.kv_transfer import (
    ChannelOpened,
    KVTransfer,
    PoolHandle,
    TransferDone,
    TransferEvent,
)
from transfer.errors import TransferError
from transfer.messager import CacheMessager


class TransportProbe:
    """Writes blocks synchronously into one peer's pool, over one named transport."""

    def __init__(self, messager: CacheMessager, target: PoolHandle, transport: str) -> None:
        self._messager = messager
        self._peer = transport
        self._events: SimpleQueue[TransferEvent] = SimpleQueue()
        addresses = tuple(address for address in target.addresses if address.transport == transport)
        messager.open(self._peer, replace(target, addresses=addresses), self._events.put)

    def send(self, sources: list[int], targets: list[int], grant: int) -> TransferDone:
        """Sends every layer of the blocks, and waits. Raises `TransferError` on failure."""
        transfer = KVTransfer(
            0, self._peer, tuple(sources), tuple(targets), (grant,) * len(targets)
        )
        self._messager.send_filled(transfer)
        while isinstance(event := self._events.get(), ChannelOpened):
            pass
        if isinstance(event, TransferDone) and not event.error:
            return event
        raise TransferError(event.error)

    def close(self) -> None:
        self._messager.close(self._peer)
