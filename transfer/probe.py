"""Sends blocks with no model behind them, for whoever wants to try or to time a route."""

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
    """One transport's way into one pool."""

    def __init__(self, messager: CacheMessager, target: PoolHandle, transport: str) -> None:
        self._messager = messager
        self._peer = transport
        self._layers = target.spec.layers
        self._news: SimpleQueue[TransferEvent] = SimpleQueue()
        only = tuple(address for address in target.addresses if address.transport == transport)
        messager.open(self._peer, replace(target, addresses=only), self._news.put)

    def send(self, sources: list[int], targets: list[int], grant: int) -> TransferDone:
        """Every layer is ready from the start."""
        transfer = KVTransfer(
            0, self._peer, tuple(sources), tuple(targets), (grant,) * len(targets)
        )
        self._messager.send_blocks([transfer]).all_written(self._layers)
        while isinstance(news := self._news.get(), ChannelOpened):
            pass
        if isinstance(news, TransferDone) and not news.error:
            return news
        raise TransferError(news.error)

    def close(self) -> None:
        self._messager.close(self._peer)
