"""Looks up a request's record on the cluster's other routers."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from baton.core.addresses import Endpoint
from baton.core.messages import LookUpReply, LookUpRequest
from baton.wire import codec, streams
from baton.wire.credentials import Credentials

LOOK_UP_TIMEOUT_S = 3.0
_NAME = "router"  # takes the place of an incarnation, so that any router may answer, but no node


class PeerRouters:
    """Asks the other routers for a request's record, and answers when they ask."""

    def __init__(self, credentials: Credentials, describe: Callable[[str], str | None]) -> None:
        """`describe` returns the JSON record of one of this router's requests, by id."""
        self._credentials = credentials
        self._own_address = ""
        self._leased: set[str] = set()
        self._known: set[str] = set()  # also those whose lease lapsed, until they fail to answer
        self._describe = describe

    def set_addresses(self, addresses: Iterable[str]) -> None:
        self._leased = set(addresses) - {self._own_address}
        self._known |= self._leased

    @asynccontextmanager
    async def listening(self, endpoint: Endpoint) -> AsyncIterator[str]:
        """Serves look-ups while the block runs, and yields this router's address."""
        server, port = streams.listen(endpoint.bound, self._credentials, _NAME, self._serve)
        self._own_address = replace(endpoint, port=port).advertised
        await server.start()
        try:
            yield self._own_address
        finally:
            await server.stop(grace=0.5)

    async def look_up(self, request_id: str) -> str | None:
        """Returns the request's JSON record from the first router that has it."""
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
                asyncio.timeout(LOOK_UP_TIMEOUT_S),
                streams.dial(address, self._credentials, outbox, _NAME) as stream,
            ):
                match codec.decode(await stream.receive()):
                    case [LookUpReply(record)]:
                        return record
        if address not in self._leased:
            self._known.discard(address)
        return None

    async def _serve(self, stream: streams.Stream, outbox: asyncio.Queue[bytes]) -> None:
        with suppress(streams.StreamClosedError, codec.MalformedError):
            while True:
                for message in codec.decode(await stream.receive()):
                    if isinstance(message, LookUpRequest):
                        outbox.put_nowait(
                            codec.encode([LookUpReply(self._describe(message.request_id))])
                        )
