"""Moves an adapter's archive to or from a node, on a stream that carries nothing else."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from baton.checkpoint.adapter_archive import AdapterArchive
from baton.core.adapters import CHUNK_BYTES, AdapterCall, AddAdapter, ReadAdapter, WriteAdapter
from baton.core.errors import BatonError
from baton.core.messages import CallReply
from baton.core.node import NodeInfo
from baton.wire import codec, streams
from baton.wire.credentials import Credentials
from router.cluster.adapters import AdapterVersion, discard

_CHUNKS_IN_FLIGHT = 4  # bounds the memory that a transfer takes at both ends
_REPLY_TIMEOUT_S = 600.0  # a call may wait behind a weight update


class _Calls:
    """The calls on one stream. Their replies come in order, but for those that are errors."""

    def __init__(self, stream: streams.Stream, outbox: asyncio.Queue[bytes]) -> None:
        self.unanswered = 0
        self._stream = stream
        self._outbox = outbox
        self._replies: list[CallReply] = []

    def send(self, call: AdapterCall) -> None:
        self.unanswered += 1
        self._outbox.put_nowait(codec.encode([call]))

    async def next_chunk(self) -> bytes:
        """Waits for the next reply, and returns its chunk or raises its error."""
        try:
            async with asyncio.timeout(_REPLY_TIMEOUT_S):
                while not self._replies:
                    messages = codec.decode(await self._stream.receive())
                    self._replies = [each for each in messages if isinstance(each, CallReply)]
        except (TimeoutError, codec.MalformedError) as error:
            raise streams.StreamClosedError(str(error) or "the node does not answer") from error
        self.unanswered -= 1
        if (reply := self._replies.pop(0)).error:
            raise BatonError(reply.error)
        return reply.result.chunk


class AdapterTransfers:
    """Its methods raise `BatonError` for a refusal, and `StreamClosedError` for a lost node."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials

    async def upload(self, node: NodeInfo, archive: AdapterArchive) -> None:
        """Returns once all the node's ranks have checked and prepared the adapter."""
        digest = archive.digest
        async with self._open(node) as calls:
            for offset in range(0, archive.size_bytes, CHUNK_BYTES):
                chunk = await asyncio.to_thread(archive.read_chunk, offset)
                calls.send(WriteAdapter(offset, digest, offset, chunk))
                if not offset or calls.unanswered == _CHUNKS_IN_FLIGHT:  # it may refuse the first
                    await calls.next_chunk()
            calls.send(AddAdapter(archive.size_bytes, digest))
            while calls.unanswered:
                await calls.next_chunk()

    async def download(self, node: NodeInfo, version: AdapterVersion) -> AdapterArchive:
        archive = await asyncio.to_thread(AdapterArchive)
        try:
            async with self._open(node) as calls:
                for offset in range(0, version.size_bytes, CHUNK_BYTES):
                    calls.send(ReadAdapter(offset, version.digest, offset))
                    if calls.unanswered == _CHUNKS_IN_FLIGHT:
                        await asyncio.to_thread(archive.append, await calls.next_chunk())
                while calls.unanswered:
                    await asyncio.to_thread(archive.append, await calls.next_chunk())
            if archive.digest != version.digest:
                raise BatonError("what arrived does not have the adapter's digest")
        except BaseException:
            discard(archive)
            raise
        return archive

    @asynccontextmanager
    async def _open(self, node: NodeInfo) -> AsyncIterator[_Calls]:
        outbox: asyncio.Queue[bytes] = asyncio.Queue()
        dialling = streams.dial(node.address, self._credentials, outbox, node.incarnation)
        async with dialling as stream:
            yield _Calls(stream, outbox)
