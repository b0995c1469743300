"""The `shm` transport: pools in host memory that processes on one host map."""

import os
import stat

from baton.core.pool_spec import PoolSpec
from baton.core.settings import Device
from transfer.errors import TransferError
from transfer.mapped import MappedChannel
from transfer.pool import STAMP_BYTES, HostPool, Pool, map_file
from transfer.transport import Channel, Transport, TransportConfig


class ShmTransport(Transport):
    """Maps the file of a peer's host pool into this process, and copies blocks into it."""

    def __init__(self, pool: Pool, config: TransportConfig) -> None:
        assert isinstance(pool, HostPool)
        self._pool = pool
        self.address = pool.stamp + bytes(pool.path)

    @staticmethod
    def unavailable_reason(config: TransportConfig) -> str | None:
        return None if config.device is Device.CPU else "it needs --device cpu"

    def open(self, address: bytes, target: PoolSpec) -> Channel:
        stamp, path = address[:STAMP_BYTES], os.fsdecode(address[STAMP_BYTES:])
        wrong_file = TransferError(f"{path} is not the pool that was offered")
        try:
            # On another host the path is some other process's file, pipe or device.
            found = os.stat(path)
            if not stat.S_ISREG(found.st_mode) or found.st_size != target.size_bytes + STAMP_BYTES:
                raise wrong_file
            with open(path, "r+b") as file:
                if os.pread(file.fileno(), STAMP_BYTES, target.size_bytes) != stamp:
                    raise wrong_file
                mapped = Pool(target, map_file(file.fileno(), target.size_bytes))
        except (OSError, ValueError) as error:
            raise TransferError(f"cannot map the peer's pool: {error}") from error
        return MappedChannel(self._pool, mapped, unmap=lambda: None)  # freed with its tensor


TRANSPORT = ShmTransport
