"""Connects the dispatcher to real nodes and a real clock."""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from http import HTTPStatus
from itertools import count
from typing import Literal

from baton.core.checkpoint import Checkpoint
from baton.core.desired_state import DesiredState
from baton.core.errors import RequestError
from baton.core.messages import (
    AbortRequests,
    CallReply,
    Command,
    CommandType,
    MediaRequest,
    Message,
    Subscribe,
)
from baton.core.node import NodeInfo, NodeStatus
from baton.core.role_change import RoleChange
from baton.core.settings import RouterSettings
from baton.wire import codec, streams
from baton.wire.credentials import Credentials
from router.cluster.uploads import MediaUploader
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.sequence import RouterSequence
from router.placement.nodes import NodeView

log = logging.getLogger(__name__)

TICK_S = 0.5
REDIAL_S = 1.0
# A node reports every second, however busy its engine is.
SILENCE_S = 8.0
# A router that has found a node waits this long for the others, which may have the checkpoint that
# it prefers.
DISCOVERY_S = 2.0
LOST = "it was lost"
LATE = "it has not finished within timeout_s"

State = Literal["starting", "serving", "paused", "asleep", "unavailable", "draining"]


def failures(answers: Mapping[NodeView, CallReply]) -> list[str]:
    return [f"{node.info.id}: {done.error}" for node, done in answers.items() if done.error]


class ClusterConnection:
    def __init__(
        self,
        settings: RouterSettings,
        credentials: Credentials,
        tokenizer: str,
        waits_for_all: bool,
    ) -> None:
        """It has started once a node that decodes has answered, or else once all nodes have."""
        self._waits_for_all = waits_for_all
        self._credentials = credentials
        self._dispatcher = Dispatcher(settings, tokenizer, time.monotonic)
        self._addresses: set[str] = set()
        self._followers: dict[str, asyncio.Task[None]] = {}  # by address
        self._outboxes: dict[str, asyncio.Queue[bytes]] = {}  # by incarnation
        self._silent_s: dict[asyncio.Timeout, float] = {}  # for each stream
        self._flush_is_due = False
        self._discovery_s = DISCOVERY_S
        self._command_numbers = count(1)
        self._awaited: dict[tuple[str, int], asyncio.Future[CallReply]] = {}
        self._obeyed: deque[str] = deque(maxlen=1024)  # the nonces of recent dismissals
        self.when_dismissed: Callable[[AbortRequests], None] = lambda _: None
        self.when_ticked: Callable[[], None] = lambda: None
        self.changed = asyncio.Event()  # its nodes, their weights or its desired_state
        self.nodes = self._dispatcher.nodes.values()
        self.usable_nodes = self._dispatcher.usable_nodes
        self.served = self._dispatcher.served
        self.load_reports = self._dispatcher.load_reports
        self.role_changes = self._dispatcher.role_changes
        self._move_news = asyncio.Event()
        self.token_stats = self._dispatcher.token_stats
        self.uploads = MediaUploader(credentials)
        self.started = asyncio.Event()
        self.draining = asyncio.Event()
        self.max_model_len = 0

    @property
    def queued(self) -> int:
        return self._dispatcher.queued

    @property
    def queued_tokens(self) -> int:
        return self._dispatcher.queued_tokens

    @property
    def queued_in_all_routers(self) -> int:
        return self._dispatcher.queued_in_all_routers

    @property
    def desired_state(self) -> DesiredState:
        return self._dispatcher.desired_state

    @property
    def checkpoint_id(self) -> str | None:
        return self._dispatcher.checkpoint_id

    @property
    def state(self) -> State:
        if self.draining.is_set():
            return "draining"
        if not self.started.is_set():
            return "starting"
        if self.desired_state.is_asleep or self.desired_state.paused:
            return "asleep" if self.desired_state.is_asleep else "paused"
        return "serving" if self._dispatcher.can_serve else "unavailable"

    def set_addresses(self, addresses: Iterable[str]) -> None:
        """A node that is no longer among them is kept for as long as it answers."""
        self._addresses = set(addresses)
        for address in sorted(self._addresses - self._followers.keys()):
            self._followers[address] = asyncio.create_task(self._follow(address))

    def prefer(self, own: Checkpoint) -> None:
        """Serves this checkpoint whenever one of its nodes can decode."""
        self._dispatcher.prefer(own)
        self._take_stock()
        self._flush()

    def check_admission(self, sequences: int) -> None:
        if self.draining.is_set():
            raise RequestError(
                "this router is shutting down", status=HTTPStatus.SERVICE_UNAVAILABLE
            )
        self._dispatcher.check_admission(sequences)

    def submit(self, sequence: RouterSequence) -> None:
        self._dispatcher.enqueue(sequence)
        self._flush_soon()

    def withdraw(self, sequence: RouterSequence) -> None:
        self._dispatcher.withdraw(sequence)
        self._flush_soon()

    def adopt(self, desired_state: DesiredState) -> None:
        self._dispatcher.adopt(desired_state)
        self.changed.set()

    def dismiss(self, request_ids: Iterable[str] = (), only_started: bool = False) -> None:
        """Aborts them here and now, and on other routers by way of the nodes."""
        self._obey(order := AbortRequests(secrets.token_hex(16), tuple(request_ids), only_started))
        for node in self.nodes:
            self._dispatcher.send(node, order)

    async def abort(self, request_ids: Iterable[str] = ()) -> None:
        """Returns when every node has heard. With no ids it aborts all."""
        self.dismiss(request_ids)
        await self.try_command(self.nodes, CommandType.PING)

    async def ask(
        self,
        nodes: Iterable[NodeView],
        question: Callable[[int, NodeView], Message],
        timeout_s: float | None,
    ) -> dict[NodeView, CallReply]:
        """Returns when each node has answered, is lost or is late. A late one works on."""
        number, loop = next(self._command_numbers), asyncio.get_running_loop()
        answers: dict[NodeView, asyncio.Future[CallReply]] = {
            n: loop.create_future() for n in nodes
        }
        for node, answer in answers.items():
            if self._dispatcher.nodes.get(node.info.incarnation) is node:
                self._awaited[node.info.incarnation, number] = answer
                self._dispatcher.send(node, question(number, node))
            else:
                answer.set_result(CallReply(number, LOST))
        self._flush()
        try:
            if answers:
                await asyncio.wait(answers.values(), timeout=timeout_s)
        finally:
            for node in answers:
                self._settle(node.info.incarnation, CallReply(number, LATE))
        return {node: answer.result() for node, answer in answers.items()}

    async def try_command(
        self, nodes: Iterable[NodeView], command_type: CommandType, grace_s: float = 0.0
    ) -> list[str]:
        """Nodes keep a command's deadline themselves, and say what held them up."""
        answers = await self.ask(
            nodes, lambda number, _: Command(number, command_type, grace_s), None
        )
        return failures(answers)

    async def command(
        self, nodes: Iterable[NodeView], command_type: CommandType, grace_s: float = 0.0
    ) -> None:
        if failed := await self.try_command(nodes, command_type, grace_s):
            raise RequestError("; ".join(failed), status=HTTPStatus.SERVICE_UNAVAILABLE)

    async def next_move_news(self) -> None:
        await self._move_news.wait()

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self._flush()
            self._dispatcher.tick(TICK_S)
            self._discovery_s -= TICK_S * bool(self.served.current)
            self._take_stock()
            self.when_ticked()
            # Counted in ticks, so that a stall of this process is not blamed on the nodes.
            for silence in self._silent_s:
                self._silent_s[silence] += TICK_S
                if self._silent_s[silence] >= SILENCE_S and not silence.expired():
                    silence.reschedule(0)

    async def _follow(self, address: str) -> None:
        complaint = ""
        while address in self._addresses:
            outbox: asyncio.Queue[bytes] = asyncio.Queue()
            outbox.put_nowait(codec.encode([Subscribe()]))
            silence = asyncio.timeout(None)
            try:
                async with streams.dial(address, self._credentials, outbox) as stream, silence:
                    try:
                        await self._listen(stream, outbox, silence)
                    finally:
                        del self._silent_s[silence]
            except (streams.StreamClosedError, codec.MalformedError) as error:
                if complaint != (complaint := str(error)):
                    log.warning("lost the node at %s: %s", address, error)
            except TimeoutError:
                log.warning("the node at %s has been silent for %g s", address, SILENCE_S)
            await asyncio.sleep(REDIAL_S)
        del self._followers[address]

    async def _listen(
        self, stream: streams.Stream, outbox: asyncio.Queue[bytes], silence: asyncio.Timeout
    ) -> None:
        async def receive() -> list[Message]:
            self._silent_s[silence] = 0.0
            return codec.decode(await stream.receive())

        match await receive():
            case [NodeInfo() as info, *_] if info.incarnation in self._outboxes:
                raise codec.MalformedError(f"it is {info.id}, which has another address too")
            case [NodeInfo() as info, NodeStatus() as status, *messages]:
                self._add(info, status, outbox)
            case _:
                raise codec.MalformedError("it did not say who it is")
        try:
            while True:
                for message in messages:
                    self._receive(info, message)
                self._flush()
                messages = await receive()
        finally:
            for incarnation, number in list(self._awaited):
                if incarnation == info.incarnation:
                    self._settle(incarnation, CallReply(number, LOST))
            self._dispatcher.node_down(info.incarnation)
            del self._outboxes[info.incarnation]
            self._tell_move_news()
            self._take_stock()
            self._flush()

    def _receive(self, info: NodeInfo, message: Message) -> None:
        match message:
            case CallReply():
                self._settle(info.incarnation, message)
            case MediaRequest(digest):
                self.uploads.answer(info, digest)
            case AbortRequests():
                self._obey(message)
            case NodeInfo() | DesiredState():
                self._dispatcher.receive(info.incarnation, message)
                self.changed.set()
            case RoleChange():
                self._dispatcher.receive(info.incarnation, message)
                self._tell_move_news()
            case _:
                self._dispatcher.receive(info.incarnation, message)

    def _tell_move_news(self) -> None:
        self._move_news.set()
        self._move_news.clear()

    def _obey(self, order: AbortRequests) -> None:
        if order.nonce not in self._obeyed:
            self._obeyed.append(order.nonce)
            self.when_dismissed(order)

    def _settle(self, incarnation: str, done: CallReply) -> None:
        if answer := self._awaited.pop((incarnation, done.number), None):
            answer.set_result(done)

    def _add(self, info: NodeInfo, status: NodeStatus, outbox: asyncio.Queue[bytes]) -> None:
        self._outboxes[info.incarnation] = outbox
        self._dispatcher.node_up(info, status)
        self.changed.set()
        self._take_stock()

    def _take_stock(self) -> None:
        usable = self._dispatcher.usable_nodes()
        lengths = (node.info.limits.max_model_len for node in usable)
        self.max_model_len = min(lengths, default=self.max_model_len)
        is_whole = len(self.nodes) == len(self._followers)
        is_settled = (is_whole and len(usable) == len(self.nodes)) or self._discovery_s <= 0
        if (
            (is_whole and self.nodes)
            if self._waits_for_all
            else (self.served.current and is_settled)
        ):
            self.started.set()

    def _flush_soon(self) -> None:
        """Requests that arrive in one turn of the event loop share an envelope."""
        if not self._flush_is_due:
            self._flush_is_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_is_due = False
        for incarnation, messages in self._dispatcher.flush().items():
            for envelope in codec.envelopes(messages):
                self._outboxes[incarnation].put_nowait(envelope)
