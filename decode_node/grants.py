"""The decode side of the hand-off: who may write to which blocks, and when that stops."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from baton.core.kv_transfer import PoolHandles
from baton.core.messages import Grant, GrantId, RegisterPool, Revoke
from baton.core.node import NodeInfo
from baton.core.request import Request
from baton.core.settings import TransferProtocol
from baton.engine.scheduler import Reservation
from baton.kv_cache.manager import KVCacheManager
from baton.node.events import (
    Action,
    AllowWrites,
    Dial,
    Disconnect,
    ForbidWrites,
    KillWriter,
    Send,
    WatchExit,
)


@dataclass
class _Writer:
    """A prefill node."""

    info: NodeInfo
    connected: bool = False
    transports: set[str] = field(default_factory=set)  # new grants go by the worst, or a worse one
    # With the blocks to quarantine if it is revoked: none, if the writer can be cut off.
    granted: dict[GrantId, tuple[int, ...]] = field(default_factory=dict)
    revoked: dict[GrantId, tuple[int, ...]] = field(default_factory=dict)
    silent_s: float = 0.0  # how long it has had revokes to answer, and has settled no grant


class Grants:
    """Issues grants, and keeps a revoked one's blocks in quarantine until its writer has stopped.

    Only three things prove that: the writer's own word, the exit of its processes, and a transport
    that cuts it off.
    """

    def __init__(self, info: NodeInfo, kv_cache: KVCacheManager, handle: PoolHandles) -> None:
        self.info = info
        self._kv_cache = kv_cache
        self._handle: PoolHandles | None = handle  # None while the node sleeps
        self._numbers = count(1)
        self._writers: dict[str, _Writer] = {}

    def introduce(self, node: NodeInfo) -> Iterator[Action]:
        if node.incarnation not in self._writers:
            self._writers[node.incarnation] = _Writer(node)
            yield WatchExit(node.incarnation, node.ranks)
        writer = self._writers[node.incarnation]
        writer.info = node  # its weights may have changed
        if not self.objection(node.incarnation):
            yield from self._connect(writer)

    def move(self, handle: PoolHandles | None) -> Iterator[Action]:
        """A stream stands for one pool, so a writer lets go of the pool when it is hung up on."""
        self._handle = handle
        for incarnation, writer in self._writers.items():
            if not handle and writer.connected:
                yield Disconnect(incarnation)
            elif not self.objection(incarnation):
                yield from self._connect(writer)

    def objection(self, incarnation: str) -> str | None:
        """Why that node cannot be given a grant, if it cannot."""
        if incarnation not in self._writers:
            return "the prefill node is gone"
        return self.info.fingerprint.difference(self._writers[incarnation].info.fingerprint)

    def new_id(self) -> GrantId:
        return GrantId(self.info.incarnation, next(self._numbers))

    def issue(
        self, grant: GrantId, incarnation: str, request: Request, reservation: Reservation
    ) -> Iterator[Action]:
        """Grants the reserved blocks that the known tokens need and the cache did not supply."""
        assert self._handle
        first, blocks = reservation.num_cached_blocks, reservation.blocks_to_fill
        writer = self._writers[incarnation]
        yield from self._connect(writer)
        can_cut_off = all(share.can_cut_off(writer.transports) for share in self._handle)
        writer.granted[grant] = () if can_cut_off else blocks
        yield AllowWrites(grant.number, blocks)
        epoch, fingerprint = self._handle[0].epoch, self.info.fingerprint
        yield Send(
            incarnation, Grant(grant, incarnation, epoch, fingerprint, request, blocks, first)
        )

    def revoke(self, grant: GrantId, incarnation: str) -> Iterator[Action]:
        """Ends a grant without a commit, whether or not it has been settled."""
        yield ForbidWrites(grant.number)  # bytes can outlive their writer, in a socket's buffer
        writer = self._writers.get(incarnation)
        if writer and grant in writer.granted:
            if blocks := writer.granted.pop(grant):
                writer.revoked[grant] = blocks
                self._kv_cache.quarantine(blocks)
            yield Send(incarnation, Revoke(grant))

    def settle(self, grant: GrantId, incarnation: str) -> bool:
        """The writer says that it has stopped. True if the grant was in force until now."""
        writer = self._writers.get(incarnation)
        if writer is None:
            return False
        writer.silent_s = 0.0
        self._kv_cache.end_quarantine(writer.revoked.pop(grant, ()))
        return writer.granted.pop(grant, None) is not None

    def connected(self, incarnation: str, transport: str) -> None:
        if writer := self._writers.get(incarnation):
            writer.transports.add(transport)

    def disconnected(self, incarnation: str) -> None:
        if writer := self._writers.get(incarnation):
            writer.connected = False

    def exited(self, incarnation: str) -> None:
        if writer := self._writers.pop(incarnation, None):
            for blocks in writer.revoked.values():
                self._kv_cache.end_quarantine(blocks)

    def remind(self, elapsed_s: float) -> Iterator[Action]:
        """Repeats every unanswered revoke, on a new stream if the old one closed."""
        for incarnation, writer in self._writers.items():
            if writer.revoked:
                writer.silent_s += elapsed_s
            for grant in writer.revoked:
                yield from self._connect(writer)
                yield Send(incarnation, Revoke(grant))

    def kill_frozen_writers(self, silence_s: float) -> Iterator[KillWriter]:
        """Kills the silent writers that can have the pool open by CUDA IPC.

        The driver keeps a pool allocated while any process has it open. So for as long as such a
        writer lives, a restart would find no memory for a new pool.
        """
        offered = {address.transport for share in self._handle or () for address in share.addresses}
        if TransferProtocol.IPC not in offered:
            return
        for writer in self._writers.values():
            scopes = {rank.scope for rank in (*writer.info.ranks, *self.info.ranks[:1])}
            if writer.silent_s >= silence_s and len(scopes) == 1:
                yield KillWriter(writer.info.id, writer.info.ranks)

    def _connect(self, writer: _Writer) -> Iterator[Action]:
        if self._handle and not writer.connected:
            writer.connected, writer.transports = True, set()
            yield Dial(writer.info.incarnation, writer.info.address)
            yield Send(writer.info.incarnation, RegisterPool(self._handle))
