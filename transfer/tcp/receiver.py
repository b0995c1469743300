"""The pool's side of `tcp`. Whatever a connection sends, the worst it can do is be closed."""

import hmac
import logging
import secrets
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from threading import Thread

import numpy as np

from baton import _native
from baton.wire.sockets import PendingHandshakes, listen
from transfer.errors import TransferError
from transfer.pool import Pool
from transfer.tcp import frames
from transfer.tcp.staging import Stage, StagedInlet
from transfer.transport import TransportConfig

log = logging.getLogger(__name__)

_JOIN_S = 5.0


class Receiver:
    def __init__(self, pool: Pool, site: TransportConfig, staged: bool) -> None:
        self._pool = pool
        self._site = site
        self._gate = _native.Gate()
        self._inlet = StagedInlet(pool, self._gate) if staged else None
        self.pool_id = secrets.token_bytes(16)
        try:
            self._listener = listen(site.host)
        except OSError as error:
            raise TransferError(f"cannot listen on {site.host}: {error}") from error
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
        if self._inlet:
            self._inlet.drain()

    def close(self) -> None:
        """Returns when no thread of its own refers to the pool."""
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
                tune(connection, self._site.timeout_s)
                with self._handshakes.track(connection, self._site.timeout_s):
                    self._authenticate(connection)
                stage = Stage(self._pool, self._site.timeout_s) if self._inlet else None
                while self._next_frame_comes(connection):
                    self._receive(connection, stage)
            except (OSError, ValueError, TransferError) as error:
                log.warning("closing the tcp connection from %s: %s", address[0], error)
            finally:
                del self._connections[connection]

    def _authenticate(self, connection: socket.socket) -> None:
        challenge = secrets.token_bytes(frames.CHALLENGE_BYTES)
        connection.sendall(challenge)
        expected = frames.proof(self._site.token, challenge, self.pool_id)
        if not hmac.compare_digest(frames.read_exactly(connection, frames.PROOF_BYTES), expected):
            raise ValueError("it has another BATON_CLUSTER_TOKEN, or means another pool")
        connection.sendall(frames.ACK)

    def _next_frame_comes(self, connection: socket.socket) -> bool:
        """A writer may be idle for any time. Keep-alive probes notice one that has vanished."""
        connection.settimeout(None)
        more = connection.recv(1, socket.MSG_PEEK)
        connection.settimeout(self._site.timeout_s)
        return bool(more)

    def _receive(self, connection: socket.socket, stage: Stage | None) -> None:
        frame = frames.Frame.read(connection, self._pool.spec)
        rows = self._pool.rows(frame.regions, frame.offset, frame.size)
        descriptor, timeout_s = connection.fileno(), self._site.timeout_s
        if stage and self._inlet:
            self._gate.in_force(frame.grants, frame.blocks)  # refuse a bad frame before any of it
            stage.receive(descriptor, rows, frame, self._inlet)
        else:
            self._gate.receive(descriptor, rows.numpy(), frame.grants, frame.blocks, timeout_s)
        connection.sendall(frames.ACK)


def _interrupt(blocked_on: socket.socket, thread: Thread) -> None:
    with suppress(OSError):
        blocked_on.shutdown(socket.SHUT_RDWR)
    if thread.is_alive():
        thread.join(_JOIN_S)


def tune(connection: socket.socket, timeout_s: float) -> None:
    connection.settimeout(timeout_s)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
