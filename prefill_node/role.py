"""Computes a granted prompt, ships its blocks as they fill, and commits."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from baton.core.kv_transfer import (
    ChannelOpened,
    KVTransfer,
    PoolHandles,
    TransferDone,
    TransferReport,
    TransferTimedOut,
)
from baton.core.messages import (
    Commit,
    FailureCause,
    Grant,
    GrantAbandoned,
    GrantDrained,
    GrantId,
    GrantPromptOutput,
    RegisterPool,
    Revoke,
    TransportSelected,
)
from baton.core.node import NodeInfo
from baton.core.pool_spec import MAX_BLOCKS
from baton.core.request import Token
from baton.core.shard import Shard
from baton.engine.outcomes import FirstTokens, PromptOutputReady, SequenceFailed, SequenceOutcome
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Sequence
from baton.node.events import (
    Action,
    CloseChannel,
    DoorMoved,
    Event,
    EvictRequests,
    Halted,
    OpenChannel,
    PeerLost,
    PoolMoved,
    Received,
    Sampled,
    Send,
    WeightsChanged,
)
from baton.node.role import Role


@dataclass(eq=False)
class _Job:
    """A grant that this node has yet to answer."""

    grant: Grant
    peer: str
    sequence: Sequence
    shipped_blocks: int  # or that the decode node has
    block_bytes: int  # over all its ranks, which may hold copies
    transfers_under_way: int = 0
    last_shipped: TransferDone | None = None
    first_tokens: tuple[Token, ...] = ()
    stopped: str | None = None  # why it will end without a commit
    cause: FailureCause | None = None


class PrefillRole(Role):
    def __init__(self, info: NodeInfo, scheduler: Scheduler) -> None:
        self._info = info
        self._layout = info.fingerprint.layout
        self._scheduler = scheduler
        self._offers: dict[str, PoolHandles] = {}
        self._usable: set[str] = set()  # the peers whose offers fit the layout
        self._highest_seen: defaultdict[str, int] = defaultdict(int)  # by decode incarnation
        self._jobs: dict[GrantId, _Job] = {}
        # A plain dict finds its first entry by walking over all that were taken before it.
        self._queued: OrderedDict[GrantId, _Job] = OrderedDict()
        self._queued_tokens = 0
        self._refusal: str | None = None
        self._halt: str | None = None
        self._has_pool = True
        self._computing: dict[Sequence, _Job] = {}
        self._transfer_numbers = count()
        self._under_way: dict[int, tuple[KVTransfer, list[_Job]]] = {}

    @property
    def waiting(self) -> int:
        return len(self._queued)

    @property
    def waiting_tokens(self) -> int:
        return self._queued_tokens

    def handle(self, event: Event) -> Iterator[Action]:
        match event:
            case Sampled(outcomes) if self._computing:
                for outcome in outcomes:
                    if job := self._computing.get(outcome.sequence):
                        yield from self._advance(job, outcome)
            case DoorMoved(refusal):
                self._refusal = refusal
            case Halted(refusal):
                self._halt = refusal
            case WeightsChanged(info):
                self._info = info
            case PoolMoved(own):
                self._has_pool = own is not None
                for peer, pool in self._offers.items():
                    if peer in self._usable:
                        yield OpenChannel(peer, pool) if own else CloseChannel(peer)
            case EvictRequests(reason):
                for job in list(self._jobs.values()):
                    yield from self._stop(job, reason)
            case TransferDone():
                yield from self._shipped(event)
            case TransferTimedOut(number, error):
                for job in self._under_way[number][1]:
                    yield from self._stop(job, error)
                    yield Send(job.peer, GrantAbandoned(job.grant.id, error))
            case ChannelOpened(peer, transport):
                yield Send(peer, TransportSelected(transport))
            case Received(peer, RegisterPool(pool)) if peer not in self._offers:
                self._offers[peer] = pool
                if self._fits(pool):
                    self._usable.add(peer)
                    if self._has_pool:
                        yield OpenChannel(peer, pool)
            case Received(peer, Grant() as grant) if grant.id not in self._jobs:
                yield from self._take(peer, grant)
            case Received(peer, Revoke(grant_id)):
                self._see(grant_id)
                if job := self._jobs.get(grant_id):
                    job.peer = peer  # the stream that brought the grant may have closed
                    yield from self._stop(job, "the grant was revoked")
                else:
                    yield Send(peer, GrantDrained(grant_id, "the grant was revoked"))
            case PeerLost(peer) if peer in self._offers:
                for job in [job for job in self._jobs.values() if job.peer == peer]:
                    yield from self._stop(job, "the stream to the decode node closed")
                if peer in self._usable and self._has_pool:
                    yield CloseChannel(peer)
                del self._offers[peer]
                self._usable.discard(peer)

    def admit(self) -> None:
        while self._queued:
            job = next(iter(self._queued.values()))
            reservation = self._scheduler.reserve(job.sequence)
            if reservation is None:
                return
            self._scheduler.add(job.sequence, reservation)
            self._computing[job.sequence] = job
            self._dequeue(job)

    def transfers(self) -> list[KVTransfer]:
        by_peer: defaultdict[str, dict[_Job, list[int]]] = defaultdict(dict)
        kv_cache = self._scheduler.kv_cache
        for job in self._computing.values():
            if blocks := kv_cache.hold_filled_blocks(job.sequence, job.shipped_blocks):
                by_peer[job.peer][job] = blocks
        return [self._ship(peer, jobs) for peer, jobs in by_peer.items()]

    def _advance(self, job: _Job, outcome: SequenceOutcome) -> Iterator[Action]:
        match outcome:
            case PromptOutputReady(_, output):
                yield Send(job.peer, GrantPromptOutput(job.grant.id, output))
            case SequenceFailed(_, reason):
                job.cause = outcome.cause
                yield from self._stop(job, reason)
            case FirstTokens(sequence, tokens):
                job.first_tokens = tokens
                del self._computing[sequence]
                self._scheduler.release(sequence)
                yield from self._answer_if_done(job)

    def _see(self, grant: GrantId) -> bool:
        """Notes a grant's number. True if it is higher than any before it."""
        highest = self._highest_seen[grant.decode_incarnation]
        self._highest_seen[grant.decode_incarnation] = max(highest, grant.number)
        return grant.number > highest

    def _take(self, peer: str, grant: Grant) -> Iterator[Action]:
        is_new = self._see(grant.id)
        if objection := self._objection(peer, grant) if is_new else "the grant came too late":
            yield Send(peer, GrantDrained(grant.id, objection))
            return
        sequence = Sequence(grant.request, prefill_only=True)
        block_bytes = sum(share.spec.block_bytes for share in self._offers[peer])
        job = _Job(grant, peer, sequence, grant.first_block, block_bytes)
        self._jobs[grant.id] = self._queued[grant.id] = job
        self._queued_tokens += len(grant.request.token_ids)

    def _dequeue(self, job: _Job) -> None:
        if self._queued.pop(job.grant.id, None):
            self._queued_tokens -= len(job.grant.request.token_ids)

    def _fits(self, pool: PoolHandles) -> bool:
        blocks = pool[0].spec.probe_block if pool else 0
        specs = [
            self._layout.pool_spec(blocks, shard) for shard in Shard(size=len(pool)).all_shards
        ]
        return 0 < blocks < MAX_BLOCKS and [share.spec for share in pool] == specs

    def _objection(self, peer: str, grant: Grant) -> str | None:
        pool, tokens = self._offers.get(peer), len(grant.request.token_ids)
        if refusal := self._refusal or self._halt:
            return refusal
        if grant.prefill_incarnation != self._info.incarnation:
            return "the grant is for another incarnation"
        if not pool or pool[0].epoch != grant.pool_epoch:
            return f"no pool of epoch {grant.pool_epoch} was offered"
        if difference := self._info.fingerprint.difference(grant.fingerprint):
            return difference
        if peer not in self._usable:
            return "the offered pool does not have the fingerprint's layout"
        if objection := self._info.limits.validate(grant.request):
            return objection
        size = self._scheduler.kv_cache.size_from(grant.first_block, grant.request)
        if not 0 < len(grant.blocks) == size.blocks:
            return f"{len(grant.blocks):,} blocks were granted for {tokens:,} tokens"
        if max(grant.blocks) >= (blocks := pool[0].spec.probe_block):
            return f"block {max(grant.blocks):,} is outside a pool of {blocks:,}"
        return None

    def _ship(self, peer: str, jobs: dict[_Job, list[int]]) -> KVTransfer:
        sources: list[int] = []
        targets: list[int] = []
        grants: list[int] = []
        for job, blocks in jobs.items():
            sources += blocks
            targets += job.grant.blocks[job.shipped_blocks - job.grant.first_block :][: len(blocks)]
            grants += [job.grant.id.number] * len(blocks)
            job.shipped_blocks += len(blocks)
            job.transfers_under_way += 1
        number = next(self._transfer_numbers)
        transfer = KVTransfer(number, peer, tuple(sources), tuple(targets), tuple(grants))
        self._under_way[transfer.number] = transfer, list(jobs)
        return transfer

    def _shipped(self, shipped: TransferDone) -> Iterator[Action]:
        transfer, jobs = self._under_way.pop(shipped.number)
        self._scheduler.kv_cache.release_blocks(transfer.sources)
        for job in jobs:
            job.transfers_under_way -= 1
            job.last_shipped = shipped
            if shipped.error:
                yield from self._stop(job, shipped.error)
            else:
                yield from self._answer_if_done(job)

    def _stop(self, job: _Job, reason: str) -> Iterator[Action]:
        job.stopped = job.stopped or reason
        self._dequeue(job)
        if self._computing.pop(job.sequence, None):
            self._scheduler.release(job.sequence)
        yield from self._answer_if_done(job)

    def _answer_if_done(self, job: _Job) -> Iterator[Action]:
        """The one exit. Either answer promises that no write is left, so both wait for that."""
        if job.transfers_under_way:
            return
        grant = job.grant
        answer: Commit | GrantDrained
        if job.stopped:
            answer = GrantDrained(grant.id, job.stopped, job.cause)
        elif job.first_tokens and (last := job.last_shipped):
            size_bytes = len(grant.blocks) * job.block_bytes
            tokens = self._scheduler.kv_cache.size_from(grant.first_block, grant.request).tokens
            report = TransferReport(last.transport, tokens, size_bytes, last.layers)
            answer = Commit(grant.id, job.first_tokens, report, job.sequence.cached_tokens)
        else:
            return
        del self._jobs[grant.id]
        yield Send(job.peer, answer)
