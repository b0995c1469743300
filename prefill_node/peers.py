"""Tracks the pools that decode nodes have registered, and checks grants against them."""

from collections import defaultdict

from baton.core.kv_transfer import ChannelOpened, PoolHandles
from baton.core.messages import Grant, GrantId, RegisterPool, TransportSelected
from baton.core.node import NodeInfo
from baton.core.pool_spec import MAX_BLOCKS
from baton.core.shard import Shard
from baton.kv_cache.manager import KVCacheManager
from baton.node.event_bus import Effects, EventBus
from baton.node.events import CloseChannel, OpenChannel, PeerLost, Send
from baton.node.internal_events import PoolChanged, WeightsChanged


class DecodePeers:
    """Keeps a channel open to each decode node's pool, and validates the grants that it sends."""

    def __init__(self, info: NodeInfo, kv_cache: KVCacheManager) -> None:
        self._info = info
        self._fingerprint = info.fingerprint
        self._kv_cache = kv_cache
        self._has_own_pool = True  # a node that sleeps has no pool, and so no channels
        self._pools: dict[str, PoolHandles] = {}  # by peer
        self._usable: set[str] = set()  # the peers whose pools have this node's layout
        self._highest_grant: defaultdict[str, int] = defaultdict(int)  # by decode incarnation

    def register(self, bus: EventBus) -> None:
        bus.on_message(RegisterPool, self._on_register_pool)
        bus.on_event(ChannelOpened, self._on_channel_opened)
        bus.on_event(PeerLost, self._on_peer_lost)
        bus.on_event(PoolChanged, self._on_pool_changed)
        bus.on_event(WeightsChanged, self._on_weights_changed)

    def block_bytes(self, peer: str) -> list[int]:
        """Returns the bytes that each group uses of a block in the peer's pool, over all ranks."""
        by_rank = [handle.spec.group_bytes for handle in self._pools[peer]]
        return [sum(sizes) for sizes in zip(*by_rank, strict=True)]

    def record_grant_id(self, grant_id: GrantId) -> bool:
        """Records a grant's number. Returns True if it is above all from that node so far."""
        highest = self._highest_grant[grant_id.decode_incarnation]
        self._highest_grant[grant_id.decode_incarnation] = max(highest, grant_id.number)
        return grant_id.number > highest

    def validate(self, peer: str, grant: Grant) -> str | None:
        """Returns why this node must not write under the grant, or None if it may."""
        pool = self._pools.get(peer)
        if grant.prefill_incarnation != self._info.incarnation:
            return "the grant is for another incarnation"
        if not pool or pool[0].epoch != grant.pool_epoch:
            return f"no pool of epoch {grant.pool_epoch} was offered"
        if difference := self._fingerprint.difference(grant.fingerprint):
            return difference
        if peer not in self._usable:
            return "the offered pool does not have the fingerprint's layout"
        if error := self._info.limits.validate(grant.request):
            return error
        first_blocks, num_tokens = grant.first_blocks, len(grant.request.token_ids)
        if not self._kv_cache.can_send_from(first_blocks, grant.request):
            return f"blocks from {list(first_blocks)} on were granted for {num_tokens:,} tokens"
        if len(grant.blocks) != sum(self._kv_cache.size_from(first_blocks, grant.request).blocks):
            return f"{len(grant.blocks):,} blocks were granted for {num_tokens:,} tokens"
        if max(grant.blocks) >= (num_blocks := pool[0].spec.probe_block):
            return f"block {max(grant.blocks):,} is outside a pool of {num_blocks:,}"
        return None

    def _on_register_pool(self, peer: str, message: RegisterPool) -> Effects:
        if peer in self._pools:
            return
        self._pools[peer] = message.pool
        if self._has_same_layout(message.pool):
            self._usable.add(peer)
            if self._has_own_pool:
                yield OpenChannel(peer, message.pool)

    def _has_same_layout(self, pool: PoolHandles) -> bool:
        num_blocks = pool[0].spec.probe_block if pool else 0
        layout, shards = self._fingerprint.layout, Shard(size=len(pool)).all_shards
        expected = [layout.pool_spec(num_blocks, shard) for shard in shards]
        return 0 < num_blocks < MAX_BLOCKS and [handle.spec for handle in pool] == expected

    def _on_channel_opened(self, event: ChannelOpened) -> Effects:
        yield Send(event.peer, TransportSelected(event.transport))

    def _on_peer_lost(self, event: PeerLost) -> Effects:
        if event.peer in self._usable and self._has_own_pool:
            yield CloseChannel(event.peer)
        self._pools.pop(event.peer, None)
        self._usable.discard(event.peer)

    def _on_pool_changed(self, event: PoolChanged) -> Effects:
        self._has_own_pool = event.pool is not None
        for peer, pool in self._pools.items():
            if peer in self._usable:
                yield OpenChannel(peer, pool) if self._has_own_pool else CloseChannel(peer)

    def _on_weights_changed(self, event: WeightsChanged) -> None:
        self._fingerprint = event.fingerprint
