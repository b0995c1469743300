"""Authenticated gRPC streams of envelopes, for both the client and the server.

Envelopes cross this layer as bytes, so that a front can relay them without parsing them.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Protocol

import grpc

from baton.core.errors import BatonError
from baton.core.liveness import GRPC_KEEPALIVE_S, GRPC_KEEPALIVE_TIMEOUT_S
from baton.wire import auth, node_pb2
from baton.wire.codec import MAX_ENVELOPE_BYTES
from baton.wire.credentials import Credentials

# With this setting, the thread that waits for gRPC's results also polls the sockets that it has
# dialled. By default a pool of other threads polls them, and each message wakes several of those.
# gRPC logs an error for a name that it has dropped, so later versions must be checked first.
if tuple(map(int, grpc.__version__.split(".")[:2])) <= (1, 86):
    os.environ.setdefault("GRPC_EXPERIMENTS", "-event_engine_client")

_SERVICE = node_pb2.DESCRIPTOR.services_by_name["Node"].full_name
_INCARNATION_KEY = "baton-incarnation"
_ACCEPT_TIMEOUT_S = 30.0
_DELIVERY_TIMEOUT_S = 30.0
_OPTIONS = (
    # The default of 4 MB would end a stream over a few long prompts.
    ("grpc.max_receive_message_length", MAX_ENVELOPE_BYTES),
    # Peers are inside the cluster, whatever `http_proxy` says.
    ("grpc.enable_http_proxy", 0),
    ("grpc.so_reuseport", 0),
    # Channels to one address would share a connection, and a delivery would hold up a stream.
    ("grpc.use_local_subchannel_pool", 1),
    # A stream to a host that has vanished must close, or its peer would hold on to the pool.
    ("grpc.keepalive_time_ms", GRPC_KEEPALIVE_S * 1000),
    ("grpc.keepalive_timeout_ms", GRPC_KEEPALIVE_TIMEOUT_S * 1000),
    ("grpc.http2.ping_timeout_ms", GRPC_KEEPALIVE_TIMEOUT_S * 1000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
)
# A connection with no call has proved no token, and is closed after this long. An open stream
# counts as a call.
UNAUTHENTICATED_TIMEOUT_S = 30.0


class _Call(Protocol):
    """What gRPC's client and server ends of a stream have in common."""

    async def read(self) -> object: ...
    async def write(self, message: bytes, /) -> None: ...


class StreamClosedError(Exception):
    """A stream has ended, or could not be opened. The peer may still be running."""


class StreamEndedError(StreamClosedError):
    """The peer has closed a stream on purpose, as a node does when it stops."""


class Stream:
    """The receiving half of an open stream. To send, put envelopes in the stream's outbox."""

    def __init__(self, call: _Call) -> None:
        self._call = call

    async def receive(self) -> bytes:
        try:
            data = await self._call.read()
        except grpc.aio.AioRpcError as error:
            raise StreamClosedError(error.details()) from error
        if not isinstance(data, bytes):
            raise StreamEndedError("the peer closed the stream")
        return data


@asynccontextmanager
async def _opened(call: _Call, outbox: asyncio.Queue[bytes]) -> AsyncIterator[Stream]:
    async def write() -> None:
        # The reader sees the same failure, and reports it.
        with suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
            while True:
                await call.write(await outbox.get())
                outbox.task_done()

    writer = asyncio.create_task(write())
    try:
        yield Stream(call)
    finally:
        writer.cancel()


def _channel(address: str, credentials: Credentials) -> grpc.aio.Channel:
    if tls := credentials.tls:
        options = (*_OPTIONS, ("grpc.ssl_target_name_override", tls.name))
        return grpc.aio.secure_channel(address, tls.for_client(), options)
    return grpc.aio.insecure_channel(address, _OPTIONS)


def _metadata(credentials: Credentials, incarnation: str | None) -> tuple[tuple[str, str], ...]:
    proof = "authorization", auth.authorization_header(credentials.token)
    return (proof, (_INCARNATION_KEY, incarnation)) if incarnation else (proof,)


async def deliver(
    address: str, credentials: Credentials, incarnation: str, envelope: bytes
) -> None:
    """Sends one large envelope in a call of its own, so that no stream waits behind it."""
    async with _channel(address, credentials) as channel:
        call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        call = channel.unary_unary(f"/{_SERVICE}/Deliver")
        try:
            await call(
                envelope, metadata=_metadata(credentials, incarnation), timeout=_DELIVERY_TIMEOUT_S
            )
        except grpc.aio.AioRpcError as error:
            raise StreamClosedError(error.details()) from error


@asynccontextmanager
async def dial(
    address: str,
    credentials: Credentials,
    outbox: asyncio.Queue[bytes],
    incarnation: str | None = None,
) -> AsyncIterator[Stream]:
    """Opens a stream. If `incarnation` is given, it fails unless that incarnation answers."""
    async with _channel(address, credentials) as channel:
        connect: grpc.aio.StreamStreamMultiCallable[bytes, bytes]
        connect = channel.stream_stream(f"/{_SERVICE}/Connect")
        call = connect(metadata=_metadata(credentials, incarnation))
        # Write nothing until the server accepts: a failed write would hide its reason.
        try:
            async with asyncio.timeout(_ACCEPT_TIMEOUT_S):
                if not (await call.initial_metadata()).get(_INCARNATION_KEY):
                    raise StreamClosedError(await call.details())
        except TimeoutError:
            raise StreamClosedError(f"no answer in {_ACCEPT_TIMEOUT_S:g} s") from None
        async with _opened(call, outbox) as stream:
            yield stream


def listen(
    address: str,
    credentials: Credentials,
    incarnation: str,
    serve: Callable[[Stream, asyncio.Queue[bytes]], Awaitable[None]],
    on_delivery: Callable[[bytes], None] = lambda envelope: None,
) -> tuple[grpc.aio.Server, int]:
    """Creates a server and returns it, not yet started, with its port.

    The server passes each authenticated stream, with its outbox, to `serve`. It passes the
    envelope of each `deliver` call to `on_delivery`.
    """

    async def authenticate(context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
        metadata = {key: str(value) for key, value in context.invocation_metadata() or ()}
        if not auth.is_authorized(metadata.get("authorization", ""), credentials.token):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong BATON_CLUSTER_TOKEN")
        if metadata.get(_INCARNATION_KEY, incarnation) != incarnation:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the node has restarted")

    async def receive(envelope: bytes, context: grpc.aio.ServicerContext[bytes, bytes]) -> bytes:
        await authenticate(context)
        on_delivery(envelope)
        return b""

    async def connect(_: object, context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
        await authenticate(context)
        await context.send_initial_metadata(((_INCARNATION_KEY, incarnation),))
        outbox: asyncio.Queue[bytes] = asyncio.Queue()
        async with _opened(context, outbox) as stream:
            await serve(stream, outbox)

    handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "Connect": grpc.stream_stream_rpc_method_handler(connect),
        "Deliver": grpc.unary_unary_rpc_method_handler(receive),
    }
    service = grpc.method_handlers_generic_handler(_SERVICE, handlers)
    deadlines = "grpc.server_handshake_timeout_ms", "grpc.max_connection_idle_ms"
    options = (*_OPTIONS, *((name, int(UNAUTHENTICATED_TIMEOUT_S * 1000)) for name in deadlines))
    server = grpc.aio.server(handlers=[service], options=options)
    try:
        if credentials.tls:
            return server, server.add_secure_port(address, credentials.tls.for_server())
        return server, server.add_insecure_port(address)
    except RuntimeError as error:
        raise BatonError(
            f"cannot listen on {address}: the port is taken, or the address is not this host's"
        ) from error
