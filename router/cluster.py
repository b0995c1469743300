"""Connects the dispatcher to real nodes and a real clock."""

import asyncio
import logging
from collections.abc import Iterable
from typing import Literal

from baton.core.messages import Message, Subscribe, Want
from baton.core.node import NodeInfo, NodeStatus
from baton.core.settings import RouterSettings
from baton.wire import codec, streams
from baton.wire.credentials import Credentials
from router.dispatcher import Dispatcher
from router.job import Job
from router.media.uploads import Uploads

log = logging.getLogger(__name__)

TICK_S = 0.5
REDIAL_S = 1.0
# A node reports every second, however busy its engine is.
SILENCE_S = 8.0


class Cluster:
    def __init__(self, settings: RouterSettings, credentials: Credentials) -> None:
        self._credentials = credentials
        self._dispatcher = Dispatcher(settings)
        self._followers: dict[str, asyncio.Task[None]] = {}  # by address
        self._outboxes: dict[str, asyncio.Queue[bytes]] = {}  # by incarnation
        self._silent_s: dict[asyncio.Timeout, float] = {}  # for each stream
        self._flush_is_due = False
        self.nodes = self._dispatcher.nodes.values()
        self.uploads = Uploads(credentials)
        self.started = asyncio.Event()  # set once every node has answered
        self.max_model_len = 0

    @property
    def queued(self) -> int:
        return self._dispatcher.queued

    @property
    def state(self) -> Literal["starting", "serving", "unavailable"]:
        if not self.started.is_set():
            return "starting"
        return "serving" if any(n.decodes and n.is_ready for n in self.nodes) else "unavailable"

    def set_addresses(self, addresses: Iterable[str]) -> None:
        wanted = set(addresses)
        for address in self._followers.keys() - wanted:
            self._followers.pop(address).cancel()
        for address in sorted(wanted - self._followers.keys()):
            self._followers[address] = asyncio.create_task(self._follow(address))

    def submit(self, job: Job) -> None:
        self._dispatcher.enqueue(job)
        self._flush_soon()

    def withdraw(self, job: Job) -> None:
        self._dispatcher.withdraw(job)
        self._flush_soon()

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
        while True:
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
                log.warning("lost the node at %s: %s", address, error)
            except TimeoutError:
                log.warning("the node at %s has been silent for %g s", address, SILENCE_S)
            await asyncio.sleep(REDIAL_S)

    async def _listen(
        self, stream: streams.Stream, outbox: asyncio.Queue[bytes], silence: asyncio.Timeout
    ) -> None:
        async def receive() -> list[Message]:
            self._silent_s[silence] = 0.0
            return codec.decode(await stream.receive())

        match await receive():
            case [NodeInfo() as info, NodeStatus() as status]:
                self._add(info, status, outbox)
            case _:
                raise codec.MalformedError("it did not say who it is")
        try:
            while True:
                self._flush()
                for message in await receive():
                    if isinstance(message, Want):
                        self.uploads.answer(info, message.digest)
                    else:
                        self._dispatcher.receive(info.incarnation, message)
        finally:
            self._dispatcher.node_down(info.incarnation)
            del self._outboxes[info.incarnation]
            self._flush()

    def _add(self, info: NodeInfo, status: NodeStatus, outbox: asyncio.Queue[bytes]) -> None:
        self._outboxes[info.incarnation] = outbox
        self._dispatcher.node_up(info, status)
        self.max_model_len = min(node.info.limits.max_model_len for node in self.nodes)
        if len(self.nodes) == len(self._followers):
            self.started.set()

    def _flush_soon(self) -> None:
        """Requests that arrive in one turn of the event loop share an envelope."""
        if not self._flush_is_due:
            self._flush_is_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_is_due = False
        for incarnation, messages in self._dispatcher.flush().items():
            self._outboxes[incarnation].put_nowait(codec.encode(messages))
