"""The `ipc` transport: pools in GPU memory that processes on one host open by CUDA IPC."""

from collections.abc import Iterator
from contextlib import contextmanager

from baton.core.kv_transfer import KVTransfer
from baton.core.pool_spec import PoolOverlap, PoolSpec
from baton.core.settings import Device
from baton.distributed import cuda_driver
from baton.kernels.events import record_event
from baton.telemetry.processes import pid_scope
from transfer.errors import TransferError
from transfer.mapped import MappedChannel
from transfer.pool import Pool
from transfer.transport import Channel, Transport, TransportConfig


@contextmanager
def _as_transfer_error() -> Iterator[None]:
    try:
        yield
    except cuda_driver.DriverError as error:
        raise TransferError(str(error)) from error


class IpcTransport(Transport):
    """Maps a peer's GPU pool into this process, and writes to it with a copy kernel."""

    def __init__(self, pool: Pool, config: TransportConfig) -> None:
        self._pool = pool
        # An IPC handle holds a pid, so in another pid namespace it could open the wrong memory.
        self._scope = pid_scope().encode() + b"\0"
        with _as_transfer_error():
            self.address = self._scope + cuda_driver.export(pool.data)
        # Copy the probe block onto itself, so that each layer's copy kernel is compiled at startup.
        probe = (pool.spec.probe_block,)
        send = MappedChannel(pool, pool, lambda: None).plan(KVTransfer(0, "", probe, probe, (0,)))
        segments = PoolOverlap(pool.spec, pool.spec).segments(range(pool.spec.layers))
        send(segments, record_event(pool.data.device))
        record_event(pool.data.device).wait()

    @staticmethod
    def unavailable_reason(config: TransportConfig) -> str | None:
        return None if config.device is Device.CUDA else "it needs --device cuda"

    def open(self, address: bytes, target: PoolSpec) -> Channel:
        if not address.startswith(self._scope):
            raise TransferError("the peer is on another host or in another container")
        with _as_transfer_error():
            data = cuda_driver.open_exported(address.removeprefix(self._scope), target.size_bytes)

        def unmap() -> None:
            with _as_transfer_error():
                cuda_driver.close(data.data_ptr())

        return MappedChannel(self._pool, Pool(target, data), unmap)


TRANSPORT = IpcTransport
