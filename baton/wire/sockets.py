"""Listening sockets, and limits on a connection that has not yet proved the cluster token."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Lock, Timer

MAX_PENDING = 256


def listen(host: str, port: int = 0, backlog: int | None = None) -> socket.socket:
    """Opens a listening TCP socket. The host `::` accepts both IPv4 and IPv6."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server(
        (host, port), family=family, backlog=backlog, dualstack_ipv6=host == "::"
    )


@contextmanager
def _deadline(connection: socket.socket, timeout_s: float) -> Iterator[None]:
    """Shuts the connection down if the block takes longer than `timeout_s`.

    A socket's own time-out starts again with every byte, so a trickle would never reach it.
    """
    timer = Timer(timeout_s, _shut_down, (connection,))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class PendingHandshakes:
    """Limits one listener's unfinished handshakes. Past `MAX_PENDING`, the oldest is closed."""

    def __init__(self) -> None:
        self._connections: dict[socket.socket, None] = {}
        self._lock = Lock()

    @contextmanager
    def track(self, connection: socket.socket, timeout_s: float) -> Iterator[None]:
        """Counts the connection as pending within the block, for at most `timeout_s`."""
        with self._lock:
            if len(self._connections) >= MAX_PENDING:
                del self._connections[oldest := next(iter(self._connections))]
                _shut_down(oldest)
            self._connections[connection] = None
        try:
            with _deadline(connection, timeout_s):
                yield
        finally:
            with self._lock:
                self._connections.pop(connection, None)


def _shut_down(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
