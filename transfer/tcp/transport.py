"""The transport itself, and the writer's side of a connection."""

import socket
import struct
from collections.abc import Sequence

import numpy as np

from baton import _native
from baton.core.kv_transfer import KVTransfer
from baton.core.pool_spec import PoolSpec, Segment
from baton.kernels.events import DeviceEvent
from transfer.errors import TransferError
from transfer.pool import Pool
from transfer.tcp import frames
from transfer.tcp.receiver import Receiver, tune
from transfer.tcp.staging import Stage
from transfer.transport import Channel, Send, Transport, TransportConfig

ADDRESS = struct.Struct("<16sH")  # the pool's id and port; the host follows


class TcpTransport(Transport):
    can_cut_off = True

    def __init__(self, pool: Pool, site: TransportConfig, staged: bool = False) -> None:
        """A GPU pool is always staged."""
        self._pool = pool
        self._site = site
        self._staged = staged or pool.data.is_cuda
        self._receiver = receiver = Receiver(pool, site, self._staged)
        host = site.advertised_host or site.host
        self.address = ADDRESS.pack(receiver.pool_id, receiver.port) + host.encode()

    def allow(self, grant: int, blocks: Sequence[int]) -> None:
        self._receiver.allow(grant, blocks)

    def forbid(self, grant: int) -> None:
        self._receiver.forbid(grant)

    def close(self) -> None:
        self._receiver.close()

    def open(self, address: bytes, target: PoolSpec) -> Channel:
        stage = Stage(self._pool, self._site.timeout_s) if self._staged else None
        return _TcpChannel(self._pool, connect(address, self._site), stage, self._site.timeout_s)


def connect(address: bytes, site: TransportConfig) -> socket.socket:
    try:
        pool_id, port = ADDRESS.unpack_from(address)
        host = address[ADDRESS.size :].decode()
        connection = socket.create_connection((host, port), site.timeout_s)
    except (OSError, ValueError, struct.error) as error:
        raise TransferError(f"cannot connect: {error}") from error
    try:
        tune(connection, site.timeout_s)
        challenge = frames.read_exactly(connection, frames.CHALLENGE_BYTES)
        connection.sendall(frames.proof(site.token, challenge, pool_id))
        frames.read_exactly(connection, len(frames.ACK))
    except OSError as error:
        connection.close()
        hint = "it is silent" if isinstance(error, TimeoutError) else "check BATON_CLUSTER_TOKEN"
        raise TransferError(f"{host} port {port} did not let us in ({error}); {hint}") from error
    return connection


class _TcpChannel(Channel):
    def __init__(
        self, pool: Pool, connection: socket.socket, stage: Stage | None, timeout_s: float
    ) -> None:
        self._pool = pool
        self._connection = connection
        self._stage = stage
        self._timeout_s = timeout_s

    def plan(self, transfer: KVTransfer) -> Send:
        sources, targets = np.array((transfer.sources, transfer.targets), np.int32)
        grants = np.array(transfer.grants, np.uint64)
        connection, descriptor = self._connection, self._connection.fileno()

        def send(segments: Sequence[Segment], after: DeviceEvent) -> None:
            after.wait()
            try:
                for regions, source_offset, target_offset, size in segments:
                    frame = frames.Frame(regions, target_offset, size, grants, targets)
                    connection.sendall(frame.to_bytes())
                    rows = self._pool.rows(regions, source_offset, size)
                    if self._stage:
                        self._stage.send(descriptor, rows, sources)
                    else:
                        _native.send_rows(descriptor, rows.numpy(), sources, self._timeout_s)
                frames.read_exactly(connection, len(segments) * len(frames.ACK))
            except OSError as error:
                raise TransferError(f"the connection failed: {error}") from error

        return send

    def close(self) -> None:
        self._connection.close()
