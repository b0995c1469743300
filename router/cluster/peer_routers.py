"""The other routers of the cluster, which are asked about requests that this one has not seen."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from baton.core.addresses import Endpoint
from baton.core.messages import LookUpReply, LookUpRequest
from baton.wire import codec, streams
from baton.wire.credentials import Credentials

ANSWER_S = 3.0
_NAME = "router"  # in place of an incarnation: any router may answer, and no node


class PeerRouters:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._own_address = ""
        self._leased: set[str] = set()
        self._known: set[str] = set()  # one whose lease has lapsed stays until it fails to answer
        self._describe: Callable[[str], str | None] = lambda _: None

    def set_addresses(self, addresses: Iterable[str]) -> None:
        self._leased = set(addresses) - {self._own_address}
        self._known |= self._leased

    def answer_with(self, describe: Callable[[str], str | None]) -> None:
        self._describe = describe

    @asynccontextmanager
    async def listening(self, endpoint: Endpoint) -> AsyncIterator[str]:
        """Gives the address that the others must call."""
        server, port = streams.listen(endpoint.bound, self._credentials, _NAME, self._answer)
        self._own_address = replace(endpoint, port=port).advertised
        await server.start()
        try:
            yield self._own_address
        finally:
            await server.stop(grace=0.5)

    async def look_up(self, request_id: str) -> str | None:
        """The request's record in JSON, from the first router that has it."""
        asked = [asyncio.create_task(self._ask(address, request_id)) for address in self._known]
        try:
            for answer in asyncio.as_completed(asked):
                if record := await answer:
                    return record
            return None
        finally:
            for task in asked:
                task.cancel()

    async def _ask(self, address: str, request_id: str) -> str | None:
        outbox: asyncio.Queue[bytes] = asyncio.Queue()
        outbox.put_nowait(codec.encode([LookUpRequest(request_id)]))
        with suppress(streams.StreamClosedError, codec.MalformedError, TimeoutError):
            async with (
                asyncio.timeout(ANSWER_S),
                streams.dial(address, self._credentials, outbox, _NAME) as stream,
            ):
                match codec.decode(await stream.receive()):
                    case [LookUpReply(record)]:
                        return record
        if address not in self._leased:
            self._known.discard(address)
        return None

    async def _answer(self, stream: streams.Stream, outbox: asyncio.Queue[bytes]) -> None:
        with suppress(streams.StreamClosedError, codec.MalformedError):
            while True:
                for message in codec.decode(await stream.receive()):
                    if isinstance(message, LookUpRequest):
                        outbox.put_nowait(
                            codec.encode([LookUpReply(self._describe(message.request_id))])
                        )
