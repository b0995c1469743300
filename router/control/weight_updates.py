"""Gets new weights into every node: checked while the old ones serve, then loaded in a pause."""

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
from router.cluster.connection import LATE, LOST, ClusterConnection, failures
from router.control.cluster_control import ClusterControl, PauseMode
from router.placement.nodes import NodeView

log = logging.getLogger(__name__)

# A trainer that sends no bucket for so long is taken for dead.
TRAINER_TIMEOUT_S = 120.0


@dataclass(frozen=True)
class UpdateOptions:
    version: str | None  # None counts on from the last
    mode: PauseMode
    timeout_s: float


@dataclass
class _Stream:
    """An update from a trainer's memory, between its calls. It holds the cluster's lock."""

    weights: WeightsInfo
    nodes: list[NodeView]  # that have taken every bucket so far
    ending: AsyncExitStack
    timeout_s: float  # for each bucket
    failures: list[str] = field(default_factory=list)
    watchdog: asyncio.Task[None] | None = None  # None while a bucket is being taken


class WeightUpdater:
    def __init__(self, cluster: ClusterConnection, control: ClusterControl) -> None:
        self._cluster = cluster
        self._control = control
        self._stream: _Stream | None = None

    async def from_folder(self, folder: str, terms: UpdateOptions) -> None:
        """Call it within `ClusterControl.exclusively`."""
        ask = partial(self._cluster.ask, self._nodes(), timeout_s=terms.timeout_s)
        found = await ask(lambda number, _: ValidateCheckpoint(number, folder))
        _refuse_if_any_did(found, "path")
        identity, *others = {done.result.checkpoint_digest for done in found.values()}
        if others:
            raise RequestError(f"the nodes see different checkpoints at {folder}", param="path")
        weights = replace(self._mint(terms), folder=folder, digest=identity)
        async with self._swapping(weights, terms):
            loaded = await ask(lambda number, _: LoadWeights(number, weights))
        self._report(failures(loaded))

    async def begin(
        self, tensors: Sequence[TensorSpec], conduit: WeightTransportSpec, terms: UpdateOptions
    ) -> tuple[str, int]:
        """Returns the update's id, and the size of its process group."""
        cluster = self._cluster
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._control.exclusively())
            nodes, weights = self._nodes(), self._mint(terms)
            ask = partial(cluster.ask, nodes, timeout_s=terms.timeout_s)

            *firsts, world_size = accumulate((len(n.info.ranks) for n in nodes), initial=1)

            def plug(number: int, node: NodeView) -> BeginUpdate:
                placed = replace(conduit, rank=firsts[nodes.index(node)], world_size=world_size)
                return BeginUpdate(number, tuple(tensors), placed)

            stack.push_async_callback(ask, lambda number, _: EndUpdate(number))
            _refuse_if_any_did(await ask(plug), "tensors")
            await stack.enter_async_context(self._swapping(weights, terms))
            self._hold(_Stream(weights, nodes, stack.pop_all(), terms.timeout_s))
        return weights.id, world_size

    async def send_bucket(
        self, update_id: str, slices: Iterable[TensorSlice], size_bytes: int
    ) -> None:
        """Returns when the bucket may be filled again. A node that fails is left behind."""
        stream, parts = self._claim(update_id), tuple(slices)
        answers = await self._cluster.ask(
            stream.nodes,
            lambda number, _: UpdateBucket(number, stream.weights, parts, size_bytes),
            stream.timeout_s,
        )
        stream.failures += failures(answers)
        stream.nodes = [node for node, done in answers.items() if not done.error]
        if stream.nodes:
            self._hold(stream)
        else:
            await self._end(stream)

    async def finish(self, update_id: str) -> None:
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

    def _mint(self, terms: UpdateOptions) -> WeightsInfo:
        last = self._cluster.desired_state.weights.version
        following = str(int(last) + 1) if last.isdecimal() else last
        return WeightsInfo(secrets.token_hex(16), terms.version or following)

    @asynccontextmanager
    async def _swapping(self, weights: WeightsInfo, terms: UpdateOptions) -> AsyncIterator[None]:
        """Within it every node is empty and stale. It leaves the pause as it found it."""
        control, was_paused = self._control, self._cluster.desired_state.paused
        try:
            if not was_paused:
                await control.pause(terms.mode, terms.timeout_s)
            desired_state = replace(
                self._cluster.desired_state, weights=weights, weights_asleep=False
            )
            await control.enact(desired_state, terms.timeout_s)
            yield
        finally:
            if not was_paused:
                await control.resume(terms.timeout_s)

    def _hold(self, stream: _Stream) -> None:
        async def give_up() -> None:
            await asyncio.sleep(TRAINER_TIMEOUT_S)
            log.warning(
                "giving up an update: its trainer has been silent for %g s", TRAINER_TIMEOUT_S
            )
            stream.watchdog = None
            with suppress(RequestError):
                await self._end(stream)

        self._stream, stream.watchdog = stream, asyncio.create_task(give_up())

    def _claim(self, update_id: str) -> _Stream:
        stream = self._stream
        if not stream or stream.weights.id != update_id:
            reason = "that update has ended, or was begun on another router"
            raise RequestError(reason, status=HTTPStatus.NOT_FOUND)
        if not stream.watchdog:
            raise RequestError("the last bucket is still being taken", status=HTTPStatus.CONFLICT)
        stream.watchdog.cancel()
        stream.watchdog = None
        return stream

    async def _end(self, stream: _Stream) -> None:
        self._stream = None
        short = [n for n in stream.nodes if n.info.fingerprint.weights != stream.weights.id]
        await stream.ending.aclose()
        self._report(stream.failures + [f"{node.info.id}: rows are missing" for node in short])

    def _report(self, failed: list[str]) -> None:
        if failed:
            version = self._cluster.desired_state.weights.version
            raise RequestError(
                f"{'; '.join(failed)}. A node takes no work until it has version {version}",
                status=HTTPStatus.SERVICE_UNAVAILABLE,
            )


def _refuse_if_any_did(answers: dict[NodeView, CallReply], field: str) -> None:
    for node, done in answers.items():
        if done.error:
            status = HTTPStatus(503 if done.error in (LOST, LATE) else 400)
            raise RequestError(f"{node.info.id}: {done.error}", param=field, status=status)
