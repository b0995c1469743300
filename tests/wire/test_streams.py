"""A caller without the cluster token cannot keep a connection to a gRPC port."""

import asyncio
from contextlib import suppress

import pytest

from baton.wire import streams
from baton.wire.credentials import Credentials

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
SETTINGS, PING, ACK = 4, 6, 1


async def talk_without_calling(port, greeting):
    """Acknowledges what HTTP/2 asks it to, and returns when the server closes the connection."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(greeting)
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            header = await reader.readexactly(9)
            payload = await reader.readexactly(int.from_bytes(header[:3]))
            kind, flags = header[3:5]
            if len(greeting) > len(PREFACE) and kind in (SETTINGS, PING) and not flags & ACK:
                payload = payload if kind == PING else b""
                writer.write(len(payload).to_bytes(3) + bytes([kind, ACK, 0, 0, 0, 0]) + payload)
    writer.close()


@pytest.mark.parametrize(
    "greeting",
    [b"", PREFACE[:9], PREFACE + bytes([0, 0, 0, SETTINGS, 0, 0, 0, 0, 0])],
    ids=["silent", "half", "whole"],
)
def test_a_connection_with_no_call_is_closed_and_a_quiet_stream_is_not(monkeypatch, greeting):
    monkeypatch.setattr(streams, "UNAUTHENTICATED_TIMEOUT_S", 1.0)
    credentials = Credentials("secret")

    async def echo(stream, outbox):
        with suppress(streams.StreamClosedError):
            while True:
                outbox.put_nowait(await stream.receive())

    async def run():
        server, port = streams.listen("127.0.0.1:0", credentials, "node", echo)
        await server.start()
        outbox = asyncio.Queue()
        async with streams.dial(f"127.0.0.1:{port}", credentials, outbox) as stream:
            await asyncio.wait_for(talk_without_calling(port, greeting), 25)
            outbox.put_nowait(b"still here")
            assert await stream.receive() == b"still here"
        await server.stop(0)

    asyncio.run(run())
