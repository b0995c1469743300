"""The receiving side of the `tcp` transport."""

import logging
import secrets
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from threading import Thread

import numpy as np

from baton import _native
from baton.wire import auth
from baton.wire.sockets import PendingHandshakes, listen
from transfer.errors import TransferError
from transfer.pool import Pool
from transfer.tcp import frames
from transfer.tcp.staging import PoolWriter, StagingBuffers
from transfer.transport import TransportConfig

log = logging.getLogger(__name__)

_JOIN_TIMEOUT_S = 5.0


class Receiver:
    """Accepts writers' connections, and writes their frames into the pool.

    Each connection has a thread. Every block is checked against the grants in force, and a
    connection that sends a bad frame is closed.
    """

    def __init__(self, pool: Pool, config: TransportConfig, staged: bool) -> None:
        self._pool = pool
        self._config = config
        self._gate = _native.Gate()
        self._pool_writer = PoolWriter(pool, self._gate) if staged else None
        self.pool_id = secrets.token_bytes(16)
        try:
            self._listener = listen(config.host)
        except OSError as error:
            raise TransferError(f"cannot listen on {config.host}: {error}") from error
        self.port: int = self._listener.getsockname()[1]
        self._is_closed = False
        self._connections: dict[socket.socket, Thread] = {}
        self._handshakes = PendingHandshakes()
        self._acceptor = Thread(target=self._accept, name="tcp-accept", daemon=True)
        self._acceptor.start()

    def allow(self, grant: int, blocks: Sequence[int]) -> None:
        self._gate.allow(grant, np.array(blocks, np.int32))

    def forbid(self, grant: int) -> None:
        self._gate.forbid(grant)
        if self._pool_writer:
            self._pool_writer.drain()

    def close(self) -> None:
        """Closes all connections, and waits until none of their threads refers to the pool."""
        self._is_closed = True
        _interrupt(self._listener, self._acceptor)
        self._listener.close()
        for connection, thread in list(self._connections.items()):
            _interrupt(connection, thread)

    def _accept(self) -> None:
        while True:
            try:
                connection, address = self._listener.accept()
                thread = Thread(target=self._serve, args=(connection, address), daemon=True)
                self._connections[connection] = thread
                thread.start()
            except (OSError, RuntimeError) as error:  # out of descriptors or threads
                if self._is_closed:
                    return
                log.warning("cannot take a tcp connection: %s", error)
                time.sleep(1)

    def _serve(self, connection: socket.socket, address: tuple[str, int]) -> None:
        with connection:
            try:
                configure_socket(connection, self._config.timeout_s)
                with self._handshakes.track(connection, self._config.timeout_s):
                    self._authenticate(connection)
                buffers = (
                    StagingBuffers(self._pool, self._config.timeout_s)
                    if self._pool_writer
                    else None
                )
                while self._wait_for_frame(connection):
                    self._receive(connection, buffers)
            except (OSError, ValueError, TransferError) as error:
                log.warning("closing the tcp connection from %s: %s", address[0], error)
            finally:
                del self._connections[connection]

    def _authenticate(self, connection: socket.socket) -> None:
        challenge = auth.new_challenge()
        connection.sendall(challenge)
        proof = frames.read_exactly(connection, auth.PROOF_BYTES)
        if not auth.is_valid_proof(proof, self._config.token, challenge, self.pool_id):
            raise ValueError("it has another BATON_CLUSTER_TOKEN, or means another pool")
        connection.sendall(frames.ACK)

    def _wait_for_frame(self, connection: socket.socket) -> bool:
        """Returns True when a frame begins, and False when the writer closes the connection.

        There is no timeout, since a writer may be idle. Keepalive probes detect a lost host.
        """
        connection.settimeout(None)
        more = connection.recv(1, socket.MSG_PEEK)
        connection.settimeout(self._config.timeout_s)
        return bool(more)

    def _receive(self, connection: socket.socket, buffers: StagingBuffers | None) -> None:
        frame = frames.Frame.read(connection, self._pool.spec)
        rows = self._pool.rows(frame.regions, frame.offset, frame.size)
        descriptor, timeout_s = connection.fileno(), self._config.timeout_s
        if buffers and self._pool_writer:
            self._gate.in_force(frame.grants, frame.blocks)  # raises before any block is written
            buffers.receive(descriptor, rows, frame, self._pool_writer)
        else:
            self._gate.receive(descriptor, rows.numpy(), frame.grants, frame.blocks, timeout_s)
        connection.sendall(frames.ACK)


def _interrupt(blocked_on: socket.socket, thread: Thread) -> None:
    """Ends a thread that is blocked on a socket."""
    with suppress(OSError):
        blocked_on.shutdown(socket.SHUT_RDWR)
    if thread.is_alive():
        thread.join(_JOIN_TIMEOUT_S)


def configure_socket(connection: socket.socket, timeout_s: float) -> None:
    """Sets the timeout, turns Nagle's algorithm off, and turns keepalive on."""
    connection.settimeout(timeout_s)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
