"""A whole node as a state machine: a scheduler and its roles. Events in, actions out."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from baton.core.kv_transfer import PoolHandles
from baton.core.messages import (
    AbortRequests,
    CallReply,
    Command,
    CommandType,
    MediaRequest,
    ProbeTransfer,
    QueueLength,
    Subscribe,
)
from baton.core.node import NodeInfo, NodeState, NodeStatus
from baton.core.role_change import RoleChange, RoleChangeState
from baton.engine.outcomes import SequenceFailed
from baton.engine.scheduler import Scheduler
from baton.kv_cache.tiers.base import Swap
from baton.node.events import (
    Action,
    Announce,
    AnswerProbe,
    CancelPreprocess,
    Event,
    Exit,
    LaunchStep,
    MoveChanged,
    PeerLost,
    PoolMoved,
    PrepareSequence,
    PreprocessMedia,
    QuarantineOverdue,
    Received,
    Restart,
    Sampled,
    Send,
    SequencePrepared,
    StepDone,
    SwapDone,
    Tick,
    WeightsChanged,
    WorkerTask,
)
from baton.node.lifecycle import Lifecycle
from baton.node.media_loader import MediaLoader
from baton.node.reconciler import Reconciler
from baton.node.role import Role
from baton.node.step_stats import StepStats

# Far above any honest step, a long chunk of a large model on a laptop included.
STALL_AFTER_S = 300.0
# How long a quarantine may cripple a node before it drains, and how long the drain may take.
QUARANTINE_LIMIT_S = 60.0
DRAIN_LIMIT_S = 60.0
RECENT_MOVES = 16  # for a router that comes later


class NodeCore:
    def __init__(
        self,
        info: NodeInfo,
        pool: PoolHandles,
        scheduler: Scheduler,
        roles: Iterable[Role],
        pixel_cache_bytes: int = 0,
        step_stats: StepStats | None = None,
    ) -> None:
        self._keeper = Reconciler(info, pool)
        self._scheduler = scheduler
        self._roles = tuple(roles)
        self._door = Lifecycle()
        self._pictures = MediaLoader(
            info.limits.tile_tokens, pixel_cache_bytes, scheduler.encoder_cache
        )
        self._routers: dict[str, int] = {}  # with the requests that wait in each
        self._moves: dict[str, RoleChange] = {}  # by nonce
        self._step_stats = step_stats or StepStats()
        self._step_age_s = 0.0
        self._crippled_s = 0.0
        self._busy_s = self._idle_s = 0.0

    def handle_events(self, events: Iterable[Event]) -> list[Action]:
        """Applies the events, launches what can be launched, and tells routers how things stand."""
        actions = self._let_in(each for event in events for each in self._keeper.handle(event))
        if self._door.state is not NodeState.READY and self._is_idle():
            actions += self._apply(self._door.node_is_idle())
        if self._keeper.has_business:
            blocks = self._scheduler.kv_cache.block_counts()
            is_empty = self._is_idle() and not blocks.held
            actions += self._let_in(self._keeper.advance(is_empty, blocks.quarantined))
        for role in self._roles:
            role.admit()
        actions += self._launch()
        if not self._scheduler.steps_in_flight:
            self._step_stats.rest()
        for sequence in self._scheduler.take_unprepared():
            actions += self._follow(self._pictures.gather(sequence))
        status = self.status()
        if self._is_draining and (
            self._crippled_s >= QUARANTINE_LIMIT_S + DRAIN_LIMIT_S or not status.blocks.held
        ):
            actions.append(Restart())
        # Last, so that nothing on a request's path waits behind them.
        news = self._scheduler.kv_cache.take_events()
        for router in self._routers:
            actions += (
                [Send(router, status), Send(router, news)] if news else [Send(router, status)]
            )
        is_done = self._door.is_leaving and self._is_idle() and not status.blocks.held
        return [*actions, Exit()] if is_done else actions

    def pulse(self) -> tuple[NodeInfo, NodeStatus]:
        return self._keeper.info, self.status()

    def status(self) -> NodeStatus:
        stats = self._scheduler.stats()
        stats.waiting += sum(role.waiting for role in self._roles)
        stats.backlog_tokens += sum(role.waiting_tokens for role in self._roles)
        return NodeStatus(
            **vars(stats),
            state=self._state(),
            busy_s=self._busy_s,
            idle_s=self._idle_s,
            applied_state_number=self._keeper.reached,
            steps=self._step_stats.steps,
            working_s=self._step_stats.working_s,
            single_token_step_s=self._step_stats.single_token_step_s,
            queued_in_routers=sum(self._routers.values()),
        )

    @property
    def _is_draining(self) -> bool:
        return self._crippled_s >= QUARANTINE_LIMIT_S

    def _state(self) -> NodeState:
        if self._step_age_s > STALL_AFTER_S:
            return NodeState.STALLED
        if self._is_draining or self._door.state is NodeState.DRAINING:
            return NodeState.DRAINING
        return self._door.state if self._keeper.state is NodeState.READY else self._keeper.state

    def _is_idle(self) -> bool:
        """Writes to peers may still hold blocks, and may never end."""
        return self._scheduler.is_idle and not any(role.waiting for role in self._roles)

    def _is_crippled(self) -> bool:
        """Quarantine has over half the pool, or what a preempted sequence needs to resume."""
        scheduler, blocks = self._scheduler, self._scheduler.kv_cache.block_counts()
        starving = bool(scheduler.preempted) and not blocks.held
        return 2 * blocks.quarantined > blocks.total or (blocks.quarantined > 0 and starving)

    def _launch(self) -> Iterator[LaunchStep | Swap]:
        kv_cache = self._scheduler.kv_cache
        while True:
            step = self._scheduler.schedule()
            yield from kv_cache.take_swaps()
            if not step:
                break
            yield LaunchStep(step, tuple(each for role in self._roles for each in role.transfers()))
        # In any other state, the node is waiting to be empty or is moving its memory.
        if self._state() is NodeState.READY:
            yield from kv_cache.take_swaps(save_ahead=True)

    def _let_in(self, passed: Iterable[Event | Send | WorkerTask]) -> list[Action]:
        actions: list[Action] = []
        for each in passed:
            if isinstance(each, (Send, WorkerTask)):
                actions.append(each)
            else:
                actions += self._apply(self._door.handle(each))
        return actions

    def _apply(self, passed: Iterable[Event | Send]) -> list[Action]:
        actions: list[Action] = []
        for each in passed:
            actions += [each] if isinstance(each, Send) else self._handle(each)
        return actions

    def _handle(self, event: Event) -> Iterator[Action]:
        match event:
            case StepDone(step, result, timing):
                self._step_age_s = 0.0
                self._busy_s += timing.busy_s
                self._idle_s += timing.idle_s
                event = Sampled(self._scheduler.finish(step, result, timing))
                self._step_stats.count_step(step, timing)
            case SwapDone():
                self._scheduler.kv_cache.finish_swap()
            case Received(peer, Command(number, CommandType.RESET_CACHE)):
                self._scheduler.reset_caches()
                yield Send(peer, CallReply(number))
            case Received(peer, Command(number, CommandType.PING)):
                yield Send(peer, CallReply(number))
            case Announce(message) | Received(_, AbortRequests() as message):
                yield from (Send(router, message) for router in self._routers)
            case MoveChanged(move):
                yield from self._tell_move(move)
            case Received(peer, QueueLength(requests)) if peer in self._routers:
                self._routers[peer] = requests
            case WeightsChanged(info):
                self._scheduler.reset_caches(info.fingerprint)
            case PoolMoved():
                self._scheduler.reset_caches()
            case SequencePrepared(sequence):
                self._scheduler.mark_prepared(sequence)
            case Tick(elapsed_s):
                self._step_age_s += elapsed_s if self._scheduler.steps_in_flight else 0.0
                self._crippled_s = self._crippled_s + elapsed_s if self._is_crippled() else 0.0
                if self._is_draining:
                    kills = list(self._handle(QuarantineOverdue(QUARANTINE_LIMIT_S / 4)))
                    if kills:  # the writers' exit ends the quarantine, so the node need not drain
                        self._crippled_s = 0.0
                    yield from kills
            case Received(peer, ProbeTransfer()) if self._keeper.pool:
                yield AnswerProbe(peer)
            case Received(peer, Subscribe()):
                self._routers[peer] = 0
                yield Send(peer, self._keeper.info)
                yield Send(peer, self.status())
                yield Send(peer, self._scheduler.kv_cache.snapshot())
                yield Send(peer, self._keeper.desired_state)
                yield from (Send(peer, move) for move in self._moves.values())
            case PeerLost(peer):
                self._routers.pop(peer, None)
        for role in self._roles:
            yield from role.handle(event)
        yield from self._follow(self._pictures.handle(event))

    def _tell_move(self, move: RoleChange) -> Iterator[Action]:
        self._moves[move.nonce] = move
        if len(self._moves) > RECENT_MOVES:
            del self._moves[next(iter(self._moves))]
        if move.state is RoleChangeState.DONE:
            self._keeper.info = replace(self._keeper.info, role=move.target)
            yield from self._handle(Announce(self._keeper.info))
        yield from self._handle(Announce(move))

    def _follow(
        self,
        needs: Iterable[
            MediaRequest | PreprocessMedia | CancelPreprocess | PrepareSequence | SequenceFailed
        ],
    ) -> Iterator[Action]:
        for need in needs:
            match need:
                case MediaRequest():
                    yield from (Send(router, need) for router in self._routers)
                case SequenceFailed(sequence):
                    self._scheduler.release(sequence)
                    yield from self._handle(Sampled([need]))
                case _:
                    yield need
