"""Loads KV from the cache of another node, by granting that node the blocks to fill."""

from itertools import chain

from baton.core.kv import KVLayout
from baton.core.kv_sources import WantedPrefix
from baton.core.messages import GrantAbandoned, GrantDrained, GrantId, ReadCommit
from baton.kv_cache.prefix_keys import PrefixKeys
from baton.node.event_bus import Effects, EventBus
from baton.node.events import ForbidWrites, PeerExited, PeerLost
from baton.node.internal_events import GrantAnswered, LoadDone, LoadTimed
from baton.node.kv_source import KVLoad, KVSource
from baton.node.peers.grants import GrantManager


class PeerReader(KVSource):
    """Turns each load into a `ReadGrant`, which is revoked and quarantined as any grant is."""

    def __init__(self, layout: KVLayout, grants: GrantManager) -> None:
        self._prefix_keys = PrefixKeys(layout)
        self._block_bytes = layout.block_bytes()
        self._grants = grants
        self._loads: dict[GrantId, KVLoad] = {}

    def register(self, bus: EventBus) -> None:
        bus.on_event(GrantAnswered, self._on_answer)
        bus.on_message(GrantAbandoned, self._on_abandoned)
        bus.on_event(PeerLost, lambda event: self._fail_all(event.peer, "its stream closed"))
        bus.on_event(PeerExited, lambda event: self._fail_all(event.incarnation, "it exited"))

    def can_load(self, name: str, wanted: WantedPrefix) -> bool:
        """A peer that owes the answer to a revoke may be frozen, and gets no more blocks."""
        return not (self._grants.validate_writer(name) or self._grants.has_quarantine(name))

    def start(self, load: KVLoad) -> Effects:
        if self._grants.validate_writer(load.source):
            yield LoadDone(load.number, error="it has exited, or has other weights by now")
            return
        self._loads[grant_id := self._grants.new_id()] = load
        yield from self._grants.issue_read(grant_id, load.source, load.wanted, load.blocks)

    def cancel(self, load: KVLoad) -> Effects:
        [grant_id] = (grant_id for grant_id, each in self._loads.items() if each is load)
        del self._loads[grant_id]
        yield from self._grants.revoke(grant_id, load.source)

    def _on_answer(self, event: GrantAnswered) -> Effects:
        if not (load := self._loads.pop(event.answer.id, None)):
            return
        yield ForbidWrites(event.answer.id.number)
        match event.answer:
            case ReadCommit(_, end, time_s) if end <= len(load.wanted.hashes):
                keys = list(chain.from_iterable(self._prefix_keys.keys(load.wanted, end)))
                yield LoadTimed(load.source, len(keys) * self._block_bytes, time_s)
                yield LoadDone(load.number, keys)
            case GrantDrained(_, reason):
                yield LoadDone(load.number, error=reason)
            case _:
                yield LoadDone(load.number, error="its commit does not fit the read")

    def _on_abandoned(self, _: str, abandoned: GrantAbandoned) -> Effects:
        if abandoned.id in self._loads:
            yield from self._fail(abandoned.id, abandoned.reason)

    def _fail_all(self, peer: str, error: str) -> Effects:
        for grant_id in [each for each, load in self._loads.items() if load.source == peer]:
            yield from self._fail(grant_id, error)

    def _fail(self, grant_id: GrantId, error: str) -> Effects:
        load = self._loads.pop(grant_id)
        yield from self._grants.revoke(grant_id, load.source)
        yield LoadDone(load.number, error=error)
