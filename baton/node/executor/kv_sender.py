"""Makes one cache messager of those of all ranks.

Each writes its heads straight to the ranks that need them. It has no lock: one thread calls it,
and brings it the messagers' news.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from baton.core.kv_transfer import (
    ChannelOpened,
    KVTransfer,
    LayerTiming,
    PoolHandles,
    TransferDone,
    TransferEvent,
    TransferTimedOut,
)
from baton.core.pool_spec import PoolSpec
from baton.core.settings import TransferProtocol
from baton.engine.step import LayerHook
from baton.node.executor.protocols import Messager, Tell

_BEST_FIRST: list[str] = list(TransferProtocol)


def routes(sources: Sequence[PoolSpec], targets: Sequence[PoolSpec]) -> list[tuple[int, int]]:
    """Which rank writes to which. Ranks that hold copies of the same heads take turns."""
    holders: defaultdict[range, list[int]] = defaultdict(list)
    for rank, source in enumerate(sources):
        holders[source.heads].append(rank)
    return [
        (ranks[place % len(ranks)], place)
        for place, target in enumerate(targets)
        for heads, ranks in holders.items()
        if heads.start < target.heads.stop and target.heads.start < heads.stop
    ]


@dataclass
class _Channel:
    name: str
    peer: str
    rank: int  # that writes
    transport: str = ""  # until it has opened


@dataclass
class _Tally:
    expected: int
    parts: list[TransferDone] = field(default_factory=list)


class ShardedKVSender:
    def __init__(
        self,
        messagers: Callable[[], Sequence[Messager]],
        specs: Sequence[PoolSpec],
        tell: Tell,
    ) -> None:
        self._messagers = messagers
        self._specs = specs
        self._tell = tell
        self._numbers = count()
        self._by_peer: dict[str, list[_Channel]] = {}
        self._by_name: dict[str, _Channel] = {}
        self._tallies: dict[int, _Tally] = {}

    def allow(self, grant: int, blocks: Sequence[int]) -> None:
        for messager in self._messagers():
            messager.allow(grant, blocks)

    def forbid(self, grant: int) -> None:
        for messager in self._messagers():
            messager.forbid(grant)

    def open(self, peer: str, pool: PoolHandles) -> None:
        channels = self._by_peer[peer] = []
        for rank, target in routes(self._specs, [share.spec for share in pool]):
            name = f"{peer}-{next(self._numbers)}"
            self._by_name[name] = channel = _Channel(name, peer, rank)
            channels.append(channel)
            self._messagers()[rank].open(name, pool[target], self._tell)

    def close(self, peer: str) -> None:
        for channel in self._by_peer.pop(peer):
            del self._by_name[channel.name]
            self._messagers()[channel.rank].close(channel.name)

    def send_blocks(self, transfers: Sequence[KVTransfer]) -> LayerHook | None:
        """Returns rank 0's hook."""
        by_rank: list[list[KVTransfer]] = [[] for _ in self._specs]
        for transfer in transfers:
            channels = self._by_peer[transfer.peer]
            self._tallies[transfer.number] = _Tally(len(channels))
            for channel in channels:
                by_rank[channel.rank].append(replace(transfer, peer=channel.name))
        hooks = [
            each.send_blocks(own) for each, own in zip(self._messagers(), by_rank, strict=True)
        ]
        return hooks[0]

    def merge_event(self, news: TransferEvent) -> Iterator[TransferEvent]:
        """Yields what can now be said of the whole node."""
        match news:
            case ChannelOpened(name, transport) if channel := self._by_name.get(name):
                channel.transport = transport
                in_use = [each.transport for each in self._by_peer[channel.peer]]
                if all(in_use):  # the peer counts on no rank using a better one than it is told of
                    yield ChannelOpened(channel.peer, min(in_use, key=_BEST_FIRST.index))
            case TransferTimedOut():
                yield news
            case TransferDone(number):
                tally = self._tallies[number]
                tally.parts.append(news)
                if len(tally.parts) == tally.expected:
                    yield self._sum_up(self._tallies.pop(number).parts)

    def _sum_up(self, parts: list[TransferDone]) -> TransferDone:
        """The first error, or else the worst transport and each layer's latest times."""
        if failed := next((part for part in parts if part.error), None):
            return failed
        if len(parts) == 1:
            return parts[0]
        layers = (
            LayerTiming(max(t.computed_ms for t in times), max(t.sent_ms for t in times))
            for times in zip(*(part.layers for part in parts), strict=True)
        )
        worst = max((part.transport for part in parts), key=_BEST_FIRST.index)
        return TransferDone(parts[0].number, worst, tuple(layers))
