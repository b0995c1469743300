"""The receiver of `baton bench transfer`: a pool to write to, and a socket for the bare copy."""

import socket
from pathlib import Path
from threading import Thread

from baton.core.messages import RegisterPool
from baton.core.pool_spec import PoolSpec
from baton.core.settings import TransferProtocol
from baton.wire import codec
from baton_cli.launch.child_process import ParentPipe
from transfer import transports
from transfer.messager import CacheMessager
from transfer.pool import allocate
from transfer.transport import TransportConfig

GRANT = 1  # it covers the whole pool


def _receive_and_acknowledge(listener: socket.socket, size_bytes: int) -> None:
    buffer = bytearray(size_bytes)
    connection, _ = listener.accept()
    while connection.recv_into(buffer, size_bytes, socket.MSG_WAITALL):
        connection.sendall(b".")


def main(
    parent: ParentPipe,
    spec: PoolSpec,
    config: TransportConfig,
    protocol: TransferProtocol,
    folder: Path,
    size_bytes: int,
) -> None:
    """Tells the parent how to reach the pool and the socket. A bare copy has `size_bytes`."""
    pool = allocate(spec, config.device, folder)
    messager = CacheMessager(pool, transports.start(protocol, pool, config))
    messager.allow(GRANT, range(spec.probe_block))
    listener = socket.create_server((config.host, 0))
    Thread(target=_receive_and_acknowledge, args=(listener, size_bytes), daemon=True).start()
    registration = codec.encode([RegisterPool((messager.handle,))]).hex()
    parent.send((registration, listener.getsockname()[1]))
    parent.receive(object)  # blocks until the parent exits
