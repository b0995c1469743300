"""Answers the reads of other nodes: sends the cached blocks that they lack, beside the steps."""

from dataclasses import dataclass

from baton.core.kv_transfer import KVTransfer, TransferDone, TransferTimedOut
from baton.core.messages import GrantAbandoned, GrantDrained, GrantId, ReadCommit, ReadGrant, Revoke
from baton.engine.scheduler import Scheduler
from baton.kv_cache.reads import BlockBatch, HeldPrefix
from baton.node.event_bus import Effects, EventBus
from baton.node.events import PeerLost, Send, SendBlocks, StepDone, SwapDone
from baton.node.lifecycle import Lifecycle
from baton.node.peers.pools import REVOKED_REASON, PeerPools

_NON_FINITE = "its blocks may hold NaN"


@dataclass(eq=False)
class _Read:
    """A read that has its blocks and no answer yet. It sends one batch of blocks at a time."""

    grant: ReadGrant
    peer: str
    prefix: HeldPrefix
    awaited_steps: int = 0  # which may still be writing the batch
    awaited_swaps: int = 0
    batch: BlockBatch | None = None  # that waits for those
    transfer: int | None = None  # the number of the one in flight
    time_s: float = 0.0  # of its transfers
    stop_reason: str | None = None


class ReadServer:
    """Serves each read with what the node has cached when it arrives, and answers it exactly once.

    A read waits only for the steps and swaps that are in flight, and never for blocks. A node that
    drains goes on serving, since its sequences move by reads.
    """

    def __init__(self, scheduler: Scheduler, pools: PeerPools, lifecycle: Lifecycle) -> None:
        self._scheduler = scheduler
        self._kv_cache = scheduler.kv_cache
        self._pools = pools
        self._lifecycle = lifecycle
        self._reads: dict[GrantId, _Read] = {}
        self._by_transfer: dict[int, _Read] = {}

    def register(self, bus: EventBus) -> None:
        bus.on_message(ReadGrant, self._on_grant)
        bus.on_message(Revoke, self._on_revoke)
        bus.on_event(StepDone, self._on_step_done)
        bus.on_event(SwapDone, self._on_swap_done)
        bus.on_event(TransferDone, self._on_transfer_done)
        bus.on_event(TransferTimedOut, self._on_transfer_timed_out)
        bus.on_event(PeerLost, self._on_peer_lost)

    def _on_grant(self, peer: str, grant: ReadGrant) -> Effects:
        if grant.id in self._reads:
            return
        if error := self._pools.admit(peer, grant, self._lifecycle.read_refusal):
            yield Send(peer, GrantDrained(grant.id, error))
            return
        scheduler, wanted = self._scheduler, grant.wanted
        # Each running sequence can still grow, so none is preempted for a read.
        spare_blocks = len(scheduler.running) * len(wanted.first_blocks)
        read = _Read(grant, peer, self._kv_cache.reads.hold(wanted, spare_blocks))
        self._reads[grant.id] = read
        if not scheduler.unsettled_hashes().isdisjoint(wanted.hashes[: read.prefix.end]):
            read.awaited_steps = scheduler.steps_in_flight
        yield from self._take_next_batch(read)

    def _take_next_batch(self, read: _Read) -> Effects:
        read.batch = self._kv_cache.reads.take_batch(read.prefix)
        if not read.batch:
            yield from self._answer(read)
            return
        yield from self._kv_cache.take_swaps()
        read.awaited_swaps = self._kv_cache.swaps_in_flight
        yield from self._send_if_ready(read)

    def _send_if_ready(self, read: _Read) -> Effects:
        if not read.batch or read.awaited_steps > 0 or read.awaited_swaps > 0:
            return
        (blocks, places, group_sizes), read.batch = read.batch, None
        targets = tuple(map(read.grant.blocks.__getitem__, places))
        grants = (read.grant.id.number,) * len(blocks)
        read.transfer = number = self._pools.new_transfer_number()
        self._by_transfer[number] = read
        transfer = KVTransfer(number, read.peer, tuple(blocks), targets, grants, group_sizes)
        yield SendBlocks(transfer)

    def _on_step_done(self, _: StepDone) -> Effects:
        for read in self._reads.values():
            read.awaited_steps -= 1
            yield from self._send_if_ready(read)

    def _on_swap_done(self, _: SwapDone) -> Effects:
        for read in self._reads.values():
            read.awaited_swaps -= 1
            yield from self._send_if_ready(read)

    def _on_transfer_done(self, done: TransferDone) -> Effects:
        if not (read := self._by_transfer.pop(done.number, None)):
            return
        read.transfer = None
        read.time_s += done.layers[-1].sent_ms / 1e3 if done.layers else 0.0
        if reason := read.stop_reason or done.error:
            yield from self._stop(read, reason)
        else:
            yield from self._take_next_batch(read)

    def _on_transfer_timed_out(self, event: TransferTimedOut) -> Effects:
        if read := self._by_transfer.get(event.number):
            yield from self._stop(read, event.error)
            yield Send(read.peer, GrantAbandoned(read.grant.id, event.error))

    def _on_revoke(self, peer: str, revoke: Revoke) -> Effects:
        if read := self._reads.get(revoke.id):
            read.peer = peer  # the stream that brought the grant may have closed
            yield from self._stop(read, REVOKED_REASON)

    def _on_peer_lost(self, event: PeerLost) -> Effects:
        for read in [read for read in self._reads.values() if read.peer == event.peer]:
            yield from self._stop(read, "the stream to the reader closed")

    def _stop(self, read: _Read, reason: str) -> Effects:
        """Ends a read without a commit, as soon as no write is in flight."""
        read.stop_reason = read.stop_reason or reason
        if read.transfer is None:
            yield from self._answer(read)

    def _answer(self, read: _Read) -> Effects:
        """Every read that has blocks ends here."""
        grant_id, reason = read.grant.id, read.stop_reason
        if not reason and self._kv_cache.reads.is_discarded(read.prefix):
            reason = _NON_FINITE
        del self._reads[grant_id]
        self._pools.close(grant_id)
        self._kv_cache.reads.release(read.prefix)
        if reason:
            yield Send(read.peer, GrantDrained(grant_id, reason))
        else:
            yield Send(read.peer, ReadCommit(grant_id, read.prefix.end, read.time_s))
