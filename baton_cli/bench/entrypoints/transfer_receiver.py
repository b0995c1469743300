"""The far end of `baton bench transfer`: a pool to write to, and a bare socket beside it."""

import socket
from threading import Thread

from baton.core.messages import RegisterPool
from baton.wire import codec
from baton_cli.bench.specs import SinkAddress, SinkSpec
from baton_cli.launch.child_process import ParentPipe, run_child
from transfer import transports
from transfer.messager import CacheMessager
from transfer.pool import allocate
from transfer.transport import TransportConfig

GRANT = 1  # it covers the whole pool


def _swallow(listener: socket.socket, size_bytes: int) -> None:
    buffer = bytearray(size_bytes)
    connection, _ = listener.accept()
    while connection.recv_into(buffer, size_bytes, socket.MSG_WAITALL):
        connection.sendall(b".")


def main(parent: ParentPipe) -> None:
    spec = parent.receive(SinkSpec)
    bench = spec.bench
    pool = allocate(spec.pool, bench.device, spec.folder)
    site = TransportConfig(bench.device, spec.token, rdma_devices=bench.transfer.rdma_devices)
    messager = CacheMessager(
        pool, transports.start(bench.transfer.cache_transfer_protocol, pool, site)
    )
    messager.allow(GRANT, range(spec.pool.probe_block))
    listener = socket.create_server((site.host, 0))
    Thread(target=_swallow, args=(listener, spec.bare_bytes), daemon=True).start()
    offer = codec.encode([RegisterPool((messager.handle,))]).hex()
    parent.send(SinkAddress(offer, listener.getsockname()[1]))
    parent.receive(object)  # until the parent goes


if __name__ == "__main__":
    run_child(main)
