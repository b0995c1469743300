"""Connects the dispatcher to real nodes and a real clock."""

import asyncio
import logging
from collections.abc import Iterable
from http import HTTPStatus
from itertools import count
from typing import Literal

from baton.core.errors import RequestError
from baton.core.messages import Command, Done, Message, Subscribe, Verb, Want
from baton.core.node import NodeInfo, NodeStatus
from baton.core.settings import RouterSettings
from baton.wire import codec, streams
from baton.wire.credentials import Credentials
from router.dispatcher import Dispatcher
from router.job import Job
from router.media.uploads import Uploads
from router.placement.nodes import NodeView

log = logging.getLogger(__name__)

TICK_S = 0.5
REDIAL_S = 1.0
# A node reports every second, however busy its engine is.
SILENCE_S = 8.0


class Cluster:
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
        self._dispatcher = Dispatcher(settings, tokenizer)
        self._addresses: set[str] = set()
        self._followers: dict[str, asyncio.Task[None]] = {}  # by address
        self._outboxes: dict[str, asyncio.Queue[bytes]] = {}  # by incarnation
        self._silent_s: dict[asyncio.Timeout, float] = {}  # for each stream
        self._flush_is_due = False
        self._command_numbers = count(1)
        self._awaited: dict[tuple[str, int], asyncio.Future[str | None]] = {}
        self.nodes = self._dispatcher.nodes.values()
        self.uploads = Uploads(credentials)
        self.started = asyncio.Event()
        self.draining = asyncio.Event()
        self.max_model_len = 0

    @property
    def queued(self) -> int:
        return self._dispatcher.queued

    @property
    def state(self) -> Literal["starting", "serving", "unavailable", "draining"]:
        if self.draining.is_set():
            return "draining"
        if not self.started.is_set():
            return "starting"
        return "serving" if self._dispatcher.can_serve else "unavailable"

    def set_addresses(self, addresses: Iterable[str]) -> None:
        """A node that is no longer among them is kept for as long as it answers."""
        self._addresses = set(addresses)
        for address in sorted(self._addresses - self._followers.keys()):
            self._followers[address] = asyncio.create_task(self._follow(address))

    def check_room(self, jobs: int) -> None:
        if self.draining.is_set():
            raise RequestError(
                "this router is shutting down", status=HTTPStatus.SERVICE_UNAVAILABLE
            )
        self._dispatcher.check_room(jobs)

    def submit(self, job: Job) -> None:
        self._dispatcher.enqueue(job)
        self._flush_soon()

    def withdraw(self, job: Job) -> None:
        self._dispatcher.withdraw(job)
        self._flush_soon()

    async def command(self, nodes: Iterable[NodeView], verb: Verb, grace_s: float = 0.0) -> None:
        """Returns when each node has done it. A node that goes silent is lost, which ends this."""
        command, loop = (
            Command(next(self._command_numbers), verb, grace_s),
            asyncio.get_running_loop(),
        )
        answers = {node.info: loop.create_future() for node in nodes}
        for info, answer in answers.items():
            self._awaited[info.incarnation, command.number] = answer
            self._dispatcher.send(self._dispatcher.nodes[info.incarnation], command)
        self._flush()
        errors = await asyncio.shield(asyncio.gather(*answers.values()))
        if failed := [
            f"{info.id}: {error}" for info, error in zip(answers, errors, strict=True) if error
        ]:
            raise RequestError("; ".join(failed), status=HTTPStatus.SERVICE_UNAVAILABLE)

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self._flush()
            self._dispatcher.tick(TICK_S)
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
                    if isinstance(message, Done):
                        self._settle(info.incarnation, message.number, message.error)
                    elif isinstance(message, Want):
                        self.uploads.answer(info, message.digest)
                    else:
                        self._dispatcher.receive(info.incarnation, message)
                self._flush()
                messages = await receive()
        finally:
            for incarnation, number in list(self._awaited):
                if incarnation == info.incarnation:
                    self._settle(incarnation, number, "it was lost")
            self._dispatcher.node_down(info.incarnation)
            del self._outboxes[info.incarnation]
            self._take_stock()
            self._flush()

    def _settle(self, incarnation: str, number: int, error: str | None) -> None:
        if answer := self._awaited.pop((incarnation, number), None):
            answer.set_result(error)

    def _add(self, info: NodeInfo, status: NodeStatus, outbox: asyncio.Queue[bytes]) -> None:
        self._outboxes[info.incarnation] = outbox
        self._dispatcher.node_up(info, status)
        self._take_stock()

    def _take_stock(self) -> None:
        usable = self._dispatcher.usable_nodes()
        lengths = (node.info.limits.max_model_len for node in usable)
        self.max_model_len = min(lengths, default=self.max_model_len)
        is_whole = len(self.nodes) == len(self._followers)
        if is_whole if self._waits_for_all else any(node.decodes for node in usable):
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
