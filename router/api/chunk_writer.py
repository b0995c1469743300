"""An ASGI extension that writes a chunk of a response from a plain function."""

from asyncio import Transport
from typing import Protocol

CHUNK_WRITER = "baton.chunk_writer"  # its key in the scope's `extensions`


class WriteFlow(Protocol):
    """Says whether a transport's buffer is over its high-water mark."""

    write_paused: bool


class ChunkWriter:
    """Writes the same bytes as ASGI's `send`, for a caller that is no task and cannot wait.

    Use it only between the headers and the end of a response that has no Content-Length, and never
    while a call to `send` is waiting.
    """

    def __init__(self, transport: Transport, flow: WriteFlow) -> None:
        self._transport = transport
        self._flow = flow

    def is_writable(self) -> bool:
        """Returns False if the client has fallen behind, or has left."""
        return not (self._flow.write_paused or self._transport.is_closing())

    def write(self, data: bytes) -> None:
        if data:  # an empty chunk would end the response
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))
