"""Updates the weights of every node: they are validated while serving, and loaded in a pause."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from http import HTTPStatus
from itertools import accumulate

from baton.core.desired_state import WeightsInfo
from baton.core.errors import RequestError
from baton.core.messages import CallReply
from baton.core.weight_updates import (
    BeginUpdate,
    EndUpdate,
    LoadWeights,
    TensorSlice,
    TensorSpec,
    UpdateBucket,
    ValidateCheckpoint,
    WeightTransportSpec,
)
from router.cluster.connection import NODE_LOST, TIMED_OUT, ClusterConnection, errors_of
from router.control.cluster_control import ClusterControl, PauseMode
from router.placement.nodes import NodeView

log = logging.getLogger(__name__)

# An update is abandoned if its trainer sends no bucket for this long.
TRAINER_TIMEOUT_S = 120.0


@dataclass(frozen=True)
class UpdateOptions:
    """What a caller chooses for a weight update."""

    version: str | None  # without one, a numeric version is incremented and any other is kept
    mode: PauseMode
    timeout_s: float


@dataclass
class _TrainerUpdate:
    """An update from a trainer's memory, between the trainer's calls."""

    weights: WeightsInfo
    nodes: list[NodeView]  # those that have taken every bucket so far
    cleanup: AsyncExitStack  # resumes the cluster, ends the nodes' sessions, and frees the lock
    timeout_s: float  # for each bucket
    errors: list[str] = field(default_factory=list)
    watchdog: asyncio.Task[None] | None = None  # None while a bucket is in flight


class WeightUpdater:
    """Runs a weight update on all nodes, from a folder or from a trainer's memory.

    A trainer calls `begin`, then `send_bucket` for each bucket of tensors, then `finish`.
    """

    def __init__(self, cluster: ClusterConnection, control: ClusterControl) -> None:
        self._cluster = cluster
        self._control = control
        self._update: _TrainerUpdate | None = None

    async def from_folder(self, folder: str, options: UpdateOptions) -> None:
        """Has every node load the checkpoint in `folder`. Call it inside `ClusterControl.lock`."""
        call = partial(self._cluster.call, self._nodes(), timeout_s=options.timeout_s)
        validated = await call(lambda number, _: ValidateCheckpoint(number, folder))
        _raise_first_error(validated, "path")
        digest, *others = {reply.result.checkpoint_digest for reply in validated.values()}
        if others:
            raise RequestError(f"the nodes see different checkpoints at {folder}", param="path")
        weights = replace(self._new_weights(options), folder=folder, digest=digest)
        async with self._paused_for(weights, options):
            loaded = await call(lambda number, _: LoadWeights(number, weights))
        self._raise_if_any(errors_of(loaded))

    async def begin(
        self, tensors: Sequence[TensorSpec], transport: WeightTransportSpec, options: UpdateOptions
    ) -> tuple[str, int]:
        """Starts an update from a trainer. Returns its id, and the size of its process group."""
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._control.lock())
            nodes, weights = self._nodes(), self._new_weights(options)
            call = partial(self._cluster.call, nodes, timeout_s=options.timeout_s)
            # The trainer is rank 0 of the group, and each node's ranks follow in order.
            *first_ranks, world_size = accumulate((len(n.info.ranks) for n in nodes), initial=1)

            def begin_update(number: int, node: NodeView) -> BeginUpdate:
                own = replace(transport, rank=first_ranks[nodes.index(node)], world_size=world_size)
                return BeginUpdate(number, tuple(tensors), own)

            stack.push_async_callback(call, lambda number, _: EndUpdate(number))
            _raise_first_error(await call(begin_update), "tensors")
            await stack.enter_async_context(self._paused_for(weights, options))
            self._await_trainer(_TrainerUpdate(weights, nodes, stack.pop_all(), options.timeout_s))
        return weights.id, world_size

    async def send_bucket(
        self, update_id: str, slices: Iterable[TensorSlice], size_bytes: int
    ) -> None:
        """Returns when the trainer may refill the bucket. A node that fails leaves the update."""
        update, contents = self._claim(update_id), tuple(slices)
        replies = await self._cluster.call(
            update.nodes,
            lambda number, _: UpdateBucket(number, update.weights, contents, size_bytes),
            update.timeout_s,
        )
        update.errors += errors_of(replies)
        update.nodes = [node for node, reply in replies.items() if not reply.error]
        if update.nodes:
            self._await_trainer(update)
        else:
            await self._end(update)

    async def finish(self, update_id: str) -> None:
        """Ends the update, and raises `RequestError` if any node lacks the new weights."""
        await self._end(self._claim(update_id))

    def _nodes(self) -> list[NodeView]:
        """Returns the nodes with the served config. One with another may not fit the weights."""
        served = self._cluster.served.current
        nodes = [
            node
            for node in self._cluster.nodes
            if served is None or node.info.checkpoint.settings == served.settings
        ]
        if not nodes:
            reason = "no node of the served checkpoint is up"
            raise RequestError(reason, status=HTTPStatus.SERVICE_UNAVAILABLE)
        return nodes

    def _new_weights(self, options: UpdateOptions) -> WeightsInfo:
        last = self._cluster.desired_state.weights.version
        default_version = str(int(last) + 1) if last.isdecimal() else last
        return WeightsInfo(secrets.token_hex(16), options.version or default_version)

    @asynccontextmanager
    async def _paused_for(
        self, weights: WeightsInfo, options: UpdateOptions
    ) -> AsyncIterator[None]:
        """Pauses the cluster and makes `weights` the desired ones, so every node is idle and stale.

        It resumes at the end, unless the cluster was paused already.
        """
        control, was_paused = self._control, self._cluster.desired_state.paused
        try:
            if not was_paused:
                await control.pause(options.mode, options.timeout_s)
            state = replace(self._cluster.desired_state, weights=weights, weights_asleep=False)
            await control.apply(state, options.timeout_s)
            yield
        finally:
            if not was_paused:
                await control.resume(options.timeout_s)

    def _await_trainer(self, update: _TrainerUpdate) -> None:
        """Keeps the update for the trainer's next call, and abandons it if none comes."""

        async def abandon_later() -> None:
            await asyncio.sleep(TRAINER_TIMEOUT_S)
            message = "giving up an update: its trainer has been silent for %g s"
            log.warning(message, TRAINER_TIMEOUT_S)
            update.watchdog = None
            with suppress(RequestError):
                await self._end(update)

        self._update, update.watchdog = update, asyncio.create_task(abandon_later())

    def _claim(self, update_id: str) -> _TrainerUpdate:
        """Returns the waiting update and stops its watchdog. One call at a time can have it."""
        update = self._update
        if not update or update.weights.id != update_id:
            reason = "that update has ended, or was begun on another router"
            raise RequestError(reason, status=HTTPStatus.NOT_FOUND)
        if not update.watchdog:
            raise RequestError("the last bucket is still being taken", status=HTTPStatus.CONFLICT)
        update.watchdog.cancel()
        update.watchdog = None
        return update

    async def _end(self, update: _TrainerUpdate) -> None:
        self._update = None
        stale = [n for n in update.nodes if n.info.fingerprint.weights != update.weights.id]
        await update.cleanup.aclose()
        self._raise_if_any(update.errors + [f"{node.info.id}: rows are missing" for node in stale])

    def _raise_if_any(self, errors: list[str]) -> None:
        if errors:
            version = self._cluster.desired_state.weights.version
            raise RequestError(
                f"{'; '.join(errors)}. A node takes no work until it has version {version}",
                status=HTTPStatus.SERVICE_UNAVAILABLE,
            )


def _raise_first_error(replies: dict[NodeView, CallReply], field: str) -> None:
    """Raises a 400 for a node that rejected `field`, or a 503 for one that did not answer."""
    for node, reply in replies.items():
        if reply.error:
            status = HTTPStatus(503 if reply.error in (NODE_LOST, TIMED_OUT) else 400)
            raise RequestError(f"{node.info.id}: {reply.error}", param=field, status=status)
