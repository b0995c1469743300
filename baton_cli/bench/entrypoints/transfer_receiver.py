"""The receiver of `baton bench transfer`: a pool to write to, and a socket for the bare copy."""

import socket
from threading import Thread

from baton.core.messages import RegisterPool
from baton.wire import codec
from baton_cli.bench.specs import TransferReceiverSpec
from baton_cli.launch.child_process import ParentPipe, run_child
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


def main(parent: ParentPipe) -> None:
    spec = parent.receive(TransferReceiverSpec)
    device, settings = spec.sender.device, spec.sender.transfer
    pool = allocate(spec.pool, device, spec.folder)
    config = TransportConfig(device, spec.token, rdma_devices=settings.rdma_devices)
    messager = CacheMessager(pool, transports.start(settings.cache_transfer_protocol, pool, config))
    messager.allow(GRANT, range(spec.pool.probe_block))
    listener = socket.create_server((config.host, 0))
    Thread(target=_receive_and_acknowledge, args=(listener, spec.size_bytes), daemon=True).start()
    registration = codec.encode([RegisterPool((messager.handle,))]).hex()
    parent.send((registration, listener.getsockname()[1]))
    parent.receive(object)  # blocks until the parent exits


if __name__ == "__main__":
    run_child(main)
